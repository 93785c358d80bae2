"""LeRobot v2.0, v2.1 and v3.0. Frames are matched by count, since recorded timestamps drift."""

import collections
import functools
import json
import re
import threading
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic

from egolap.data import images
from egolap.data.sources import video
from egolap.data.sources.source import Recording, Source, reading
from egolap.errors import UserError

VERSIONS = ("v2.0", "v2.1", "v3.0")
BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
SLACK_FRAMES = 1.5
Row = dict[str, Any]


class Info(pydantic.BaseModel):
    codebase_version: str
    fps: pydantic.PositiveFloat
    chunks_size: pydantic.PositiveInt = 1000
    data_path: str
    video_path: str | None = None
    features: dict[str, dict[str, Any]]


class Place(NamedTuple):
    """Of an episode in a shared video file, by the listing."""

    frames_before: int
    frames_in_file: int
    clashes: bool  # with the time of another episode


class LeRobot(Source):
    FORMAT = "LeRobot"

    def __init__(self, root: Path) -> None:
        self.root, self._table = root, threading.local()
        with reading(root / "meta/info.json"):
            self._info = Info.model_validate(json.loads((root / "meta/info.json").read_bytes()))
        if self._info.codebase_version not in VERSIONS:
            raise UserError(f"{root} is LeRobot {self._info.codebase_version}; egolap reads {', '.join(VERSIONS)}")
        self._shared = self._info.codebase_version == "v3.0"  # files hold many episodes
        listing = sorted(root.glob("meta/episodes/*/*.parquet")) or [root / "meta/episodes/chunk-000/file-000.parquet"]
        self._episodes = _keyed(listing if self._shared else [root / "meta/episodes.jsonl"], "episode_index", "length")
        self._tasks = _texts(root / "meta" / ("tasks.parquet" if self._shared else "tasks.jsonl"), "task_index")
        annotated = root / "meta/tasks_annotated.parquet"  # MolmoAct2's instructions, one for each episode
        self._annotated = _texts(annotated, "episode_index") if annotated.exists() else {}
        self.indices = sorted(self._episodes)
        self.stamp = str(max(file.stat().st_mtime_ns for file in root.glob("meta/**/*") if file.is_file()))
        # The listing's pointers are often wrong after a merge, so the rows themselves say where each episode is.
        self._homes = {
            int(index): file
            for file in (sorted(root.glob("data/**/[!.]*.parquet")) if self._shared else ())
            for index in np.unique(_read_table(file, ["episode_index"]).column(0))
        }
        kinds = {name: feature.get("dtype") for name, feature in self._info.features.items()}
        videos = [name for name, kind in kinds.items() if kind == "video"]
        self._videos = [name for name in videos if any(self._path(index, name).exists() for index in self.indices)]
        self.absent = [name for name in videos if name not in self._videos]
        self._embedded = [name for name, kind in kinds.items() if kind == "image"]
        if unlisted := self._homes.keys() - self._episodes.keys():
            self.notes = [f"{len(unlisted)} episode(s) have rows, but are not listed in meta/episodes and are not read"]

    def files(self, index: int, cameras: Collection[str]) -> list[Path]:
        return [self._data_file(index), *(self._path(index, name) for name in cameras if name in self._videos)]

    def read(self, index: int) -> Recording:
        file, rows = self._data_file(index), self._rows(index)
        if len(rows) != (length := self._episodes[index]["length"]):
            raise UserError(f"{file} has {len(rows)} rows for it, but meta/episodes says {length}")
        if "frame_index" in rows.column_names and not np.array_equal(rows["frame_index"], np.arange(length)):
            raise UserError(f"{file}: frame_index does not count up from 0, so rows cannot be matched to the video")
        numeric = [name for name in rows.column_names if name not in (*self._embedded, *BOOKKEEPING)]
        return Recording(
            frames=length,
            fps=self._info.fps,
            columns={name: functools.partial(_numbers, rows[name]) for name in numeric},
            cameras={name: functools.partial(self._frames, index, name) for name in self._videos}
            | {
                name: functools.partial(self._images, rows[name])
                for name in self._embedded
                if name in rows.schema.names
            },
            instructions=self._instructions(index, rows),
            names={name: _leaves(feature.get("names")) for name, feature in self._info.features.items()},
        )

    def _data_file(self, index: int) -> Path:
        return self._homes.get(index) or self._path(index, None)

    def _path(self, index: int, camera: str | None) -> Path:
        """Each camera has its own file numbers."""
        entry, place = self._episodes[index], f"videos/{camera}" if camera else "data"
        chunk = int(entry.get(f"{place}/chunk_index") or 0) if self._shared else index // self._info.chunks_size
        number = int(entry.get(f"{place}/file_index") or 0)
        template = (self._info.video_path if camera else self._info.data_path) or ""
        try:
            relative = template.format(
                chunk_index=chunk, episode_chunk=chunk, file_index=number, episode_file=number, episode_index=index,
                video_key=camera,
            )  # fmt: skip
        except (LookupError, ValueError, AttributeError) as error:
            raise UserError(f"{self.root}/meta/info.json: cannot fill in '{template}' ({error!r})") from None
        return self._inside(relative)

    def _inside(self, relative: str) -> Path:
        if re.search(r"^[/\\]|(^|[/\\])\.\.([/\\]|$)", relative):
            raise UserError(f"{self.root} names a file outside itself, '{relative}'; correct its metadata")
        return self.root / relative

    def _rows(self, index: int) -> pa.Table:
        """Each thread keeps the file that it read last, since the next episode is likely there too."""
        if getattr(self._table, "file", None) != (file := self._data_file(index)):
            self._table.rows, self._table.file = _read_table(file), file
        table = self._table.rows
        if not self._shared:
            return table
        found = np.flatnonzero(table["episode_index"].to_numpy() == index)
        together = len(found) and found[-1] - found[0] == len(found) - 1
        return table.slice(found[0], len(found)) if together else table.take(found)

    def _instructions(self, index: int, rows: pa.Table) -> list[str]:
        if index in self._annotated or "task_index" not in rows.column_names:
            return [self._annotated.get(index) or "".join(_leaves(self._episodes[index].get("tasks"))[:1])] * len(rows)
        tasks = rows["task_index"].to_pylist()
        for task in set(tasks) - self._tasks.keys():
            raise UserError(f"it uses task {task}, which meta/tasks does not list")
        return [self._tasks[task] for task in tasks]

    def _images(self, column: pa.ChunkedArray, size: int) -> Iterator[bytes]:
        for cell in (each or {} for each in column.to_pylist()):
            with reading(file := self._inside(cell.get("path") or "data")):
                yield images.compress(cell.get("bytes") or file.read_bytes(), size)

    def _frames(self, index: int, camera: str, size: int) -> Iterator[bytes]:
        file = self._path(index, camera)
        if not self._shared:
            return video.pictures(file, size)
        with reading(file):
            line = video.timeline(file, file.stat().st_mtime_ns)
        (first, total, clash), length = self._places[camera][index], self._episodes[index]["length"]
        start, end = self._seconds(index, camera)
        if len(line.ticks) != total:  # the file holds other frames too, so only the timestamps can tell
            span = (end - start) * self._info.fps if end else len(line.ticks) - (total - length)
            if clash or abs(span - length) > SLACK_FRAMES or (not end and total != length):
                raise UserError(f"{file} has {len(line.ticks)} frames for {total} rows, and its timestamps do not fit")
            first = line.nearest(start)
        return video.pictures(file, size, line.ticks[first], length)

    def _seconds(self, index: int, camera: str) -> list[float]:
        return [self._episodes[index].get(f"videos/{camera}/{end}_timestamp") or 0.0 for end in ("from", "to")]

    @functools.cached_property
    def _places(self) -> dict[str, dict[int, Place]]:
        """By camera and episode."""
        places: dict[str, dict[int, Place]] = {camera: {} for camera in self._videos}
        for camera, found in places.items():
            members = collections.defaultdict(list)
            for index in self.indices:
                members[self._path(index, camera)].append(index)
            for order in (sorted(each, key=lambda i: self._seconds(i, camera)) for each in members.values()):
                ends = np.cumsum([0, *(self._episodes[index]["length"] for index in order)]).tolist()
                start, end = np.array([self._seconds(index, camera) for index in order]).T * self._info.fps
                overlaps = np.pad(end[:-1] - start[1:] > SLACK_FRAMES, 1)
                found |= {i: Place(ends[k], ends[-1], overlaps[k] or overlaps[k + 1]) for k, i in enumerate(order)}
        return places


