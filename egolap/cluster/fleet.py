"""The work queue. Each actor pulls a unit when it is free; a lost unit is redone and a slow one duplicated."""

import collections
import logging
import statistics
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from egolap.cluster.workers import Backend, Worker, WorkerLostError
from egolap.config.jobs import GrpoConfig
from egolap.errors import JobError
from egolap.orchestrator.versions import Published
from egolap.rollouts import RolloutRequest

STRAGGLER = 3.0  # times the usual duration of a unit
POLL_SECONDS = 0.2
RETRY_SECONDS = 5.0
log = logging.getLogger(__name__)


@dataclass(eq=False)
class Task:
    method: Callable[..., Any]
    work: RolloutRequest
    weights: Published
    started: dict[int, float] = field(default_factory=dict)  # by actor, for those now at it
    result: list[Any] | None = None
    seconds: float = 0.0


@dataclass
class Slot:
    """The place of one actor, which outlives the processes that fill it."""

    index: int
    worker: Worker | None = None
    up: bool = False
    failures: int = 0  # in a row
    restarts: int = 0
    error: str = ""


class Fleet:
    def __init__(self, site: Backend, config: GrpoConfig, sampler: Any, start: str) -> None:
        """`sampler` is the class that each actor builds."""
        self._site, self._config, self._sampler, self._start = site, config, sampler, start
        self._changed = threading.Condition()
        self._queue: list[Task] = []
        self._durations: collections.deque[float] = collections.deque(maxlen=64)
        self._fatal: BaseException | None = None
        self._closed, self._last_up = False, time.monotonic()
        self.slots = [Slot(index) for index in range(max(1, config.fleet.actors))]
        self._threads = [threading.Thread(target=self._keep, args=(slot,), daemon=True) for slot in self.slots]
        for thread in self._threads:
            thread.start()

    def submit(
        self, method: Callable[..., Any], units: Sequence[RolloutRequest], weights: Published, first: bool
    ) -> list[Task]:
        tasks = [Task(method, work, weights) for work in units]
        with self._changed:
            self._queue = tasks + self._queue if first else self._queue + tasks
            self._changed.notify_all()
        return tasks

    def gather(self, tasks: Sequence[Task], check: Callable[[], None]) -> list[Any]:
        """Results in the order of submission, whatever the order of arrival. `check` may end the wait by raising."""
        while True:
            check()
            with self._changed:
                if self._changed.wait_for(lambda: all(task.result is not None for task in tasks), POLL_SECONDS):
                    return [item for task in tasks for item in task.result or ()]
                self._check_alive()

    def clear(self) -> None:
        with self._changed:
            self._queue = []

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for slot in self.slots:
            if slot.worker:
                slot.worker.kill()
        deadline = time.monotonic() + RETRY_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _check_alive(self) -> None:
        if self._fatal:
            raise self._fatal
        cluster, now = self._config.cluster, time.monotonic()
        if any(slot.up for slot in self.slots):
            self._last_up = now
        exhausted = all(slot.failures > cluster.restarts for slot in self.slots)
        if exhausted or now - self._last_up > cluster.start_seconds + RETRY_SECONDS:
            reason = next((slot.error for slot in self.slots if slot.error), "none started in cluster.start_seconds")
            raise JobError(f"no actor is able to work: {reason}")

    def _keep(self, slot: Slot) -> None:
        """Keep the slot filled. On a cluster that grows later, this is how an actor joins."""
        while not self._closed:
            try:
                slot.worker = worker = self._site.spawn(f"actor {slot.index}", self._config.sampler)
                worker.build(self._config.cluster.start_seconds, self._sampler, self._config, self._start)
                slot.up, self._last_up = True, time.monotonic()
                self._serve(slot, worker)
            except WorkerLostError as error:
                if self._closed:
                    return
                if not self._site.remote:  # a thread cannot be ended, so it would keep its weights and its device
                    self._fatal = JobError(f"{error}; check fleet.deadline_seconds, and run the same command to resume")
                    return
                self._last_up = time.monotonic() if slot.up else self._last_up
                slot.up, slot.error = False, str(error)
                slot.failures, slot.restarts = slot.failures + 1, slot.restarts + 1
                log.warning("%s; replacing it", error)
                worker.kill()
                time.sleep(RETRY_SECONDS if slot.failures > self._config.cluster.restarts else 0)
            except BaseException as error:
                self._fatal = error
                return

    def _serve(self, slot: Slot, worker: Worker) -> None:
        held: uuid.UUID | None = None
        deadline = self._config.fleet.deadline_seconds
        while task := self._take(slot):
            result = None
            try:
                if held != task.weights.id:
                    worker.call(deadline, self._sampler.load, task.weights.message(held))
                    held = task.weights.id
                result = worker.call(deadline, task.method, task.work)
                slot.failures = 0
            finally:
                self._release(slot, task, result)

    def _take(self, slot: Slot) -> Task | None:
        with self._changed:
            while not self._closed:
                now = time.monotonic()
                slow = now - STRAGGLER * statistics.median(self._durations) if self._durations else -float("inf")
                for task in self._queue:
                    if not task.started or (len(task.started) == 1 and max(task.started.values()) < slow):
                        task.started[slot.index] = now
                        return task
                self._changed.wait(POLL_SECONDS)
        return None

    def _release(self, slot: Slot, task: Task, result: list[Any] | None) -> None:
        with self._changed:
            seconds = time.monotonic() - task.started.pop(slot.index)
            if result is not None and task in self._queue:
                task.result, task.seconds = result, seconds
                self._queue.remove(task)
                self._durations.append(seconds)
            self._changed.notify_all()
