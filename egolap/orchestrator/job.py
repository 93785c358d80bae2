"""The loop that all training commands share: steps, the log, checkpoints, signals and learner restarts."""

import abc
import collections
import contextlib
import errno
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

from egolap.checkpoints.manifest import Checkpoint
from egolap.cluster.workers import LOGS, Backend, Role, WorkerLostError
from egolap.config.jobs import JobConfig
from egolap.errors import JobError, StoppedError
from egolap.evaluation import heldout
from egolap.evaluation.served import LEADING_ERRORS, Measures
from egolap.orchestrator.learners import LearnerHosts
from egolap.orchestrator.opening import OpenRun
from egolap.orchestrator.selection import Selection
from egolap.runs import records, status
from egolap.runs.folder import Row
from egolap.runs.tracking import Tracker
from egolap.training.setup import LearnerSetup

MAX_SKIPPED = 5  # steps in a row with a non-finite update
REPORT_SECONDS = 30  # between lines of progress, where there is no terminal for a bar
log = logging.getLogger(__name__)


class Job(abc.ABC):
    """A subclass says what the learner is, and what one step does."""

    def __init__(self, config: JobConfig, run: OpenRun, backend: Backend, progress: Sequence[str]) -> None:
        """`progress` names the metrics that are shown while it trains."""
        self.config, self.run, self.backend = config, run, backend
        backend.logs = run.folder.path / LOGS
        self.learner = LearnerHosts(backend, config.cluster)
        self._selection = Selection(run, backend)
        self._progress = progress
        self._signal = 0
        self._listed: list[dict[str, Any]] = []
        self._reported = time.monotonic()

    @abc.abstractmethod
    def learner_role(self, setup: LearnerSetup) -> Role:
        """One host of the learner. It needs the methods `save(step)` and `wait()`."""

    @abc.abstractmethod
    def learner_gib(self) -> float:
        """The memory that each of the learner's devices will need, or 0 if that is not known."""

    @abc.abstractmethod
    def step(self, step: int) -> Row:
        """Train for one step, and return its metrics."""

    @abc.abstractmethod
    def validate(self, step: int) -> Measures:
        """Measure the weights after `step` on each validation observation."""

    def begin(self, step: int) -> None:  # noqa: B027
        """Called once the learner holds the state after `step`."""

    def processes(self) -> list[dict[str, Any]]:
        """The job's processes, for `egolap status`."""
        driver = {"role": "driver", "host": socket.gethostname(), "pid": os.getpid(), "state": "up"}
        return [driver, *self.learner.processes()]

    def train(self) -> None:
        """Run to `steps`. A lost learner is replaced, and work resumes from the newest checkpoint."""
        failures: collections.Counter[int] = collections.Counter()  # by the step from which the attempt began
        with self._handling_signals():
            while True:
                resume = self.run.folder.resume_point()
                done = resume.step if resume else 0
                try:
                    self.learner.start(self._learner_setup(resume), self.learner_role)
                    return self._train_from(done)
                except WorkerLostError as error:
                    self.check_signal()
                    failures[done] += 1
                    if failures[done] > self.config.cluster.restarts or not self.backend.remote:
                        raise JobError(f"{error}; run the same command to resume") from error
                    log.warning("%s; going back to the newest checkpoint", error)
                except OSError as error:
                    reason = f"{type(error).__name__}: {error}"
                    if error.errno == errno.ENOSPC:
                        reason = f"cannot write to {self.run.folder.path}: no space left on the disk"
                    raise JobError(f"{reason}; checkpoints are whole, so run the same command to resume") from error
                finally:
                    self.learner.kill()

    def check_signal(self) -> None:
        """Raise `StoppedError` if the user has asked the job to stop."""
        if self._signal:
            raise StoppedError(self._signal)

    def heartbeat(self) -> None:
        """Answer signals, and keep the list of processes up to date. Call this while waiting."""
        self.check_signal()
        processes = self.processes()
        if processes != self._listed:
            status.write_processes(self.run.folder, processes)
            self._listed = processes

    def save(self, step: int) -> None:
        """Begin to save a checkpoint. The log is written out first, so that no checkpoint is ahead of it."""
        self.run.folder.flush()
        self.learner.call("save", step)

    def _learner_setup(self, resume: Checkpoint | None) -> LearnerSetup:
        config, folder = self.config, self.run.folder
        return LearnerSetup(
            run=str(folder.path),
            data=str(self.run.data.location) if self.run.data else "",
            start=str(folder.start) if folder.info().start_digest else None,
            resume=str(resume.folder) if resume else None,
            metadata=self.run.metadata,
            seed=config.seed,
            precision=config.precision,
            hardware=config.learner,
            checkpoints=config.checkpoint,
            planned_gib=self.learner_gib(),
            start_seconds=config.cluster.start_seconds,
        )

    def _train_from(self, done: int) -> None:
        config, folder = self.config, self.run.folder
        if done:
            log.info("resuming %s after step %d of %d", folder.path, done, config.steps)
        self.begin(done)
        if done == 0 and self._can_validate_start():
            self._validate(0)
        self._selection.begin(done)
        saved, skipped, clock = done, 0, time.monotonic()
        bar = tqdm(desc=config.COMMAND, initial=done, total=config.steps, unit="step", disable=None)
        with bar, contextlib.closing(Tracker(config.wandb, folder, done)) as tracker:
            try:
                for step in range(done + 1, config.steps + 1):
                    self.heartbeat()
                    metrics = self.step(step)
                    if config.due(step, config.validation.every) and self._has_validation():
                        metrics |= self._validate(step)
                    self.run.check_lock()
                    now = time.monotonic()
                    row = {"step": step, "seconds": now - clock} | metrics
                    folder.append(row)
                    tracker.add(row)
                    done, clock = step, now
                    skipped = _count_skipped(step, row, skipped)
                    is_candidate = self._selection.wants(step)
                    if is_candidate or config.due(step, config.checkpoint.every):
                        self.save(step)
                        saved = step
                    if is_candidate:
                        self.learner.call("wait")
                        self._selection.offer(step)
                    self._show(bar, step, row)
            except StoppedError:
                if done > saved:
                    self.save(done)
                self.learner.call("wait")
                log.warning("stopped and saved after step %d; run the same command to resume", done)
                raise
        self.learner.call("wait")

    def _has_validation(self) -> bool:
        return self.run.data is not None and len(self.run.data.validation) > 0

    def _can_validate_start(self) -> bool:
        """Whether the learner's first weights are the start as it would be served, and not yet adapted to the data."""
        start = self._selection.start
        if not (start and self.config.validation.every and self._has_validation()):
            return False
        data = self.run.dataset
        theirs, ours = (each.processor(data, trained_on=True).robots for each in (start.metadata, self.run.metadata))
        return all(robot.normalises_like(theirs[name]) for name, robot in ours.items())

    def _validate(self, step: int) -> Row:
        """Keep each observation's measures, and return the figures for the log."""
        measures = self.validate(step)
        if measures:
            file = records.validation_file(self.run.folder, step, self.config.validation.observations)
            records.write_columns(file, measures)
        figures = heldout.summarise(measures)
        for key, unit in LEADING_ERRORS.items():
            if key in figures:
                message = "step %d: the served policy is %.2f%s off in validation, and standing still %.2f"
                log.info(message, step, figures[key], unit, figures[f"still_{key}"])
        return {f"heldout_{name}": value for name, value in figures.items()}

    def _show(self, bar: tqdm, step: int, row: Row) -> None:
        shown = ", ".join(f"{name} {row[name]:.4g}" for name in self._progress)
        bar.set_postfix_str(shown, refresh=False)
        bar.update()
        if time.monotonic() - self._reported > REPORT_SECONDS or step == self.config.steps:
            self._reported = time.monotonic()
            self.run.folder.flush()
            if bar.disable:
                log.info("%s step %d of %d: %s", self.config.COMMAND, step, self.config.steps, shown)

    @contextlib.contextmanager
    def _handling_signals(self) -> Iterator[None]:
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


def _count_skipped(step: int, row: Row, before: int) -> int:
    """Count the steps in a row whose update was not applied, and end the job after too many."""
    if not row["skipped"]:
        return 0
    if before + 1 >= MAX_SKIPPED:
        raise JobError(f"the last {MAX_SKIPPED} updates were not finite; fork the run with a lower learning rate")
    log.warning("step %d: the update was not finite, and was not applied", step)
    return before + 1
