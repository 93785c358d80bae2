"""A run folder: what job it holds, and its log of one row a step."""

import contextlib
import json
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from etils import epath

from egolap import files
from egolap.checkpoints import manifest
from egolap.data.mixture import Mixture
from egolap.errors import UserError
from egolap.runs import info as run_info
from egolap.runs import lock
from egolap.runs.info import RunInfo

STARTING = ".egolap-starting"  # while it is there and `run.json` is not, all else is a failed start's leftovers
log = logging.getLogger(__name__)
Row = dict[str, Any]


class RunFolder:
    """Reads and writes one run's files, on a local disk or in an object store."""

    def __init__(self, location: files.PathLike) -> None:
        self.path = files.path(location)
        self.start = self.path / "start"  # a copy of the first weights, and so GRPO's reference
        self.codec = self.path / "codec"  # a frozen copy of the action tokenizer
        self.simulated_data = self.path / "data"
        self.rollouts = self.path / "rollouts"
        self._info = self.path / "run.json"
        self._metrics = self.path / "metrics.jsonl"
        self._lines: list[str] = []  # kept only for an object store, which cannot append

    @classmethod
    def holding(cls, checkpoint: epath.Path) -> Self | None:
        """Returns the run that a checkpoint lies in, if any."""
        return next((run for run in map(cls, list(checkpoint.parents)[:3]) if run.exists()), None)

    def exists(self) -> bool:
        """Whether the folder holds a run."""
        return self._info.exists()

    def info(self) -> RunInfo:
        """Reads and validates `run.json`."""
        if not self.exists():
            raise UserError(f"{self.path} is not a run folder (no {self._info.name}); give a folder made by --out")
        try:
            info = run_info.parse(self._info.read_bytes())
            _ = info.settings
        except (ValueError, LookupError, TypeError):
            raise UserError(f"{self._info} is damaged, or from a newer egolap; restore it, or upgrade") from None
        if info.format > run_info.FORMAT:
            raise UserError(f"{self._info} has format {info.format}, which is newer than this egolap; upgrade it")
        return info

    def write_info(self, info: RunInfo) -> None:
        """Writes `run.json` in the current format, which marks the start as complete."""
        current = info.model_copy(update={"format": run_info.FORMAT})
        files.write_atomic(self._info, current.model_dump_json(indent=1).encode())
        (self.path / STARTING).unlink(missing_ok=True)

    def dataset(self) -> Mixture:
        """Opens the data that the run was trained on. It is known by its content, so it may have moved."""
        info = self.info()
        if not info.data_digest:
            raise UserError(f"{self.path} was run without a dataset; pass --data, or judge it in simulation with --sim")
        recorded = Path(info.settings.data or self.simulated_data)
        for place in self._places_of(recorded):
            with contextlib.suppress(UserError, OSError):
                if not place.exists():
                    continue
                found = Mixture(place)
                if found.digest == info.data_digest:
                    return found
        state = "is no longer" if recorded.exists() else "is missing, and was"
        raise UserError(f"{recorded} {state} the set that {self.path} was run on; pass --data with that set")

    def check_usable(self) -> None:
        """Refuse a folder that holds anything but a run, or the leftovers of one that died while starting."""
        if not self.path.exists() or self.exists() or (self.path / STARTING).exists():
            return
        if not self.path.is_dir() or any(entry.name != lock.LOCK for entry in self.path.iterdir()):
            raise UserError(
                f"{self.path} exists and is not a run folder; choose another --out, or put back its {self._info.name}"
            )

    def begin(self) -> None:
        """Mark the folder as starting, and clear away what an earlier failed start left."""
        if (self.path / STARTING).exists():
            for folder in (self.start, self.codec, self.simulated_data, self.rollouts, self.path / "checkpoints"):
                folder.rmtree(missing_ok=True)
        files.write_atomic(self.path / STARTING, b"")

    @contextlib.contextmanager
    def undone_by(self, refusal: type[Exception]) -> Iterator[None]:
        """Turns a run that has just begun into a failed start, if it is refused before its first step."""
        steps = len(self.rows())
        try:
            yield
        except refusal:
            if len(self.rows()) == steps:
                files.write_atomic(self.path / STARTING, b"")
                for file in (self._info, self._metrics):
                    file.unlink(missing_ok=True)
                (self.path / manifest.BEST).rmtree(missing_ok=True)
                self.begin()
            raise

    def resume_point(self) -> manifest.Checkpoint | None:
        """Returns the newest valid checkpoint, and rewinds the log to it. None if the run has never saved one."""
        checkpoint = manifest.newest_valid(self.path)
        step = checkpoint.step if checkpoint else 0
        last_saved = manifest.last_saved_step(self.path) or self._save_implied_by_log()
        if last_saved and not checkpoint:
            raise UserError(
                f"{self.path} saved a checkpoint at step {last_saved}, and now has none; "
                "put its checkpoints back, or choose another --out to start over"
            )
        if last_saved > step:
            self._keep_superseded(step)
        if checkpoint and step != manifest.last_saved_step(self.path):
            manifest.record_saved_step(self.path, step)
        self.rewind(step, self.rows())
        return checkpoint

    def rows(self) -> list[Row]:
        """Reads the log, which has a row of metrics for each step."""
        text = self._metrics.read_text() if self._metrics.exists() else ""
        try:
            return [json.loads(line) for line in text.split("\n")[:-1] if line.strip()]  # a kill may cut the last
        except ValueError:
            raise UserError(f"{self._metrics} is damaged; remove its broken line") from None

    def rewind(self, step: int, rows: list[Row]) -> None:
        """Keep of `rows` and of the rollouts what led up to `step`. The rest is about to be made again."""
        self._lines = [_line(row) for row in rows if row["step"] <= step]
        files.write_atomic(self._metrics, "".join(self._lines).encode())
        if files.is_local(self.path):
            self._lines = []
        for file in self.rollout_files():
            if step_of(file) > step:
                file.unlink()

    def rollout_files(self) -> list[epath.Path]:
        """Lists the rollouts' Parquet files, one for each step."""
        return files.children(self.rollouts, "step-[0-9]*.parquet")

    def append(self, row: Row) -> None:
        """Adds a row to the log. In an object store, it is written only by `flush`."""
        if files.is_local(self.path):
            with Path(self._metrics).open("a", encoding="utf-8") as stream:
                stream.write(_line(row))
        else:
            self._lines.append(_line(row))

    def flush(self) -> None:
        """Write the log out. Call it before a checkpoint, so that one never gets ahead of the log."""
        if not files.is_local(self.path):
            files.write_atomic(self._metrics, "".join(self._lines).encode())
        files.flush(self._metrics)

    def _places_of(self, recorded: Path) -> Iterator[Path]:
        """Where a path may be now, if a folder that held both it and the run has moved."""
        yield recorded
        for parent in Path(self.path).parents if files.is_local(self.path) else ():
            for depth in range(1, len(recorded.parts)):
                yield parent.joinpath(*recorded.parts[-depth:])

    def _save_implied_by_log(self) -> int:
        """Infers the last saved step of a format 1 run, which kept no record of its saves.

        A save that was under way has a folder, even if a kill left it partly written.
        """
        info = self.info()
        if info.format > 1 or manifest.saved_steps(self.path, committed=False):
            return 0
        config = info.settings
        reached = max((row["step"] for row in self.rows()), default=0)
        if reached == config.steps:
            return reached
        return (reached - 1) // config.checkpoint.every * config.checkpoint.every if reached else 0

    def _keep_superseded(self, step: int) -> None:
        """Sets aside the log and the rollouts after `step`.

        A checkpoint after `step` is gone, so the run goes back further than a crash would take it.
        """
        aside = self.path / f"superseded-{step:06d}-{os.urandom(2).hex()}"
        aside.mkdir()
        if self._metrics.exists():
            self._metrics.copy(aside / self._metrics.name)
        for file in self.rollout_files():
            if step_of(file) > step:
                file.rename(aside / file.name)
        log.warning("going back to step %d; the log and rollouts since then are kept in %s", step, aside.name)


def step_of(rollout_file: epath.Path) -> int:
    """Returns the step in a rollout file's name."""
    return int(rollout_file.stem.removeprefix("step-"))


def _line(row: Row) -> str:
    """Formats a row as a line of JSON. That has no NaN or infinity, so those become null."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}) + "\n"
