"""Where environments run: the suite's in this process, and any other in a child that may crash or hang."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import weakref
from typing import Any

from egolap.benchmarks import catalogue, interpreters
from egolap.checkpoints.manifest import ModelMetadata
from egolap.envs import host
from egolap.errors import UserError
from egolap.sim import tasks

KEPT_OUTPUT_BYTES = 1 << 14
START_SECONDS = 120  # for a new child's first call, which imports the simulator
# By `runpy`, since running the file would put its folder, with modules such as `video`, on the user's path.
RUN_HOST = "import runpy, sys; sys.path.append(sys.argv[2]); runpy.run_path(sys.argv[1], run_name='__main__')"


class EnvironmentLostError(Exception):
    """The child process crashed or hung, in the episode of this slot. All its episodes are lost."""

    def __init__(self, slot: int, reason: str, output: str = "") -> None:
        super().__init__(reason)
        self.add_note(output)  # so that the worker's log has the environment's own traceback
        self.slot = slot


class ChildHost:
    """A `host.Host` in a process of its own, in which every call has a deadline."""

    def __init__(self, python: str, seconds: float) -> None:
        self._seconds, self._next_seconds = seconds, max(seconds, START_SECONDS)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection, theirs = multiprocessing.Pipe()
        same_path = {} if python else {"PYTHONPATH": os.pathsep.join(sys.path)}
        arguments = host.__file__, interpreters.ADAPTERS, theirs.fileno(), os.getpid()
        command = [python or sys.executable, "-c", RUN_HOST, *map(str, arguments)]
        with theirs:
            try:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=self._output,
                    stderr=self._output,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | same_path,
                    start_new_session=True,  # Ctrl-C is for the job, which first saves
                )
            except OSError as error:
                raise UserError(f"cannot run the environments' interpreter {python}: {error.strerror}") from None
        self._process = process
        self.kill = weakref.finalize(self, _kill, process, self._connection, self._output)

    def call(self, method: str, slot: int, *arguments: Any) -> dict[str, Any]:
        """Call a method of the host for an episode's slot."""
        seconds, self._next_seconds = self._next_seconds, self._seconds
        try:
            self._connection.send_bytes(pickle.dumps((method, (slot, *arguments)), host.PICKLE_PROTOCOL))
            if not self._connection.poll(seconds):
                raise EnvironmentLostError(slot, f"it gave no answer within {seconds:g} s")
            reply = self._connection.recv()
        except (EOFError, OSError):
            raise EnvironmentLostError(slot, self._cause_of_death(), self._last_output()) from None
        if isinstance(reply, str):
            raise host.ContractError(reply)
        return reply

    def _cause_of_death(self) -> str:
        """The signal that ended the child, or else the last line that it printed."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            if (status := self._process.wait(self._seconds)) < 0:
                return f"it was ended by {signal.Signals(-status).name}"
        return self._last_output().rpartition("\n")[2] or "it exited"

    def _last_output(self) -> str:
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - KEPT_OUTPUT_BYTES))
        return self._output.read().decode(errors="replace").strip()


class Hosts:
    """Starts and steps episodes of any task.

    `python` is the interpreter of users' environments, and overrides a benchmark's own. A benchmark's adapter is told
    whose client the `policy` was made for, and whether this is `training`, when it may judge success less often.
    """

    def __init__(
        self, python: str, seconds: float, policy: ModelMetadata | None = None, training: bool = False
    ) -> None:
        self._python, self._seconds = python, seconds
        is_openpi = policy and policy.conventions.prompt != "lap"
        self._adapter_options = {"client": "openpi" if is_openpi else "lap", "training": training}
        self._here = host.Host()
        self._children: dict[str, ChildHost] = {}  # by benchmark; users' environments are under ""

    def reset(self, slot: int, task: str, seed: int) -> dict[str, Any]:
        """Start an episode; see `Host.reset`."""
        return self._call("reset", slot, task, task, *self._environment(task), seed)

    def step(self, slot: int, task: str, actions: list[list[float]], is_last: bool, film: bool) -> dict[str, Any]:
        """Take a chunk of actions; see `Host.step`."""
        return self._call("step", slot, task, actions, is_last, film)

    def demonstrate(self, index: int, task: str) -> dict[str, Any]:
        """Record a benchmark's expert; see `Host.demonstrate`."""
        return self._call("demonstrate", index, task, task, *self._environment(task))

    def close(self) -> None:
        """End every episode and environment. Later calls begin anew."""
        self._here.close()
        for child in self._children.values():
            child.kill()
        self._here, self._children = host.Host(), {}

    def _environment(self, task: str) -> tuple[str, dict[str, Any]]:
        """A task's Gymnasium id and options."""
        if benchmark := catalogue.benchmark_of(task):
            env_id, options = catalogue.environment(benchmark, task)
            return env_id, options | self._adapter_options
        if tasks.is_builtin(task):
            name, look = tasks.split_look(task)
            return f"egolap.sim.tabletop:{name}-v0", {"look": look}
        return task, {}

    def _call(self, method: str, slot: int, task: str, *arguments: Any) -> dict[str, Any]:
        try:
            if ":" not in task:  # an id without a module is registered in this process alone
                return getattr(self._here, method)(slot, *arguments)
            return self._child(task).call(method, slot, *arguments)
        except host.ContractError as error:
            raise UserError(str(error)) from None

    def _child(self, task: str) -> ChildHost:
        benchmark = catalogue.benchmark_of(task)
        name = benchmark.name if benchmark else ""
        if name not in self._children:
            python = self._python or (interpreters.python(benchmark) if benchmark else "")
            self._children[name] = ChildHost(python, self._seconds)
        return self._children[name]


def _kill(process: subprocess.Popen, *files: Any) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    for file in files:
        file.close()
