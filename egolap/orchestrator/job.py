"""The loop that both training commands share: steps, the log, checkpoints, signals and learner restarts."""

import abc
import contextlib
import errno
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from tqdm import tqdm

from egolap.cluster.workers import LOGS, Backend, Worker, WorkerLostError, collect
from egolap.config.jobs import JobConfig
from egolap.errors import JobError, StoppedError
from egolap.orchestrator.opening import OpenRun
from egolap.rollouts import Peer
from egolap.runs import status
from egolap.runs.folder import Row
from egolap.runs.tracking import Tracker

MAX_SKIPPED = 5  # steps in a row with a non-finite update
REPORT_SECONDS = 30  # between lines of progress, where there is no terminal for a bar
log = logging.getLogger(__name__)


class Job(abc.ABC):
    LEARNER: ClassVar[Any]
    SHOWN: ClassVar[tuple[str, ...]]

    def __init__(self, config: JobConfig, run: OpenRun, site: Backend) -> None:
        self.config, self.run, self.site = config, run, site
        site.logs = run.folder.path / LOGS
        self.learners: list[Worker] = []
        self._signal = 0
        self._listed: list[dict[str, Any]] = []
        self._reported = time.monotonic()

    @abc.abstractmethod
    def learner_arguments(self, resume: str | None) -> tuple[Any, ...]: ...

    @abc.abstractmethod
    def step(self, step: int) -> Row: ...

    @abc.abstractmethod
    def validate(self, step: int) -> Row: ...

    def begin(self, step: int) -> None:  # noqa: B027
        """Called once the learner holds the state after `step`."""

    def wants_save(self, step: int) -> bool:
        return self.config.due(step, self.config.checkpoint.every)

    def saved(self, step: int) -> None:  # noqa: B027
        """Called once a save that was due has begun."""

    def processes(self) -> list[dict[str, Any]]:
        driver = {"role": "driver", "host": socket.gethostname(), "pid": os.getpid(), "state": "up"}
        return [driver, *map(describe, self.learners)]

    def train(self) -> None:
        """Run to `steps`. A lost learner is replaced, and work resumes from the newest checkpoint."""
        failures, last_start = 0, -1
        with self._signals():
            while True:
                resume = self.run.folder.resume_point()
                done = resume.step if resume else 0
                failures, last_start = failures if done == last_start else 0, done
                try:
                    return self._train_from(done, str(resume.folder) if resume else None)
                except WorkerLostError as error:
                    self.check_signal()
                    if (failures := failures + 1) > self.config.cluster.restarts or not self.site.remote:
                        raise JobError(f"{error}; run the same command to resume") from error
                    log.warning("%s; going back to the newest checkpoint", error)
                except OSError as error:
                    reason = f"{type(error).__name__}: {error}"
                    if error.errno == errno.ENOSPC:
                        reason = f"cannot write to {self.run.folder.path}: no space left on the disk"
                    raise JobError(f"{reason}; checkpoints are whole, so run the same command to resume") from error
                finally:
                    for worker in self.learners:
                        worker.kill()

    def call_learner(self, method: Callable[..., Any], *args: Any) -> Any:
        """Every host makes the call, and the first one's answer counts."""
        calls = [worker.submit(method, *args) for worker in self.learners]
        return collect(self.learners, calls, self.config.cluster.step_seconds)[0]

    def check_signal(self) -> None:
        if self._signal:
            raise StoppedError(self._signal)

    def keep_watch(self) -> None:
        """Call this while waiting."""
        self.check_signal()
        if (processes := self.processes()) != self._listed:
            status.write_processes(self.run.folder, processes)
            self._listed = processes

    def _train_from(self, done: int, resume: str | None) -> None:
        config, folder = self.config, self.run.folder
        if done:
            log.info("resuming %s after step %d of %d", folder.path, done, config.steps)
        self._start_learners(resume)
        self.begin(done)
        saved, skipped, clock = done, 0, time.monotonic()
        bar = tqdm(desc=config.COMMAND, initial=done, total=config.steps, unit="step", disable=None)
        with bar, contextlib.closing(Tracker(config.wandb, folder, done)) as tracker:
            try:
                for step in range(done + 1, config.steps + 1):
                    self.keep_watch()
                    row = self.step(step)
                    if config.due(step, config.validation.every) and len(self.run.dataset.heldout):
                        row |= {f"heldout_{name}": value for name, value in self.validate(step).items()}
                    self.run.check_lock()
                    clock, before = time.monotonic(), clock
                    folder.append(row := {"step": step, "seconds": clock - before} | row)
                    tracker.add(row)
                    done, skipped = step, _count_skipped(step, row, skipped)
                    if self.wants_save(step):
                        saved = self._save(step)
                        self.saved(step)
                    self._show(bar, step, row)
            except StoppedError:
                if done > saved:
                    self._save(done)
                self.call_learner(self.LEARNER.wait)
                log.warning("stopped and saved after step %d; run the same command to resume", done)
                raise
        self.call_learner(self.LEARNER.wait)

    def _start_learners(self, resume: str | None) -> None:
        role, seconds = self.config.learner, self.config.cluster.start_seconds
        self.learners = [self.site.spawn(f"learner {rank}", role) for rank in range(role.hosts)]
        coordinator, *_ = [worker.locate(seconds) for worker in self.learners]
        calls = [
            worker.submit(self.LEARNER, *self.learner_arguments(resume), Peer(rank=rank, coordinator=coordinator))
            for rank, worker in enumerate(self.learners)
        ]
        collect(self.learners, calls, seconds)

    def _save(self, step: int) -> int:
        self.run.folder.flush()
        self.call_learner(self.LEARNER.save, step)
        return step

    def _show(self, bar: tqdm, step: int, row: Row) -> None:
        shown = ", ".join(f"{name} {row[name]:.4g}" for name in self.SHOWN)
        bar.set_postfix_str(shown, refresh=False)
        bar.update()
        if time.monotonic() - self._reported > REPORT_SECONDS or step == self.config.steps:
            self._reported = time.monotonic()
            self.run.folder.flush()
            if bar.disable:
                log.info("%s step %d of %d: %s", self.config.COMMAND, step, self.config.steps, shown)

    @contextlib.contextmanager
    def _signals(self) -> Iterator[None]:
        """The first SIGTERM or Ctrl-C asks for a save after this step. A second leaves at once."""

        def handle(number: int, _: Any) -> None:
            if self._signal:
                raise KeyboardInterrupt
            self._signal = number

        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)


def describe(worker: Worker, **more: Any) -> dict[str, Any]:
    return {"role": worker.name, "host": worker.host, "pid": worker.pid, "state": "up"} | more


def _count_skipped(step: int, row: Row, before: int) -> int:
    if not row["skipped"]:
        return 0
    if before + 1 >= MAX_SKIPPED:
        raise JobError(f"the last {MAX_SKIPPED} updates were not finite; fork the run with a lower learning rate")
    log.warning("step %d: the update was not finite, and was not applied", step)
    return before + 1
