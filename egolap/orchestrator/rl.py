"""The RL loop, for any algorithm: actors roll out, the driver scores, the learner updates and publishes."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from egolap import files, wire
from egolap.algorithms.base import Algorithm, RunContext
from egolap.checkpoints.manifest import Checkpoint, ModelMetadata
from egolap.cluster import ray_backend
from egolap.cluster.fleet import Fleet, FleetSpec, WorkItem
from egolap.cluster.workers import Backend, Role
from egolap.config.jobs import RlConfig
from egolap.data.mixture import Mixture
from egolap.errors import UserError
from egolap.evaluation.served import Measures
from egolap.learner.learner import Learner
from egolap.orchestrator.job import Job
from egolap.orchestrator.opening import OpenRun, Requirements, open_run
from egolap.orchestrator.selection import Selection
from egolap.orchestrator.versions import Versions
from egolap.runs.code_digest import code_digest
from egolap.runs.folder import Row, RunFolder
from egolap.runs.status import status
from egolap.training.mesh import reserve_cpu_devices
from egolap.training.setup import LearnerSetup


def train(
    algorithm: type[Algorithm],
    config: RlConfig,
    out: files.PathLike,
    init: files.PathLike | None = None,
    fork: files.PathLike | None = None,
) -> dict[str, Any]:
    """Train the run at `out` with an algorithm, from the checkpoint `init`, or resume it. Returns its status."""
    with open_run(config, RlRequirements(algorithm), out, init, fork) as run:
        if run.finished:
            Selection(run, Backend()).begin(run.config.steps)
        else:
            with RlJob.started(algorithm, run) as job:
                job.train()
    return status(out)


class RlRequirements(Requirements[RlConfig]):
    def __init__(self, algorithm: type[Algorithm]) -> None:
        self._algorithm = algorithm

    def default_start(self, config: RlConfig) -> files.PathLike | None:
        raise UserError(f"{config.COMMAND.upper()} starts from a pre-trained model; pass --init CHECKPOINT")

    def needs_data(self, config: RlConfig) -> bool:
        return self._algorithm.needs_data(config)

    def metadata(
        self,
        config: RlConfig,
        data: Mixture | None,
        source: Checkpoint | None,
        earlier: RunFolder | None,
        trained_on: bool,
    ) -> ModelMetadata:
        assert source is not None
        self._algorithm.check(config, data, source, trained_on)
        metadata = self._algorithm.metadata(config, source.metadata)
        return metadata.having_seen(data) if data else metadata

    def code_digest(self, config: RlConfig) -> str:
        name = wire.qualified_name(self._algorithm)
        own = "" if name.startswith("egolap.") else code_digest(name)
        return own + self._algorithm.code_digest(config)


class RlJob(Job):
    """Step n trains on rollouts from the weights after step n − 1 − staleness, whichever actors make them."""

    config: RlConfig

    def __init__(self, algorithm: type[Algorithm], config: RlConfig, run: OpenRun, backend: Backend) -> None:
        super().__init__(config, run, backend, algorithm.PROGRESS)
        context = RunContext(config=config, folder=run.folder, data=run.data, metadata=run.metadata, backend=backend)
        self._algorithm = algorithm(context)
        self._actor = self._algorithm.actor()
        spec = FleetSpec(
            name="actor",
            role=self._actor,
            size=max(1, config.fleet.actors),
            hardware=config.sampler,
            deadline_seconds=config.fleet.deadline_seconds,
            advice="" if backend.remote else "check fleet.deadline_seconds, and run the same command to resume",
            duplicate_stragglers=True,
        )
        self._fleet = Fleet(backend, config.cluster, spec)
        self._recorder = ThreadPoolExecutor(1)
        self._versions = Versions(backend, config.fleet.staleness)
        self._requested: dict[int, tuple[int, list[WorkItem]]] = {}  # by step, with the version that is sampled

    @classmethod
    @contextlib.contextmanager
    def started(cls, algorithm: type[Algorithm], run: OpenRun) -> Iterator["RlJob"]:
        """The job, with its workers starting: in this process if it has no actors, and otherwise on Ray."""
        config = run.config
        with contextlib.ExitStack() as stack:
            if config.fleet.actors == 0:
                reserve_cpu_devices(max(config.learner.devices, config.sampler.devices))
                backend = Backend()
            else:
                backend = stack.enter_context(ray_backend.connect(config.cluster))
                roles = {
                    "learner": (config.learner, config.learner.hosts),
                    "sampler": (config.sampler, config.fleet.actors),
                }
                config = config.model_copy(update=backend.resolve_devices(roles))
            yield stack.enter_context(contextlib.closing(cls(algorithm, config, run, backend)))

    def close(self) -> None:
        self._fleet.close()
        self._recorder.shutdown()
        self._algorithm.close()

    def learner_role(self, setup: LearnerSetup) -> Role:
        objective, settings = self._algorithm.objective()
        return Role(Learner, (setup, self.config.fleet, wire.qualified_name(objective), settings))

    def learner_gib(self) -> float:
        return self._algorithm.learner_gib()

    def begin(self, step: int) -> None:
        staleness = self.config.fleet.staleness
        self._fleet.clear()
        self._requested = {}
        self._versions = Versions(self.backend, staleness)
        for update in self.learner.call("versions"):
            self._versions.publish(update)
        for later in range(step + 1, step + 2 + staleness):
            self._request(later)

    def step(self, step: int) -> Row:
        version, items = self._requested.pop(step)
        started = time.monotonic()
        results = self._fleet.gather(items, self.heartbeat)
        gathered = time.monotonic()
        experience = self._algorithm.experience(step, version, results)
        scored = time.monotonic()

        recording = self._recorder.submit(experience.record)
        try:
            metrics, update = self.learner.call("update", step, self.backend.share(experience.batch))
        finally:
            recorded = recording.result()  # also if the learner is lost, so that no late write follows the rewind
        learnt = time.monotonic()

        self._versions.publish(update)
        self._request(step + 1 + self.config.fleet.staleness)
        costs = {
            "wait_seconds": gathered - started,
            "reward_seconds": scored - gathered,
            "learn_seconds": learnt - scored,
            "actor_seconds": sum(item.seconds for item in items),
            "sync_bytes": sum(tensor.nbytes for tensor in update.tensors.values()),
        }
        return recorded | metrics | costs

    def validate(self, step: int) -> Measures:
        def ask_actors(method: Callable[..., Any], requests: Sequence[Any]) -> list[Any]:
            # No heartbeat: the update is applied, so a signal must wait until the step has its row in the log.
            return self._fleet.gather(self._fleet.submit(method, requests, self._versions.at_least(step), urgent=True))

        return self._algorithm.validate(ask_actors)

    def processes(self) -> list[dict[str, Any]]:
        return [*super().processes(), *self._algorithm.processes(), *self._fleet.processes()]

    def _request(self, step: int) -> None:
        """Queue a step's rollouts, as soon as the weights for them exist."""
        if step <= self.config.steps:
            weights = self._versions.at_least(self.config.fleet.sampled_version(step))
            items = self._fleet.submit(self._actor.cls.rollout, self._algorithm.requests(step), weights)
            self._requested[step] = weights.number, items
