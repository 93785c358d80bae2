"""The RL loop, for any algorithm: actors roll out, the driver scores, the learner updates and publishes."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from egolap import files, wire
from egolap.algorithms.base import Algorithm, RunContext
from egolap.checkpoints.manifest import Checkpoint, ModelMetadata
from egolap.cluster import ray_backend
from egolap.cluster.fleet import POLL_SECONDS, Fleet, FleetSpec, WorkItem
from egolap.cluster.workers import Backend, Role
from egolap.config.jobs import RlConfig
from egolap.data import contract
from egolap.data.mixture import Mixture
from egolap.errors import UserError
from egolap.evaluation.served import Measures
from egolap.learner.learner import Learner
from egolap.orchestrator.job import Job
from egolap.orchestrator.opening import OpenRun, Requirements, open_run
from egolap.orchestrator.selection import Selection
from egolap.orchestrator.versions import Versions, WeightBroadcast
from egolap.runs.code_digest import code_digest
from egolap.runs.folder import Row, RunFolder
from egolap.runs.status import status
from egolap.training.mesh import reserve_cpu_devices
from egolap.training.setup import LearnerSetup
from egolap.training.sync import WeightUpdate

Requested = tuple[WeightBroadcast, list[WorkItem]]  # a step's work, and the weights that it is done with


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
        if not data:
            return metadata
        robots = contract.with_profiles(metadata.embodiments, data, trained_on)
        return metadata.model_copy(update={"embodiments": robots}).having_seen(data)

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
        self._publisher = ThreadPoolExecutor(1)  # fetches each version in turn, and queues the work that waits for it
        self._requested: dict[int, Future[Requested]] = {}  # by step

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
        self._publisher.shutdown(cancel_futures=True)
        self._algorithm.close()

    def learner_role(self, setup: LearnerSetup) -> Role:
        objective, settings = self._algorithm.objective()
        return Role(Learner, (setup, self.config.fleet, wire.qualified_name(objective), settings))

    def learner_gib(self) -> float:
        return self._algorithm.learner_gib()

    def begin(self, step: int) -> None:
        staleness = self.config.fleet.staleness
        futures.wait(self._requested.values())  # those of a lost learner, which fail
        self._fleet.clear()
        self._versions = Versions(self.backend, staleness)
        for update in self.learner.call("versions"):
            self._versions.publish(update)
        self._requested = {
            later: self._publisher.submit(self._queue, later, self._requests(later))
            for later in range(step + 1, step + 2 + staleness)
        }

    def step(self, step: int) -> Row:
        started = time.monotonic()
        self.learner.call("prepare", step)
        prepared = time.monotonic()
        sampled, items = self._wait_for(self._requested.pop(step))
        results = self._fleet.gather(items, self.heartbeat)
        gathered = time.monotonic()
        experience = self._algorithm.experience(step, sampled.number, results)
        scored = time.monotonic()

        later = step + 1 + self.config.fleet.staleness
        meanwhile = self._recorder.submit(lambda: (experience.record(), self._requests(later)))
        try:
            metrics = self.learner.call("update", step, self.backend.share(experience.batch))
        finally:
            recorded, requests = meanwhile.result()  # also if the learner is lost, so that no write follows the rewind
        fetch = self.learner.later("published", step)
        self._requested[later] = self._publisher.submit(self._publish, fetch, later, requests)
        costs = {
            "wait_seconds": gathered - prepared,
            "reward_seconds": scored - gathered,
            "learn_seconds": prepared - started + time.monotonic() - scored,
            "actor_seconds": sum(item.seconds for item in items),
            "sync_bytes": sampled.size,
        }
        return recorded | metrics | costs

    def validate(self, step: int) -> Measures:
        def ask_actors(method: Callable[..., Any], requests: Sequence[Any]) -> list[Any]:
            # No heartbeat: the update is applied, so a signal must wait until the step has its row in the log.
            weights, _ = self._requested[step + 1 + self.config.fleet.staleness].result()
            return self._fleet.gather(self._fleet.submit(method, requests, weights, urgent=True))

        return self._algorithm.validate(ask_actors)

    def processes(self) -> list[dict[str, Any]]:
        return [*super().processes(), *self._algorithm.processes(), *self._fleet.processes()]

    def _requests(self, step: int) -> Sequence[Any]:
        return self._algorithm.requests(step) if step <= self.config.steps else []

    def _publish(self, fetch: Callable[[], WeightUpdate], step: int, requests: Sequence[Any]) -> Requested:
        """Fetch the learner's next version, and queue the requests of the step that samples from it."""
        self._versions.publish(fetch())
        return self._queue(step, requests)

    def _queue(self, step: int, requests: Sequence[Any]) -> Requested:
        weights = self._versions.at_least(self.config.fleet.sampled_version(step))
        return weights, self._fleet.submit(self._actor.cls.rollout, requests, weights)

    def _wait_for(self, requested: Future[Requested]) -> Requested:
        while futures.wait([requested], POLL_SECONDS).not_done:
            self.heartbeat()
        return requested.result()
