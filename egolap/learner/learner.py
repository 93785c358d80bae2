"""The learner role: applies an objective's gradients, publishes the new weights, and saves them."""

import pkgutil
import statistics
from typing import Any

from egolap import wire
from egolap.checkpoints import store
from egolap.config.hardware import FleetConfig
from egolap.learner.objective import Objective
from egolap.learner.weights import LearnerWeights
from egolap.training import mesh
from egolap.training.mesh import Mesh
from egolap.training.setup import LearnerSetup
from egolap.training.state import Metrics
from egolap.training.sync import WeightUpdate


class Learner:
    """One host of the learner. All hosts get the same calls, and only the first answers with weights."""

    def __init__(self, setup: LearnerSetup, fleet: FleetConfig, objective: str, settings: Any) -> None:
        """`objective` names a class, as `module:name`, which is built from `settings`."""
        devices = Mesh.for_learner(setup)
        kind: type[Objective] = pkgutil.resolve_name(objective)
        self._objective = kind(wire.build(wire.annotations(kind)[0], settings), setup.metadata, devices)
        self._batch_type = wire.annotations(kind.gradients)[1]
        self._is_first = setup.rank == 0
        groups = self._objective.parameter_groups()
        self._weights = LearnerWeights(groups, setup, devices, fleet.staleness, on_host=fleet.actors > 0)
        self._saver = store.Saver(setup.run, setup.checkpoints, setup.metadata)

    def versions(self) -> list[WeightUpdate]:
        """Every version that a later step may sample from, oldest first."""
        return self._weights.history.whole() if self._is_first else []

    def prepare(self, step: int) -> None:
        """Do the part of a step that needs no rollouts, while the actors make them."""
        self._objective.prepare(step, self._weights)

    def update(self, step: int, batch: Any) -> Metrics:
        """Train on one step's batch. Returns the metrics, averaged over the step's updates."""
        self._saver.check()
        rows = []
        for gradients, metrics in self._objective.gradients(step, wire.build(self._batch_type, batch), self._weights):
            rows.append(metrics | self._weights.apply(gradients, step))
            del gradients  # before the next are computed
        self._weights.publish(step, send=self._is_first)
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: statistics.fmean(row[name] for row in rows if name in row) for name in names}

    def published(self, step: int) -> WeightUpdate:
        """The weights after `step`. Only the first host is asked, once, and it may be busy with a later step."""
        return self._weights.history.take(step)

    def save(self, step: int) -> None:
        """Begin to save a checkpoint, in the background."""
        model, state = self._weights.for_checkpoint()
        self._saver.save(step, mesh.digest(model), model, state)

    def wait(self) -> None:
        """Wait until a save that is under way is complete."""
        self._saver.wait()
