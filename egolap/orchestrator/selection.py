"""Keeps a run's best checkpoint in its `best/`, so that training never leaves a worse policy than it was given.

The measure is success in simulation if `sim.every` is set, and otherwise the served policy's error on the validation
episodes. The start is the first incumbent. It must be beaten beyond noise, since the best of several noisy scores is
often a worse policy's.
"""

import logging

from etils import epath

from egolap.checkpoints import manifest
from egolap.checkpoints.manifest import Checkpoint
from egolap.cluster.fleet import Fleet, FleetSpec
from egolap.cluster.workers import Backend, Role
from egolap.data.mixture import Mixture
from egolap.evaluation import heldout, served, success
from egolap.evaluation.paired import blocks_of, has_interval, paired_difference
from egolap.evaluation.served import Measures
from egolap.orchestrator.opening import OpenRun
from egolap.runs import records

log = logging.getLogger(__name__)


class Selection:
    def __init__(self, run: OpenRun, backend: Backend) -> None:
        self._run, self._config, self._backend = run, run.config, backend
        self._best = run.folder.path / manifest.BEST
        self.start = heldout.comparable_start(run.folder, run.metadata, run.data)
        self._by_success = run.config.sim.every > 0
        can_validate = run.data and run.data.has_validation_episodes and run.metadata.has_expert
        self._every = run.config.sim.every or (run.config.validation.every if can_validate else 0)
        if not run.config.keep_best:
            self._every = 0

    def begin(self, step: int) -> None:
        """Catch up as a job begins after `step`. A kill may have come between a save and its comparison."""
        if not self._every:
            if step < self._config.steps:
                manifest.retire_best(self._run.folder.path)
            return
        if self.start and not self._incumbent():
            if self._by_success:
                _log_success(0, self._episodes(self.start))  # a broken environment then shows before any training
            self._keep(self.start, None)
        if step and self._config.due(step, self._every):
            self.offer(step)

    def wants(self, step: int) -> bool:
        """Whether the weights after `step` may be the best, and so must be saved and offered."""
        if not self._config.due(step, self._every):
            return False
        incumbent = self._incumbent()
        if self._by_success or not incumbent:
            return True
        if not self._file(step).exists():  # the algorithm does not validate
            return True
        return _has_less_error(records.read_columns(self._file(step)), self._errors(incumbent), incumbent.step == 0)

    def offer(self, step: int) -> None:
        """Keep the checkpoint of `step` if it beats the incumbent."""
        candidate, incumbent = Checkpoint.open(manifest.step_folder(self._run.folder.path, step)), self._incumbent()
        if incumbent and incumbent.step >= step:
            return
        if self._by_success:
            episodes = self._episodes(candidate)
            _log_success(step, episodes)
            better = not incumbent or success.displaces(episodes, self._episodes(incumbent), incumbent.step == 0)
        else:
            errors = self._errors(candidate)
            better = not incumbent or _has_less_error(errors, self._errors(incumbent), incumbent.step == 0)
        if better:
            self._keep(candidate, incumbent)

    def _incumbent(self) -> Checkpoint | None:
        steps = manifest.saved_steps(self._best)
        return Checkpoint.open(manifest.step_folder(self._best, steps[-1])) if steps else None

    def _keep(self, checkpoint: Checkpoint, incumbent: Checkpoint | None) -> None:
        checkpoint.copy(manifest.step_folder(self._best, checkpoint.step), state=False)
        if incumbent:
            manifest.remove(incumbent.folder)

    def _episodes(self, checkpoint: Checkpoint) -> success.Episodes:
        from egolap.orchestrator import closed_loop  # only this needs Gymnasium

        config, home = self._config, self._run.folder.path
        result = closed_loop.measure(self._backend, config.cluster, checkpoint, config.selection, home, "selection")
        return result.episodes

    def _file(self, step: int) -> epath.Path:
        return records.validation_file(self._run.folder, step, self._config.validation.observations)

    def _errors(self, checkpoint: Checkpoint) -> Measures:
        """What validation measured of a checkpoint. If it has not, as after a fork, a CPU worker does."""
        file = self._file(checkpoint.step)
        if not file.exists():
            config = self._config
            role = Role(Validator, (str(self._run.dataset.location), config.validation_episodes))
            spec = FleetSpec(name="validator", role=role, deadline_seconds=config.cluster.step_seconds)
            with Fleet(self._backend, config.cluster, spec) as fleet:
                measures = fleet.call(Validator.measure, str(checkpoint.folder), config.validation.observations)
            records.write_columns(file, measures)
        return records.read_columns(file)


class Validator:
    """The role that measures a checkpoint on the validation episodes."""

    def __init__(self, data: str, validation_episodes: int) -> None:
        self._data = Mixture(data, validation_episodes)

    def measure(self, checkpoint: str, observations: int) -> Measures:
        return heldout.measure(Checkpoint.open(checkpoint), self._data, self._data.validation, observations)


def _log_success(step: int, episodes: success.Episodes) -> None:
    log.info("step %d: %.1f%% of simulated episodes succeed", step, 100 * success.rate(episodes))


def _has_less_error(ours: Measures, incumbent: Measures, is_start: bool) -> bool:
    """Whether the executed part is nearer: in centimetres or, without any tool poses, in the joints' degrees.

    Against the start, the gain must be beyond noise, in that error or else in the cost of the words, and no angle
    may be worse.
    """
    leading = next(key for key in served.LEADING_ERRORS if key in ours)
    nearer = served.mean(ours[leading]) <= served.mean(incumbent[leading])
    if not is_start:
        return nearer
    blocks = blocks_of(ours["episode"])
    verdicts: dict[str, str] = {
        key: paired_difference(ours[key][None], incumbent[key][None], blocks, True).verdict
        for key in ("error_cm", "error_deg", "joint_error_deg", "greedy_cost")
        if key in ours and key in incumbent and has_interval(ours[key], blocks)
    }
    gained = "better" in (verdicts.get(leading), verdicts.get("greedy_cost"))
    return nearer and gained and "worse" not in (verdicts.get("error_deg"), verdicts.get("joint_error_deg"))
