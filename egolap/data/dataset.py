"""A prepared set: one memory-mapped Arrow file for each episode, one row for each window."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import xxhash
from jaxtyping import Float

from egolap.config.base import Settings
from egolap.config.model import ARM_STATE, CHUNK_STEPS
from egolap.data.episode import Camera
from egolap.data.statistics import Statistics
from egolap.errors import UserError
from egolap.files import PathLike
from egolap.language.prompt import Frame

FORMAT = 1
INFO, INDEX = "set.json", "episodes.parquet"
CHECKED_BYTES = 1 << 30  # on opening, every file's size is checked, and this much of their content
OPEN_FILES = 512
CURE = "run `egolap data prepare` again"


class SetInfo(Settings):
    format: int = FORMAT
    name: str  # of the recording
    category: str  # names the statistics in a checkpoint
    fps: float
    rationale_source: str  # who wrote them
    frame: Frame
    cameras: list[Camera]
    statistics: Statistics
    index_digest: str  # the index holds each episode's digest, so this identifies the whole content


@dataclass(frozen=True, kw_only=True)
class Window:
    """One observation, and the second of motion that follows it. Nothing is normalised."""

    episode: int
    frame: int
    instruction: str
    rationale: str
    state: Float[np.ndarray, " state"]
    actions: Float[np.ndarray, "steps action"]
    images: list[bytes]

    @property
    def grippers(self) -> list[bool | None]:
        return (self.state[ARM_STATE - 1 :: ARM_STATE] >= 0.5).tolist()


def episode_file(folder: Path, episode: int) -> Path:
    return folder / f"episodes/{episode // 1000:04d}/{episode:07d}.arrow"


def read_episode(folder: Path, episode: int) -> pa.Table:
    file = episode_file(folder, episode)
    try:
        with pa.memory_map(str(file)) as source:
            table = pa.ipc.open_file(source).read_all()
        table.validate(full=True)
    except (OSError, pa.ArrowException):
        raise UserError(f"{file} is missing or damaged; {CURE}") from None
    return table


class Split:
    """The windows of some episodes, by random access."""

    def __init__(self, folder: Path, index: pa.Table) -> None:
        self._folder, self.indices = folder, index["episode"].to_numpy()
        self._starts = np.concatenate([[0], np.cumsum(index["windows"].to_numpy())])
        self._open = functools.lru_cache(OPEN_FILES)(self._map)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, position: int) -> Window:
        if not 0 <= position < len(self):
            raise IndexError(position)
        slot = np.searchsorted(self._starts, position, side="right") - 1
        return self.window(int(self.indices[slot]), int(position - self._starts[slot]))

    def window(self, episode: int, row: int) -> Window:
        columns = self._open(episode)
        return Window(
            episode=episode,
            frame=row,
            instruction=columns["instruction"][row].as_py(),
            rationale=columns["rationale"][row].as_py(),
            state=columns["state"][row].values.to_numpy(),
            actions=columns["actions"][row].values.to_numpy().reshape(CHUNK_STEPS, -1),
            images=columns["images"][row].as_py(),
        )

    def episodes(self) -> Iterator[list[Window]]:
        for first, end in itertools.pairwise(self._starts):
            yield [self[position] for position in range(first, end)]

    def spread(self, count: int) -> list[int]:
        """At most `count` positions, evenly spaced."""
        count = min(count, len(self))
        return [(2 * i + 1) * len(self) // (2 * count) for i in range(count)]

    def _map(self, episode: int) -> dict[str, pa.ChunkedArray]:
        table = read_episode(self._folder, episode)
        return dict(zip(table.column_names, table.columns, strict=True))


class Dataset:
    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.info = _read_info(self.folder / INFO)
        self.index = pq.read_table(pa.py_buffer(_checked(self.folder / INDEX, self.info.index_digest)))
        self.train, self.heldout = (split(self.folder, self.index, name) for name in ("train", "heldout"))

    @property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.info.model_dump_json(exclude={"name"}).encode())

    def verify(self) -> None:
        """Find missing and damaged files now, not hours into a job."""
        budget = CHECKED_BYTES
        for entry in self.index.to_pylist():
            file = episode_file(self.folder, entry["episode"])
            if not file.is_file() or file.stat().st_size != entry["bytes"]:
                raise UserError(f"{file} is missing or cut short; {CURE}")
            if (budget := budget - entry["bytes"]) >= 0:
                _checked(file, entry["digest"])

    def summary(self) -> dict[str, int | str]:
        return {
            "set": str(self.folder),
            "episodes": len(self.index),
            "heldout_episodes": self.index["split"].to_pylist().count("heldout"),
            "train_windows": len(self.train),
            "heldout_windows": len(self.heldout),
        }


def split(folder: Path, index: pa.Table, name: str) -> Split:
    return Split(folder, index.filter(index["split"].to_numpy() == name))


def _read_info(file: Path) -> SetInfo:
    if not file.is_file():
        raise UserError(f"{file.parent} is not a prepared set (no {INFO}); make one with `egolap data prepare`")
    try:
        info = SetInfo.model_validate_json(file.read_bytes())
    except pydantic.ValidationError:
        raise UserError(f"{file} is damaged, or from a newer egolap; {CURE}") from None
    if info.format != FORMAT:
        raise UserError(f"{file} has format {info.format}, and this egolap reads {FORMAT}; upgrade egolap")
    return info


def _checked(file: Path, digest: str) -> bytes:
    content = file.read_bytes() if file.is_file() else b""
    if xxhash.xxh3_128_hexdigest(content) != digest:
        raise UserError(f"{file} is missing or damaged; {CURE}")
    return content
