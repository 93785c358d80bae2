"""The scheduler: a queue of work, and a fleet of workers that each pull an item when they are free.

A lost worker is replaced and its item is redone, so an item's result must not depend on who computes it, or how often.
"""

import collections
import logging
import statistics
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from egolap.cluster.workers import Backend, Role, Worker, WorkerLostError
from egolap.config.hardware import ClusterConfig, RoleConfig
from egolap.errors import JobError

STRAGGLER = 3.0  # times the usual duration of an item
POLL_SECONDS = 0.2
RETRY_SECONDS = 5.0
log = logging.getLogger(__name__)


class Broadcast(Protocol):
    """State, such as a version of the weights, that a worker's `load` must be given before an item."""

    @property
    def id(self) -> Hashable: ...

    def message(self, loaded: Hashable | None) -> Any:
        """The argument of `load`, for a worker that now has the state whose id is `loaded`."""


@dataclass(frozen=True, kw_only=True)
class FleetSpec:
    """Which workers a fleet has."""

    name: str  # of one worker, such as "actor"
    role: Role
    size: int | None = None  # None means one worker, whose name has no number
    hardware: RoleConfig = RoleConfig(device="cpu")
    deadline_seconds: float  # for one item
    advice: str = ""  # what to check if no worker can do the work
    duplicate_stragglers: bool = False  # whether an idle worker races one that is slow


@dataclass(eq=False)
class WorkItem:
    method: Callable[..., Any]
    arguments: tuple[Any, ...]
    needs: Broadcast | None
    started: dict[str, float] = field(default_factory=dict)  # by the name of each worker that is at it
    done: bool = False
    result: Any = None
    seconds: float = 0.0


@dataclass
class WorkerSlot:
    """The place of one worker, which outlives the processes that fill it."""

    name: str
    worker: Worker | None = None
    up: bool = False
    failures: int = 0  # in a row
    restarts: int = 0
    error: str = ""