def _read_table(file: Path, columns: list[str] | None = None) -> pa.Table:
    with reading(file, pa.ArrowException), pq.ParquetFile(file) as reader:
        wanted = columns or [name for name in reader.schema_arrow.names if not name.startswith("stats/")]
        return reader.read(wanted, use_threads=False).select(wanted)


def _keyed(files: list[Path], key: str, *needed: str) -> dict[int, Row]:
    found: dict[int, Row] = {}
    for file in files:
        with reading(file):
            lines = file.read_text(encoding="utf-8-sig").split("\n") if file.suffix == ".jsonl" else None
            for row in [json.loads(x) for x in lines if x.strip()] if lines else _read_table(file).to_pylist():
                row = row | {name: int(row[name]) for name in (key, *needed)}
                if found.setdefault(row[key], row) != row:
                    raise UserError(f"{file} lists {key} {row[key]} twice, differently; correct it")
    return found


def _texts(file: Path, key: str) -> dict[int, str]:
    """pandas stores the task as an unnamed index."""
    return {n: str(row.get("task") or row.get("__index_level_0__") or "") for n, row in _keyed([file], key).items()}


def _numbers(column: pa.ChunkedArray) -> np.ndarray:
    values = column.combine_chunks()
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    while hasattr(values, "value_lengths"):
        if values.null_count or len(values.value_lengths().unique()) > 1:
            raise ValueError("ragged")
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(len(column), -1)


def _leaves(names: Any) -> list[str]:
    """Names come as a list, a nested list, a table of lists, or not at all."""
    if isinstance(names, dict | list):
        return [leaf for part in (names.values() if isinstance(names, dict) else names) for leaf in _leaves(part)]
    return [] if names is None else [str(names)]
