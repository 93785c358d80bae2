"""LeRobot v2.0, v2.1 and v3.0."""

import codecs
import collections
import functools
import json
import re
import threading
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic

from egolap.data import images
from egolap.data.sources import folders, lerobot_videos
from egolap.data.sources.lerobot_videos import Place, Span
from egolap.data.sources.source import Recording, Source, reading
from egolap.errors import UserError

VERSIONS = ("v2.0", "v2.1", "v3.0")
BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
Row = dict[str, Any]


class Info(pydantic.BaseModel):
    """The fields of `meta/info.json` that are used."""

    codebase_version: str
    robot_type: Any = None
    fps: pydantic.PositiveFloat
    chunks_size: pydantic.PositiveInt = 1000
    total_episodes: int | None = None
    data_path: str
    video_path: str | None = None
    features: dict[str, dict[str, Any]]


class LeRobot(Source):
    """Reads a LeRobot dataset. The "listing" is its table of episodes, `meta/episodes`."""

    FORMAT = "LeRobot"

    def __init__(self, root: Path) -> None:
        self.root = root
        self._last_read = threading.local()
        with reading(root / "meta/info.json"):
            self._info = Info.model_validate(json.loads((root / "meta/info.json").read_bytes()))
        if self._info.codebase_version not in VERSIONS:
            raise UserError(f"{root} is LeRobot {self._info.codebase_version}; egolap reads {', '.join(VERSIONS)}")
        self._shared = self._info.codebase_version == "v3.0"  # files hold many episodes
        self.robot = str(self._info.robot_type or "")
        self.problems: list[str] = []
        self._episodes = self._read_listing()
        tasks = root / "meta" / ("tasks.parquet" if self._shared else "tasks.jsonl")
        self._tasks = self._texts(tasks, "task_index")
        self._task_texts = set(self._tasks.values())
        annotated = root / "meta/tasks_annotated.parquet"  # MolmoAct2's instructions, one for each episode
        self._annotated = self._texts(annotated, "episode_index") if annotated.exists() else {}
        self.indices = sorted(self._episodes)
        self.stamp = str(max(file.stat().st_mtime_ns for file in folders.find(root / "meta", Path.is_file)))
        data_files = folders.with_suffix(root / "data", ".parquet")
        self._episode_files = self._find_episode_files(data_files) if self._shared else {}
        kinds = {name: feature.get("dtype") for name, feature in self._info.features.items()}
        videos = [name for name, kind in kinds.items() if kind == "video"]
        self._videos = [name for name in videos if any(self._path(index, name).exists() for index in self.indices)]
        self.absent = [name for name in videos if name not in self._videos]
        self._embedded = [name for name, kind in kinds.items() if kind == "image"]
        if self._shared:
            self._check_listing(len(self._episode_files.keys() - self._episodes.keys()))
        else:
            self._check_listing(len(set(data_files) - {self._path(index, None) for index in self.indices}))

    def files(self, index: int, cameras: Collection[str]) -> list[Path]:
        """Lists an episode's Parquet file, and the video file of each of `cameras` that should have one."""
        videos = [name for name in cameras if name in (*self._videos, *self.absent)]
        return [self._data_file(index), *(self._path(index, name) for name in videos)]

    def read(self, index: int) -> Recording:
        """Reads an episode, and checks its rows against the listing."""
        file, rows = self._data_file(index), self._rows(index)
        length = self._episodes[index]["length"]
        if len(rows) != length:
            raise UserError(f"{file} has {len(rows)} rows for it, but meta/episodes says {length}")
        if "frame_index" in rows.column_names and not np.array_equal(rows["frame_index"], np.arange(length)):
            raise UserError(f"{file}: frame_index does not count up from 0, so rows cannot be matched to the video")
        numeric = [name for name in rows.column_names if name not in (*self._embedded, *BOOKKEEPING)]
        times_s = _timestamps(rows)
        cameras = {name: functools.partial(self._video_images, index, name, times_s) for name in self._videos}
        for name in self._embedded:
            if name in rows.schema.names:
                cameras[name] = functools.partial(self._embedded_images, rows[name])
        return Recording(
            frames=length,
            fps=self._info.fps,
            columns={name: functools.partial(_numbers, rows[name]) for name in numeric},
            cameras=cameras,
            instructions=self._instructions(index, rows),
            names={name: _leaves(feature.get("names")) for name, feature in self._info.features.items()},
            times_s=times_s,
        )

    def _read_listing(self) -> dict[int, Row]:
        """Reads the table of episodes. A killed recorder leaves its newest file unfinished, and the others intact."""
        if not self._shared:
            return self._read_keyed(self.root / "meta/episodes.jsonl", {}, "episode_index", "length")
        found: dict[int, Row] = {}
        first = self.root / "meta/episodes/chunk-000/file-000.parquet"
        for file in folders.with_suffix(self.root / "meta/episodes", ".parquet") or [first]:
            try:
                self._read_keyed(file, found, "episode_index", "length")
            except UserError as error:
                self.problems.append(str(error))
        if self.problems and not found:
            raise UserError(self.problems[0])
        return found

    def _find_episode_files(self, data_files: list[Path]) -> dict[int, Path]:
        """Finds the file that holds each episode's rows.

        The listing's pointers are often wrong after a merge, so they only decide between files that both have it.
        """
        candidates = collections.defaultdict(list)
        for file in data_files:
            try:
                for index in np.unique(_read_table(file, ["episode_index"]).column(0)).tolist():
                    candidates[index].append(file)
            except UserError as error:
                self.problems.append(str(error))
        chosen = {index: files[0] for index, files in candidates.items()}
        for index, files in candidates.items():
            if len(files) > 1 and index in self._episodes:
                chosen[index] = self._path(index, None)
                if chosen[index] not in files:
                    raise UserError(f"episode {index} has rows in both {files[0]} and {files[1]}; remove one")
        return chosen

    def _check_listing(self, unlisted: int) -> None:
        """Compares the listing with the rows and with the stated total. Any two that agree are believed."""
        listed, stated = len(self._episodes), self._info.total_episodes
        if unlisted and stated == listed:
            self.notes = [f"{unlisted} episode(s) have rows, but are not listed in meta/episodes and are not read"]
        elif unlisted:
            self.problems.append(f"meta/episodes lists {listed} episodes, but data/ has rows for {unlisted} more")
        elif stated is not None and stated > listed:
            self.problems.append(f"meta/episodes lists {listed} episodes, but meta/info.json says {stated}")

    def _read_keyed(self, file: Path, found: dict[int, Row], key: str, *needed: str) -> dict[int, Row]:
        """Adds a table's rows to `found` by their `key`, and returns it. `key` and `needed` must be integers."""
        with reading(file):
            rows = self._lines(file) if file.suffix == ".jsonl" else _read_table(file).to_pylist()
            for row in rows:
                row = row | {name: int(row[name]) for name in (key, *needed)}
                if found.setdefault(row[key], row) != row:
                    raise UserError(f"{file} lists {key} {row[key]} twice, differently; correct it")
        return found

    def _lines(self, file: Path) -> Iterator[Row]:
        """Yields the rows of a JSONL file. A partly written last line is noted as a problem."""
        *complete, last = file.read_bytes().removeprefix(codecs.BOM_UTF8).split(b"\n")
        yield from (json.loads(line) for line in complete if line.strip())
        try:
            if last.strip():
                yield json.loads(last)
        except ValueError:
            self.problems.append(f"{file} ends in an unfinished line")

    def _texts(self, file: Path, key: str) -> dict[int, str]:
        """Reads a table's tasks by `key`. pandas stores the task as an unnamed index."""
        rows = self._read_keyed(file, {}, key)
        return {number: str(row.get("task") or row.get("__index_level_0__") or "") for number, row in rows.items()}

    def _data_file(self, index: int) -> Path:
        return self._episode_files.get(index) or self._path(index, None)

    def _path(self, index: int, camera: str | None) -> Path:
        """Returns the listed path of an episode's video from `camera`, or of its rows if that is None."""
        entry = self._episodes[index]
        place = f"videos/{camera}" if camera else "data"  # each camera has its own file numbers
        chunk = int(entry.get(f"{place}/chunk_index") or 0) if self._shared else index // self._info.chunks_size
        number = int(entry.get(f"{place}/file_index") or 0)
        template = (self._info.video_path if camera else self._info.data_path) or ""
        try:
            relative = template.format(
                chunk_index=chunk,
                episode_chunk=chunk,
                file_index=number,
                episode_file=number,
                episode_index=index,
                video_key=camera,
            )
        except (LookupError, ValueError, AttributeError) as error:
            raise UserError(f"{self.root}/meta/info.json: cannot fill in '{template}' ({error!r})") from None
        return self._inside(relative)

    def _inside(self, relative: str) -> Path:
        """Resolves a path from the metadata, and refuses one that leaves the dataset's folder."""
        if re.search(r"^[/\\]|(^|[/\\])\.\.([/\\]|$)", relative):
            raise UserError(f"{self.root} names a file outside itself, '{relative}'; correct its metadata")
        return self.root / relative

    def _rows(self, index: int) -> pa.Table:
        """Reads an episode's rows. Each thread keeps its last file, since the next episode is likely there too."""
        file = self._data_file(index)
        if getattr(self._last_read, "file", None) != file:
            self._last_read.rows = _read_table(file)
            self._last_read.file = file
        table = self._last_read.rows
        if not self._shared:
            return table
        found = np.flatnonzero(table["episode_index"].to_numpy() == index)
        contiguous = len(found) > 0 and found[-1] - found[0] == len(found) - 1
        return table.slice(found[0], len(found)) if contiguous else table.take(found)

    def _instructions(self, index: int, rows: pa.Table) -> list[str]:
        listed = _leaves(self._episodes[index].get("tasks"))
        if index in self._annotated or "task_index" not in rows.column_names:
            first_listed = listed[0] if listed else ""
            return [self._annotated.get(index) or first_listed] * len(rows)
        tasks = rows["task_index"].to_pylist()
        if unlisted := set(tasks) - self._tasks.keys():
            raise UserError(f"it uses task {next(iter(unlisted))}, which meta/tasks does not list")
        instructions = [self._tasks[task] for task in tasks]
        # A task may have been reworded in one place. But if both texts are tasks, a merge has mixed up their numbers.
        if instructions and self._task_texts.intersection(listed) and set(instructions).isdisjoint(listed):
            raise UserError(f"its rows have the task {instructions[0]!r:.80}, but meta/episodes says {listed[0]!r:.80}")
        return instructions

    def _embedded_images(self, column: pa.ChunkedArray, size: int) -> Iterator[bytes]:
        for each in column:
            cell = each.as_py() or {}
            file = self._inside(cell.get("path") or "data")
            with reading(file):
                yield images.compress(cell.get("bytes") or file.read_bytes(), size)

    def _video_images(self, index: int, camera: str, times_s: np.ndarray | None, size: int) -> Iterator[bytes]:
        place, fps = self._places[camera][index], self._info.fps
        if times_s is None or not (np.diff(times_s) > 0).all():
            times_s = np.arange(place.span.rows) / fps
        return lerobot_videos.pictures(self._path(index, camera), place, fps, times_s - times_s[0], size)

    @functools.cached_property
    def _places(self) -> dict[str, dict[int, Place]]:
        """Where each episode lies in its video file, by camera and episode."""
        places: dict[str, dict[int, Place]] = {camera: {} for camera in self._videos}
        for camera, found in places.items():
            spans: dict[Path, dict[int, Span]] = collections.defaultdict(dict)
            for index, entry in self._episodes.items():
                start = entry.get(f"videos/{camera}/from_timestamp") or 0.0
                end = entry.get(f"videos/{camera}/to_timestamp") or 0.0
                spans[self._path(index, camera)][index] = Span(entry["length"], start, end)
            for members in spans.values():
                found |= lerobot_videos.places(members, self._info.fps)
        return places


