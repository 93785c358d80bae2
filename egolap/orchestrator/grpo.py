"""`egolap grpo`: sample, score, learn, publish."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, TypeVar

import numpy as np

from egolap import files
from egolap.actors.sampler import Sampler
from egolap.actors.vllm.sampler import SHARED_GPU, VllmSampler
from egolap.checkpoints import manifest
from egolap.checkpoints.manifest import Checkpoint, ModelMetadata
from egolap.cluster import ray_backend
from egolap.cluster.fleet import Fleet, Task
from egolap.cluster.workers import Backend, Worker, WorkerLostError
from egolap.config.jobs import GrpoConfig, RoleConfig
from egolap.data.dataset import Sample
from egolap.data.loader import Loader
from egolap.data.mixture import Mixture
from egolap.errors import JobError, UserError
from egolap.evaluation import heldout
from egolap.learner.learner import Learner
from egolap.orchestrator.job import Job, describe
from egolap.orchestrator.opening import OpenRun, Requirements, open_run
from egolap.orchestrator.versions import Versions
from egolap.rewards.scoring import load_function
from egolap.rewards.service import RewardService
from egolap.rollouts import Batch, Completions, RolloutRequest, Scores, Target
from egolap.runs import records
from egolap.runs.code_digest import code_digest
from egolap.runs.folder import Row, RunFolder
from egolap.runs.status import status
from egolap.sim.tasks import select as select_tasks
from egolap.training.mesh import reserve_cpu_devices

T = TypeVar("T")
log = logging.getLogger(__name__)


def grpo(
    config: GrpoConfig, out: files.PathLike, init: files.PathLike | None = None, fork: files.PathLike | None = None
) -> dict[str, Any]:
    """Train, or resume, the run at `out`. Returns its status."""
    with open_run(config, GrpoRequirements(), out, init, fork) as run:
        config = run.config
        if not run.finished:
            if not config.sim.every:
                manifest.retire_best(run.folder.path)
            with placed(config) as (site, config), contextlib.closing(GrpoJob(config, run, site)) as job:
                job.train()
        else:  # a kill may have come between the last save and its evaluation
            compete(Backend(), config, run, config.steps)
    return status(out)


class GrpoRequirements(Requirements[GrpoConfig]):
    def default_start(self, config: GrpoConfig) -> files.PathLike | None:
        raise UserError("GRPO starts from a pre-trained model; pass --init CHECKPOINT")

    def metadata(
        self, config: GrpoConfig, data: Mixture, source: Checkpoint | None, earlier: RunFolder | None, trained_on: bool
    ) -> ModelMetadata:
        assert source is not None
        select_tasks(config.sim.tasks)
        if config.rewards.function:
            load_function(config.rewards.function)
        if source.metadata.actions != "language":
            raise UserError(
                f"{source.folder} was trained with target.actions={source.metadata.actions}, for which there is no parser: "
                "GRPO's reward reads the motion from a language action; pre-train with target.actions=language"
            )
        if not source.metadata.has_language_actions:
            raise UserError(f"{source.folder} has not learnt language actions; run `egolap pretrain --init` on it")
        processor, sampling = source.metadata.processor(data, trained_on), config.sampling
        processor.tokenizer.marker(sampling.mode)  # refuses a mode that the checkpoint lacks
        longest = processor.room(data.train).action
        if longest > sampling.max_tokens and not sampling.ignore_eos:  # a right answer must be able to be valid
            raise UserError(f"sampling.max_tokens is too small: actions in this set take {longest} tokens; raise it")
        return source.metadata.having_seen(data)

    def code_digest(self, config: GrpoConfig) -> str:
        if not config.rewards.function:
            return ""
        load_function(config.rewards.function)
        return code_digest(config.rewards.function)


def compete(site: Backend, config: GrpoConfig, run: OpenRun, step: int) -> None:
    """If `sim.every` asks for it, keep the best of the start and the checkpoints so far."""
    if config.sim.every:
        from egolap.orchestrator.closed_loop import keep_best  # only this needs Gymnasium

        for each in dict.fromkeys([0, step * config.due(step, config.sim.every)]):
            keep_best(site, config.cluster, run.folder, config.sim, each)


@contextlib.contextmanager
def placed(config: GrpoConfig) -> Iterator[tuple[Backend, GrpoConfig]]:
    if config.fleet.actors == 0:
        if config.sampling.backend == "vllm":
            os.environ.setdefault(*SHARED_GPU)
        reserve_cpu_devices(max(config.learner.devices, config.sampler.devices))
        yield Backend(), config
        return
    with ray_backend.connect(config.cluster) as site:
        roles = {"learner": (config.learner, config.learner.hosts), "sampler": (config.sampler, config.fleet.actors)}
        yield site, config.model_copy(update=site.settle(roles))


class GrpoJob(Job):
    LEARNER: ClassVar[Any] = Learner
    SAMPLER: ClassVar[Any] = Sampler
    SHOWN = ("reward", "invalid_rate", "kl")
    config: GrpoConfig

    def __init__(self, config: GrpoConfig, run: OpenRun, site: Backend) -> None:
        super().__init__(config, run, site)
        order = run.folder.info().data_order
        self._processor = run.metadata.processor(run.dataset, trained_on=True)
        self._loader = Loader(run.dataset.train, order.seed, order.offset)
        self._room = self._processor.room(run.dataset.train).prompt
        self._sampler = VllmSampler if config.sampling.backend == "vllm" else self.SAMPLER
        self._fleet = Fleet(site, config, self._sampler, str(run.folder.start))
        self._rewards = self._spawn_rewards()  # its process starts while the first groups are sampled
        self._writer = ThreadPoolExecutor(1)
        self._versions = Versions(site, config.fleet.staleness)
        self._ahead: dict[int, tuple[list[Sample], list[Task]]] = {}

    def close(self) -> None:
        self._fleet.close()
        self._writer.shutdown()
        self._rewards.kill()

    def learner_arguments(self, resume: str | None) -> tuple[Any, ...]:
        return self.config, str(self.run.folder.path), str(self.run.folder.start), resume

    def begin(self, step: int) -> None:
        self._fleet.clear()
        self._versions, self._ahead = Versions(self.site, self.config.fleet.staleness), {}
        for update in self.call_learner(self.LEARNER.held):
            self._versions.publish(update)
        for later in range(step + 1, step + 2 + self.config.fleet.staleness):
            self._request(later)
        compete(self.site, self.config, self.run, step)

    def wants_save(self, step: int) -> bool:
        return super().wants_save(step) or self.config.due(step, self.config.sim.every)

    def saved(self, step: int) -> None:
        if self.config.due(step, self.config.sim.every):
            self.call_learner(self.LEARNER.wait)
            compete(self.site, self.config, self.run, step)

    def step(self, step: int) -> Row:
        windows, tasks = self._ahead.pop(step)
        marks = [time.monotonic()]
        groups = self._fleet.gather(tasks, self.keep_watch)
        marks.append(time.monotonic())
        targets = [self._processor.target(window) for window in windows]
        scores = self._score(targets, [group.samples for group in groups])
        marks.append(time.monotonic())
        scored = records.ScoredStep(
            step=step, version=tasks[0].weights.number, windows=windows,
            targets=targets, groups=groups, scores=scores,
        )  # fmt: skip
        summary = self._writer.submit(self._record, scored)
        batch = Batch(groups=groups, advantages=np.stack([each.advantages for each in scores]), prompt_room=self._room)
        try:
            metrics, update = self.call_learner(self.LEARNER.update, step, self.site.share(batch), self.site.remote)
        finally:
            row = summary.result()  # also if the learner is lost, so that no late write follows the rewind
        marks.append(time.monotonic())
        if step == 1 and row["invalid_rate"] == 1 and not self.config.rewards.replace:
            log.warning(
                "no completion is valid, so nothing is learnt; was the model pre-trained for this sampling.mode?"
            )
        self._versions.publish(update)
        self._request(step + 1 + self.config.fleet.staleness)
        seconds = dict(zip(("wait_seconds", "reward_seconds", "learn_seconds"), np.diff(marks).tolist(), strict=True))
        seconds["actor_seconds"] = sum(task.seconds for task in tasks)
        return row | metrics | seconds | {"sync_bytes": sum(tensor.nbytes for tensor in update.tensors.values())}

    def validate(self, step: int) -> Row:
        split = self.run.dataset.heldout
        units = _units(split.evenly_spaced(self.config.validation.observations), self.config.unit_size)
        probes, targets = zip(
            *(heldout.make_probe(split, self._processor, unit, self._room) for unit in units), strict=True
        )
        tasks = self._fleet.submit(self._sampler.probe, probes, self._versions.at_least(step), first=True)
        results = self._fleet.gather(tasks, lambda: None)  # the update is applied, so a signal waits for its row
        scores = self._score([target for unit in targets for target in unit], [each.samples for each in results])
        return heldout.summarise(heldout.by_observation(results, scores))

    def processes(self) -> list[dict[str, Any]]:
        actors = [
            describe(slot.worker, state="up" if slot.up else "starting", restarts=slot.restarts)
            for slot in self._fleet.slots
            if slot.worker
        ]
        return [*super().processes(), *([describe(self._rewards)] if self._rewards.pid else []), *actors]

    def _request(self, step: int) -> None:
        """Queue a step's sampling, as soon as the weights for it exist."""
        config = self.config
        if step > config.steps:
            return
        windows = [self._loader[(step - 1) * config.observations + i] for i in range(config.observations)]
        seen = list(map(self._processor.observation, windows))
        recurs = self._loader.recurs((config.steps - step) * config.observations)
        units = [
            RolloutRequest(
                step=step,
                indices=list(unit),
                observations=[seen[i] for i in unit],
                prompt_room=self._room,
                recurs=recurs,
            )
            for unit in _units(range(config.observations), config.unit_size)
        ]
        weights = self._versions.at_least(config.sampled_version(step))
        self._ahead[step] = windows, self._fleet.submit(self._sampler.sample, units, weights, first=False)

    def _record(self, scored: records.ScoredStep) -> Row:
        records.write_rollouts(self.run.folder, scored)
        return records.summarise(scored)

    def _score(self, targets: list[Target], samples: list[Completions]) -> list[Scores]:
        """A lost service is started again. No failure ever becomes a reward."""
        config, metadata, failures = self.config, self.run.metadata, 0
        while True:
            try:
                if not self._rewards.pid:
                    arguments = (
                        config.rewards,
                        metadata.tokenizer,
                        metadata.conventions,
                        config.sampling.mode == "reasoning",
                    )
                    self._rewards.build(config.cluster.start_seconds, RewardService, *arguments)
                return self._rewards.call(config.rewards.seconds, RewardService.score, targets, samples)
            except WorkerLostError as error:
                if (failures := failures + 1) > config.cluster.restarts or not self.site.remote:
                    blame = f"; check rewards.function {config.rewards.function}" if config.rewards.function else ""
                    raise JobError(f"{error}{blame}") from error
                log.warning("%s; replacing it", error)
                self._rewards.kill()
                self._rewards = self._spawn_rewards()

    def _spawn_rewards(self) -> Worker:
        return self.site.spawn("reward service", RoleConfig(device="cpu"))


def _units(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[first : first + size] for first in range(0, len(items), size)]
