"""A worker holds one role object, behind calls with deadlines. Here are the interface and the in-process back end."""

import abc
import os
import socket
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any, Concatenate, NamedTuple

import platformdirs
from etils import epath

from egolap import files, shutdown
from egolap.config.hardware import RoleConfig
from egolap.errors import JobError, UserError

LEAVE_SECONDS = 5
LOGS = "logs"  # within a run folder
# JAX's and torch's, by name, since a worker may import neither.
DEVICE_ERRORS = {"JaxRuntimeError", "AcceleratorError", "OutOfMemoryError"}


class Role(NamedTuple):
    """A plain class for a worker to build, and the arguments to build it with. All must be annotated."""

    cls: Any
    arguments: tuple[Any, ...]


class WorkerLostError(JobError):
    """A worker died, missed its deadline or met a device error. Its work can be done again."""


class RaisedError(Exception):
    """An exception in a role's code, as text, which any process can unpickle."""

    def __init__(self, reason: str, trace: str, retry: bool) -> None:
        super().__init__(reason, trace, retry)
        self.reason, self.trace, self.retry = reason, trace, retry


class Worker(abc.ABC):
    """The caller's handle on a worker."""

    def __init__(self, name: str, logs: epath.Path | None = None) -> None:
        self.name, self.host, self.pid = name, socket.gethostname(), 0
        self._logs = logs or files.path(platformdirs.user_log_path("egolap"))

    @abc.abstractmethod
    def submit(self, method: Callable[..., Any], *args: Any) -> Future[Any]:
        """Call a method of the role's class. Submitting the class itself builds the role."""

    @abc.abstractmethod
    def locate(self, seconds: float) -> str:
        """Wait until the process exists, and return a free address on its host."""

    @abc.abstractmethod
    def kill(self) -> None:
        """Stop the worker."""

    def call[**Arguments, Result](
        self,
        seconds: float,
        method: Callable[Concatenate[Any, Arguments], Result],
        *args: Arguments.args,
        **_: Arguments.kwargs,
    ) -> Result:
        """Call a method of the role, and wait at most `seconds` for its result."""
        return collect([self], [self.submit(method, *args)], seconds)[0]

    def build(self, seconds: float, role: Role) -> None:
        """Wait for the process, and build its role object."""
        self.locate(seconds)
        collect([self], [self.submit(role.cls, *role.arguments)], seconds)

    def describe(self) -> dict[str, Any]:
        """The worker, as `egolap status` lists it."""
        return {"role": self.name, "host": self.host, "pid": self.pid, "state": "up"}

    def _explain(self, raised: RaisedError) -> JobError:
        """Write the traceback to a file, and make the one-line error that names the file."""
        file = self._logs / f"{self.name.replace(' ', '-')}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.log"
        try:
            self._logs.mkdir(parents=True, exist_ok=True)
            file.write_text(raised.trace)
            where = f"traceback in {file}"
        except Exception as error:  # such as a full disk, which must not hide the first error
            where = f"its traceback could not be saved: {error}"
        kind = WorkerLostError if raised.retry else JobError
        explained = kind(f"{self.name} failed: {raised.reason} ({where})")
        explained.__cause__ = raised.__cause__ or raised
        return explained


def collect(workers: Sequence[Worker], calls: Sequence[Future[Any]], seconds: float) -> list[Any]:
    """Every call's result. The first failure ends the wait, since the others may be waiting for that worker."""
    done, late = futures.wait(calls, seconds, futures.FIRST_EXCEPTION)
    for call in done:
        call.result()
    if late:
        raise WorkerLostError(f"{workers[calls.index(late.pop())].name} gave no answer within {seconds:g} s")
    return [call.result() for call in calls]


class RoleShell:
    """The worker's own end, which holds the role object."""

    def invoke(self, method: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Call a method of the role, or build the role if `method` is its class."""
        try:
            if not isinstance(method, type):
                return method(self._role, *args)
            self._role: Any = method(*args)
            return None
        except Exception as error:
            if isinstance(error, UserError) or (isinstance(error, JobError) and error.__cause__ is None):
                raise  # its message says all
            text = str(error) if isinstance(error, JobError) else f"{type(error).__name__}: {error}"
            raise RaisedError(text.splitlines()[0], traceback.format_exc(), _is_transient(error)) from error


def _is_transient(error: BaseException | None) -> bool:
    """Whether a device or a peer caused the error, so that a new process may succeed."""
    if error is None:
        return False
    lost_peer = "Gloo" in str(error)  # JAX reports a failed CPU collective as a ValueError
    known = type(error).__name__ in DEVICE_ERRORS or isinstance(error, TimeoutError)
    return known or lost_peer or _is_transient(error.__cause__)


class Backend:
    """Where workers run. This one is the calling process."""

    remote = False
    logs: epath.Path | None = None  # where the tracebacks of workers go; by default, the user's log folder

    def spawn(self, name: str, hardware: RoleConfig, threads: int = 1) -> Worker:
        """Begin to start a worker, which has no role yet. It must be able to answer `threads` calls at once."""
        return LocalWorker(name, self.logs)

    def share(self, record: Any) -> Any:
        """A stand-in for `record` in calls to many workers, which sends it only once."""
        return record


class LocalWorker(Worker):
    """Runs each call on a thread of this process. Arguments and results are passed as they are."""

    def __init__(self, name: str, logs: epath.Path | None = None) -> None:
        super().__init__(name, logs)
        self._shell: RoleShell | None = RoleShell()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()  # one thread may kill while another submits

    def submit(self, method: Callable[..., Any], *args: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def run(shell: RoleShell) -> None:
            try:
                future.set_result(shell.invoke(method, args))
            except RaisedError as error:
                future.set_exception(self._explain(error))
            except BaseException as error:
                future.set_exception(error)

        with self._lock:
            if self._shell is None:
                future.set_exception(WorkerLostError(f"{self.name} was stopped"))
            else:
                # A daemon, so that a call that hangs cannot keep the process alive.
                thread = shutdown.Abandonable(target=run, args=(self._shell,), name=self.name, daemon=True)
                thread.start()
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return future

    def locate(self, seconds: float) -> str:
        self.pid = os.getpid()
        return ""

    def kill(self) -> None:
        with self._lock:
            self._shell = None
        for thread in self._threads:
            thread.join(LEAVE_SECONDS)