class Fleet:
    """Starts its workers at once, in the background. Use it in a `with` block, or call `close`."""

    def __init__(self, backend: Backend, cluster: ClusterConfig, spec: FleetSpec) -> None:
        self._backend, self._cluster, self._spec = backend, cluster, spec
        self._changed = threading.Condition()
        self._queue: list[WorkItem] = []
        self._durations: collections.deque[float] = collections.deque(maxlen=64)
        self._fatal: BaseException | None = None
        self._closed = False
        self._last_up = time.monotonic()
        names = [spec.name] if spec.size is None else [f"{spec.name} {index}" for index in range(spec.size)]
        self._slots = [WorkerSlot(name) for name in names]
        self._threads = [threading.Thread(target=self._keep_filled, args=(slot,), daemon=True) for slot in self._slots]
        for thread in self._threads:
            thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(
        self, method: Callable[..., Any], requests: Iterable[Any], needs: Broadcast | None = None, urgent: bool = False
    ) -> list[WorkItem]:
        """Queue one call of a method of the role for each request. `urgent` ones go to the front."""
        return self._enqueue([WorkItem(method, (request,), needs) for request in requests], urgent)

    def gather(self, items: Sequence[WorkItem], while_waiting: Callable[[], None] = lambda: None) -> list[Any]:
        """Wait for the results, and give them in the order of `items`. `while_waiting` may end the wait by raising."""
        while True:
            while_waiting()
            with self._changed:
                self._changed.wait_for(lambda: self._fatal or all(item.done for item in items), POLL_SECONDS)
                if all(item.done for item in items):
                    return [item.result for item in items]
                self._check_alive()

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Have any one worker make a call, and wait for its result."""
        return self.gather(self._enqueue([WorkItem(method, arguments, None)], urgent=False))[0]

    def map(self, method: Callable[..., Any], requests: Iterable[Any]) -> Iterator[Any]:
        """Yield the result for each request, in order."""
        items = collections.deque(self.submit(method, requests))
        while items:
            yield self.gather([items.popleft()])[0]

    def clear(self) -> None:
        """Drop all work that is queued."""
        with self._changed:
            self._queue = []

    def processes(self) -> list[dict[str, Any]]:
        """The workers, as `egolap status` lists them."""
        return [
            slot.worker.describe() | {"state": "up" if slot.up else "starting", "restarts": slot.restarts}
            for slot in self._slots
            if slot.worker
        ]

    def close(self) -> None:
        """Stop every worker."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for slot in self._slots:
            if slot.worker:
                slot.worker.kill()
        deadline = time.monotonic() + RETRY_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _enqueue(self, items: list[WorkItem], urgent: bool) -> list[WorkItem]:
        with self._changed:
            self._queue = items + self._queue if urgent else self._queue + items
            self._changed.notify_all()
        return items

    def _check_alive(self) -> None:
        if self._fatal:
            raise self._fatal
        now = time.monotonic()
        if any(slot.up for slot in self._slots):
            self._last_up = now
        exhausted = all(slot.failures > self._cluster.restarts for slot in self._slots)
        if exhausted or now - self._last_up > self._cluster.start_seconds + RETRY_SECONDS:
            reason = next((slot.error for slot in self._slots if slot.error), "none started in cluster.start_seconds")
            raise self._error(f"no {self._spec.name} is able to work: {reason}")

    def _error(self, reason: str) -> JobError:
        return JobError(f"{reason}; {self._spec.advice}" if self._spec.advice else reason)

    def _keep_filled(self, slot: WorkerSlot) -> None:
        """Start a worker in the slot, again and again. On a cluster that grows later, this is how a worker joins."""
        try:
            while not self._closed:
                slot.worker = self._backend.spawn(slot.name, self._spec.hardware)
                try:
                    slot.worker.build(self._cluster.start_seconds, self._spec.role)
                    slot.up = True
                    self._serve(slot, slot.worker)
                except WorkerLostError as error:
                    self._note_loss(slot, slot.worker, error)
        except BaseException as error:
            with self._changed:
                self._fatal = error
                self._changed.notify_all()

    def _note_loss(self, slot: WorkerSlot, worker: Worker, error: WorkerLostError) -> None:
        if self._closed:
            return
        if not self._backend.remote:  # a thread cannot be ended, so it would keep its weights and its device
            raise self._error(str(error)) from error
        if slot.up:
            self._last_up = time.monotonic()
        slot.up, slot.error = False, str(error)
        slot.failures += 1
        slot.restarts += 1
        log.warning("%s; replacing it", error)
        worker.kill()
        if slot.failures > self._cluster.restarts:
            time.sleep(RETRY_SECONDS)

    def _serve(self, slot: WorkerSlot, worker: Worker) -> None:
        loaded: Hashable | None = None
        deadline = self._spec.deadline_seconds
        while item := self._take(slot):
            try:
                if item.needs and item.needs.id != loaded:
                    worker.call(deadline, self._spec.role.cls.load, item.needs.message(loaded))
                    loaded = item.needs.id
                self._finish(slot, item, worker.call(deadline, item.method, *item.arguments))
                slot.failures = 0
            finally:
                with self._changed:
                    del item.started[slot.name]
                    self._changed.notify_all()

    def _take(self, slot: WorkerSlot) -> WorkItem | None:
        """Wait for an item to work on. None means that the fleet is closed."""
        with self._changed:
            while not self._closed:
                for item in self._queue:
                    if not item.started or self._is_straggling(item):
                        item.started[slot.name] = time.monotonic()
                        return item
                self._changed.wait(POLL_SECONDS)
        return None

    def _is_straggling(self, item: WorkItem) -> bool:
        if not (self._spec.duplicate_stragglers and self._durations and len(item.started) == 1):
            return False
        (start,) = item.started.values()
        return time.monotonic() - start > STRAGGLER * statistics.median(self._durations)

    def _finish(self, slot: WorkerSlot, item: WorkItem, result: Any) -> None:
        with self._changed:
            if item in self._queue:  # not if a duplicate came first, or the queue was cleared
                self._queue.remove(item)
                item.result, item.done = result, True
                item.seconds = time.monotonic() - item.started[slot.name]
                self._durations.append(item.seconds)