def _read_table(file: Path, columns: list[str] | None = None) -> pa.Table:
    with reading(file, pa.ArrowException), pq.ParquetFile(file) as reader:
        wanted = columns or [name for name in reader.schema_arrow.names if not name.startswith("stats/")]
        return reader.read(wanted, use_threads=False).select(wanted)


def _timestamps(rows: pa.Table) -> np.ndarray | None:
    if "timestamp" not in rows.column_names or not len(rows):
        return None
    try:
        return _numbers(rows["timestamp"])[:, 0].astype(np.float64)
    except (ValueError, TypeError):
        raise UserError("'timestamp' must hold a number of seconds in each row") from None


def _numbers(column: pa.ChunkedArray) -> np.ndarray:
    """Converts a column of numbers, or of nested lists of them, to one flat row for each frame."""
    values = column.combine_chunks()
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    while hasattr(values, "value_lengths"):
        if values.null_count or len(values.value_lengths().unique()) > 1:
            raise ValueError("ragged")
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(len(column), -1)


def _leaves(names: Any) -> list[str]:
    """Flattens names, which come as a list, a nested list, a table of lists, or not at all."""
    if names is None:
        return []
    if isinstance(names, dict):
        names = list(names.values())
    if isinstance(names, list):
        return [leaf for part in names for leaf in _leaves(part)]
    return [str(names)]
