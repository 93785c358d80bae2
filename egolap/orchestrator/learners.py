"""The driver's handle on a learner, which may span several hosts."""

import dataclasses
from collections.abc import Callable
from typing import Any

from egolap.cluster.workers import Backend, Role, Worker, collect
from egolap.config.hardware import ClusterConfig
from egolap.training.setup import LearnerSetup


class LearnerHosts:
    """One worker for each host. They run in lockstep, so the loss of one is the loss of all."""

    def __init__(self, backend: Backend, cluster: ClusterConfig) -> None:
        self._backend, self._cluster = backend, cluster
        self._workers: list[Worker] = []

    def start(self, setup: LearnerSetup, role_for: Callable[[LearnerSetup], Role]) -> None:
        """Start the hosts, and wait until they have loaded their state."""
        seconds, ranks = self._cluster.start_seconds, range(setup.hardware.hosts)
        self._workers = [self._backend.spawn(f"learner {rank}", setup.hardware, threads=2) for rank in ranks]
        addresses = [worker.locate(seconds) for worker in self._workers]
        roles = [role_for(dataclasses.replace(setup, rank=rank, coordinator=addresses[0])) for rank in ranks]
        self._class = roles[0].cls
        calls = [worker.submit(role.cls, *role.arguments) for worker, role in zip(self._workers, roles, strict=True)]
        collect(self._workers, calls, seconds)

    def call(self, method: str, *arguments: Any) -> Any:
        """Have every host make a call, and return the first one's answer."""
        calls = [worker.submit(getattr(self._class, method), *arguments) for worker in self._workers]
        return collect(self._workers, calls, self._cluster.step_seconds)[0]

    def later(self, method: str, *arguments: Any) -> Callable[[], Any]:
        """Return a call to the present first host alone. It may be made while another call is under way there."""
        first, seconds = self._workers[0], self._cluster.step_seconds
        return lambda: first.call(seconds, getattr(self._class, method), *arguments)

    def processes(self) -> list[dict[str, Any]]:
        return [worker.describe() for worker in self._workers]

    def kill(self) -> None:
        for worker in self._workers:
            worker.kill()
