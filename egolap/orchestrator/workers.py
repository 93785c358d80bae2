"""A role object somewhere, behind calls with deadlines. Here: in this process. `cluster` puts it on Ray."""

import abc
import os
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, TypeVar

from egolap import process
from egolap.config.jobs import RoleConfig
from egolap.errors import JobError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
LEAVE_SECONDS = 5


class WorkerLostError(JobError):
    """A worker died or missed its deadline. Its work can be done again."""


class Worker(abc.ABC):
    def __init__(self, name: str) -> None:
        self.name, self.host, self.pid = name, socket.gethostname(), 0

    @abc.abstractmethod
    def submit(self, method: Callable[..., Any], *args: Any) -> Future[Any]:
        """Call a method of the role's class. Submitting the class itself builds the role."""

    @abc.abstractmethod
    def locate(self, seconds: float) -> str:
        """Wait until the process exists, and return a free address on its host."""

    @abc.abstractmethod
    def kill(self) -> None: ...

    def call(
        self,
        seconds: float,
        method: Callable[Concatenate[Any, Arguments], Result],
        *args: Arguments.args,
        **_: Arguments.kwargs,
    ) -> Result:
        return collect([self], [self.submit(method, *args)], seconds)[0]

    def build(self, seconds: float, role: type, *args: Any) -> None:
        self.locate(seconds)
        collect([self], [self.submit(role, *args)], seconds)


def collect(workers: Sequence[Worker], calls: Sequence[Future[Any]], seconds: float) -> list[Any]:
    """Every call's result. The first failure ends the wait, since the others may be waiting for that worker."""
    done, late = futures.wait(calls, seconds, futures.FIRST_EXCEPTION)
    for call in done:
        call.result()
    if late:
        raise WorkerLostError(f"{workers[calls.index(late.pop())].name} gave no answer within {seconds:g} s")
    return [call.result() for call in calls]


class Holder:
    """The worker's own end: one role object."""

    def invoke(self, method: Callable[..., Any], args: Sequence[Any]) -> Any:
        if not isinstance(method, type):
            return method(self._role, *args)
        self._role: Any = method(*args)
        return None


class Site:
    """Where workers run. This one is the calling process."""

    remote = False

    def spawn(self, name: str, role: RoleConfig) -> Worker:
        return LocalWorker(name)

    def share(self, record: Any) -> Any:
        """A stand-in for `record` in calls to many workers, which sends it only once."""
        return record


class LocalWorker(Worker):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._holder: Holder | None = Holder()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()  # one thread may kill while another submits

    def submit(self, method: Callable[..., Any], *args: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def run(holder: Holder) -> None:
            try:
                future.set_result(holder.invoke(method, args))
            except BaseException as error:
                future.set_exception(error)

        with self._lock:
            if self._holder is None:
                future.set_exception(WorkerLostError(f"{self.name} was stopped"))
            else:
                # A daemon, so that a call that hangs cannot keep the process alive.
                self._thread = process.Abandonable(target=run, args=(self._holder,), name=self.name, daemon=True)
                self._thread.start()
        return future

    def locate(self, seconds: float) -> str:
        self.pid = os.getpid()
        return ""

    def kill(self) -> None:
        with self._lock:
            self._holder = None
        if self._thread:
            self._thread.join(LEAVE_SECONDS)
