"""A run folder: what job it holds, and its log of one row a step."""

import json
import logging
import math
import uuid
from pathlib import Path
from typing import Any, Literal, Self

import pydantic
from etils import epath

from egolap import files
from egolap.config.base import Settings, flatten
from egolap.config.jobs import GrpoConfig, JobConfig, PretrainConfig
from egolap.errors import UserError
from egolap.runs import lock

FORMAT = 1
log = logging.getLogger(__name__)
Row = dict[str, Any]


class RunInfo(Settings):
    format: int = FORMAT
    command: Literal["pretrain", "grpo"]
    config: dict[str, Any]
    data_digest: str
    start_digest: str = ""  # of the weights that `--init` gave
    start_config: dict[str, Any] = {}  # of the run that made them
    forked_from: str = ""
    id: str = pydantic.Field(default_factory=lambda: uuid.uuid4().hex[:12])

    @property
    def settings(self) -> PretrainConfig | GrpoConfig:
        return (GrpoConfig if self.command == "grpo" else PretrainConfig).model_validate(self.config)


class RunFolder:
    def __init__(self, location: files.PathLike) -> None:
        self.path = files.path(location)
        self.start = self.path / "start"  # a copy of the first weights, and so GRPO's reference
        self.codec = self.path / "codec"  # a copy of the target's, which is so kept frozen
        self.rollouts = self.path / "rollouts"
        self._info, self._metrics = self.path / "run.json", self.path / "metrics.jsonl"
        self._lines: list[str] = []  # kept only for an object store, which cannot append

    @classmethod
    def holding(cls, checkpoint: epath.Path) -> Self | None:
        """The run that a checkpoint lies in, if any."""
        return next((run for run in map(cls, list(checkpoint.parents)[:3]) if run.exists()), None)

    def exists(self) -> bool:
        return self._info.exists()

    def info(self) -> RunInfo:
        if not self.exists():
            raise UserError(f"{self.path} is not a run folder (no {self._info.name}); give a folder made by --out")
        try:
            info = RunInfo.model_validate_json(self._info.read_bytes())
            _ = info.settings
        except pydantic.ValidationError:
            raise UserError(f"{self._info} is damaged, or from a newer egolap; restore it, or upgrade") from None
        if info.format != FORMAT:
            raise UserError(f"{self._info} has format {info.format}, and this egolap reads {FORMAT}; upgrade egolap")
        return info

    def write_info(self, info: RunInfo) -> None:
        files.write_atomic(self._info, info.model_dump_json(indent=1).encode())

    def dataset(self, config: JobConfig) -> str:
        """The run's set: the one given, or the one that it simulates for itself."""
        return config.data or str(self.path / "data")

    def check_usable(self) -> None:
        """Refuse a folder that holds someone's other files. One with a lock file is a run that died while starting."""
        if self.path.exists() and not self.exists() and not (self.path / lock.LOCK).exists():  # noqa: SIM102
            if not self.path.is_dir() or any(self.path.iterdir()):
                raise UserError(f"{self.path} exists and is not a run folder; choose another --out")

    def check_resumable(self, config: JobConfig, quiet: bool = False) -> None:
        info = self.info()
        if info.command != config.COMMAND:
            raise UserError(f"{self.path} holds a {info.command} run; choose another --out")
        for key, (old, new) in changes(info.settings, config).items():
            if within(key, config.FREE):
                continue
            if not within(key, config.HARDWARE):
                raise UserError(
                    f"{key} is {new!r}, but {self.path} was run with {old!r}; set it back, "
                    f"or add --fork {self.path} and choose another --out"
                )
            if not quiet:
                log.warning("%s changes from %r to %r: the run goes on, equal up to rounding", key, old, new)

    def rows(self) -> list[Row]:
        text = self._metrics.read_text() if self._metrics.exists() else ""
        try:
            return [json.loads(line) for line in text.split("\n")[:-1] if line.strip()]  # a kill may tear the last
        except ValueError:
            raise UserError(f"{self._metrics} is damaged; remove its broken line") from None

    def rewind(self, step: int, rows: list[Row]) -> None:
        """Keep of `rows` and of the rollouts what led up to `step`. The rest is about to be made again."""
        self._lines = [_line(row) for row in rows if row["step"] <= step]
        files.write_atomic(self._metrics, "".join(self._lines).encode())
        if files.is_local(self.path):
            self._lines = []
        for file in self.rollout_files():
            if int(file.stem.removeprefix("step-")) > step:
                file.unlink()

    def rollout_files(self) -> list[epath.Path]:
        return sorted(self.rollouts.glob("step-[0-9]*.parquet")) if self.rollouts.exists() else []

    def append(self, row: Row) -> None:
        if files.is_local(self.path):
            with Path(self._metrics).open("a", encoding="utf-8") as stream:
                stream.write(_line(row))
        else:
            self._lines.append(_line(row))

    def flush(self) -> None:
        """Before a checkpoint, so that one never gets ahead of the log."""
        if not files.is_local(self.path):
            files.write_atomic(self._metrics, "".join(self._lines).encode())
        files.flush(self._metrics)


def changes(old: JobConfig, new: JobConfig) -> dict[str, tuple[Any, Any]]:
    before, after = flatten(old.model_dump()), flatten(new.model_dump())
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}


def within(key: str, names: tuple[str, ...]) -> bool:
    return any(f"{key}.".startswith(f"{name}.") for name in names)


def _line(row: Row) -> str:
    """JSON has no NaN, so that becomes null."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}) + "\n"
