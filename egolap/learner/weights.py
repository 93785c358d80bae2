"""All the weights that an RL learner holds: trainable, frozen, and the versions that actors still sample from."""

import functools
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from egolap import files
from egolap.checkpoints import manifest, store
from egolap.learner.history import History
from egolap.model import weights as layouts
from egolap.model.layers import Weights, scope
from egolap.training import sync
from egolap.training.frozen import FrozenWeights
from egolap.training.mesh import Mesh
from egolap.training.setup import LearnerSetup
from egolap.training.state import Metrics, ParameterGroup, TrainState, cast

# Within a checkpoint's `state`:
ADDED = "adapters"  # trainable weights that are not the model's own, such as LoRA's
STALE = "stale"  # earlier versions, which later steps sample from


class LearnerWeights:
    """Restores, updates and saves the weights. An objective reads them in the precision of the computation."""

    def __init__(
        self, groups: Mapping[str, ParameterGroup], setup: LearnerSetup, mesh: Mesh, staleness: int, on_host: bool
    ) -> None:
        """`on_host` keeps the published versions in host memory, from where they are sent to other processes."""
        assert setup.start is not None
        self._mesh, self._precision = mesh, setup.precision
        specs = {name: tensor for group in groups.values() for name, tensor in group.specs.items()}
        self._published = [name for group in groups.values() if group.publish for name in group.specs]

        # A checkpoint's weights have their adapters merged in, so the frozen part always comes from the start.
        self._start = start = store.Stored(files.path(setup.start) / manifest.WEIGHTS)
        self._frozen = FrozenWeights(start.read, start.arrays.keys() - specs.keys(), mesh, setup.precision)
        self._added = {name: tensor for name, tensor in specs.items() if name not in start.arrays}
        latest = store.Stored(files.path(setup.resume) / manifest.WEIGHTS) if setup.resume else start
        trainable = latest.read(specs.keys() - self._added.keys(), mesh.sharding, "float32")

        saved: Weights = {}
        earlier: list[sync.Version] = []
        if setup.resume:
            state = store.Stored(files.path(setup.resume) / manifest.STATE)
            stale = {name for name in state.arrays if name.startswith(f"{STALE}.")}
            saved = state.read(state.arrays.keys() - stale, mesh.sharding)
            earlier = _stale_versions(scope(state.read(stale), STALE), setup.precision)
        trainable |= scope(saved, ADDED) or mesh.shard_weights(layouts.initialise(self._added, setup.seed))

        self.state = TrainState(groups, trainable, saved, mesh)
        self.trainable = cast(trainable, setup.precision)
        self.history = History(earlier, staleness, on_host)
        self.publish(manifest.Checkpoint.open(setup.resume).step if setup.resume else 0)

    def of_group(self, group: str) -> Weights:
        """The trainable weights of one parameter group."""
        return {name: self.trainable[name] for name in self.state.groups[group].specs}

    def masters(self, group: str) -> Weights:
        """The float32 weights of one parameter group. The next update of that group overwrites them."""
        masters = self.state.weights
        return {name: masters[name] for name in self.state.groups[group].specs}

    def whole(self) -> Weights:
        """Every weight: the trainable ones, and the frozen ones of all three parts."""
        return self._frozen.whole() | self.trainable

    def frozen(self, part: str) -> Weights:
        """The weights of `vision`, `trunk` or `expert` that do not train."""
        return self._frozen.part(part)

    @functools.cached_property
    def at_start(self) -> Weights:
        """Every weight, as the run began with it."""
        trained = self._start.read(self.trainable.keys(), self._mesh.sharding, "float32")
        return self._frozen.whole() | cast(trained, self._precision)

    @property
    def is_on_policy(self) -> bool:
        """Whether this step's rollouts were sampled from the weights with which the step begins."""
        return len(self.history.versions) == 1

    def sampled(self) -> Weights:
        """The published weights that this step's rollouts were sampled from."""
        return self._mesh.shard_weights(self.history.versions[0].result().tensors)

    def apply(self, gradients: Weights, step: int) -> Metrics:
        """Make one optimiser update."""
        metrics = self.state.apply(gradients, step)
        masters = self.state.weights
        self.trainable = self.trainable | cast({name: masters[name] for name in gradients}, self._precision)
        return metrics

    def publish(self, step: int, send: bool = False) -> None:
        """Keep the present weights as version `step`; see `History.add`."""
        tensors = {name: self.trainable[name] for name in self._published}
        if self._precision == "float32":  # these are the master weights, which the next update overwrites
            tensors = {name: tensor.copy() for name, tensor in tensors.items()}
        self.history.add(step, tensors, send)

    def for_checkpoint(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The whole model with its adapters merged, and all else that an exact resume needs."""
        masters = self.state.weights
        merged = self._frozen.merged_with(masters)
        model = {name: weight for name, weight in merged.items() if name not in self._added}
        state: dict[str, Any] = self.state.optimizer_arrays()
        state |= {f"{ADDED}.{name}": masters[name] for name in self._added}
        for version in map(Future.result, self.history.versions[:-1]):
            state |= {f"{STALE}.{version.number}.{name}": tensor for name, tensor in version.tensors.items()}
        return model, state


def _stale_versions(saved: Mapping[str, Any], precision: str) -> list[sync.Version]:
    numbers = sorted({int(name.partition(".")[0]) for name in saved})
    return [sync.Version(number, cast(scope(saved, str(number)), precision)) for number in numbers]
