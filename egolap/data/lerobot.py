"""Reads LeRobot v2.0 and v2.1 folders. Frames are matched by index, since recorded timestamps drift."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
from jaxtyping import Float, UInt8

from egolap.data.episode import Episode
from egolap.data.images import fit
from egolap.data.kinematics import Chain
from egolap.data.spec import Spec
from egolap.errors import UserError

VERSIONS = ("v2.0", "v2.1")
Record = TypeVar("Record", bound=pydantic.BaseModel)


class Info(pydantic.BaseModel):
    codebase_version: str
    fps: pydantic.PositiveFloat
    chunks_size: pydantic.PositiveInt = 1000
    data_path: str
    video_path: str | None = None
    features: dict[str, dict[str, Any]]


class EpisodeEntry(pydantic.BaseModel):
    episode_index: pydantic.NonNegativeInt
    length: int


class TaskEntry(pydantic.BaseModel):
    task_index: int
    task: str


class LeRobot:
    """Checks what it can without decoding, so that a wrong spec or a missing file is found at once."""

    def __init__(self, root: Path, spec: Spec, urdf: Path | None) -> None:
        self._root, self._spec = root, spec
        (self._info,) = _records(root / "meta/info.json", Info)
        if self._info.codebase_version not in VERSIONS:
            raise UserError(f"{root} is LeRobot {self._info.codebase_version}; egolap reads {' and '.join(VERSIONS)}")
        if urdf is None:
            raise UserError("this spec gives joint angles, so it needs the robot's kinematics; pass --urdf FILE")
        self._chains = [Chain(urdf, arm.joints.link) for arm in spec.arms]
        self._tasks = {entry.task_index: entry.task for entry in _records(root / "meta/tasks.jsonl", TaskEntry)}
        self._lengths = {e.episode_index: e.length for e in _records(root / "meta/episodes.jsonl", EpisodeEntry)}
        self.indices = sorted(self._lengths)
        videos = [name for name, feature in self._info.features.items() if feature.get("dtype") == "video"]
        for name in set(spec.cameras.values()) - set(videos):
            raise UserError(f"{root} has no video '{name}', only {videos}; correct the spec's cameras")
        files = (self._file(index, name) for index in self.indices for name in (None, *spec.cameras.values()))
        if missing := [file for file in files if not file.is_file()]:
            raise UserError(f"{missing[0]} is missing ({len(missing)} listed file(s) are); complete the download")

    def read(self, index: int) -> Episode:
        file = self._file(index, None)
        try:
            table = pq.read_table(file)
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"{file} is damaged ({error}); fetch it again") from None
        if len(table) != self._lengths[index]:
            raise UserError(f"{file} has {len(table)} rows, but meta/episodes.jsonl says {self._lengths[index]}")
        if not np.array_equal(_numbers(table, file, "frame_index", 0, 1)[:, 0], np.arange(len(table))):
            raise UserError(f"{file}: frame_index does not count up from 0, so rows cannot be matched to the video")
        positions, rotations, grippers = [], [], []
        for arm, chain in zip(self._spec.arms, self._chains, strict=True):
            joints = _numbers(table, file, arm.joints.column, arm.joints.start, chain.size)
            position, rotation = chain.pose(joints, np.pi / 180 if arm.joints.unit == "deg" else 1.0)
            opening = _numbers(table, file, arm.gripper.column, arm.gripper.index, 1)[:, 0]
            positions.append(position)
            rotations.append(rotation @ arm.tool_axes)
            grippers.append(np.clip((opening - arm.gripper.closed) / (arm.gripper.open - arm.gripper.closed), 0, 1))
        tasks = _numbers(table, file, "task_index", 0, 1)[:, 0].astype(int).tolist()
        for task in set(tasks) - self._tasks.keys():
            raise UserError(f"{file} uses task {task}, which meta/tasks.jsonl does not list")
        size = self._spec.image_size
        return Episode(
            index=index,
            fps=self._info.fps,
            positions_m=np.stack(positions, axis=1),
            rotations=np.stack(rotations, axis=1),
            grippers=np.stack(grippers, axis=1),
            images={slot: _frames(self._file(index, name), size) for slot, name in self._spec.cameras.items()},
            instructions=[self._tasks[task] for task in tasks],
        )

    def _file(self, index: int, camera: str | None) -> Path:
        template = (self._info.video_path if camera else self._info.data_path) or ""
        try:
            chunk = index // self._info.chunks_size
            return self._root / template.format(episode_chunk=chunk, episode_index=index, video_key=camera)
        except (LookupError, ValueError) as error:
            raise UserError(f"{self._root}/meta/info.json: cannot fill in '{template}' ({error!r})") from None


def _records(file: Path, kind: type[Record]) -> list[Record]:
    try:
        text = file.read_text(encoding="utf-8-sig")
        parts = text.split("\n") if file.suffix == ".jsonl" else [text]
        return [kind.model_validate_json(part) for part in parts if part.strip() or file.suffix == ".json"]
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"{file} is missing; give the folder of a LeRobot dataset, which holds meta/") from None
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text; fetch it again") from None
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{file} is damaged ({' '.join([*map(str, first['loc']), first['msg']])})") from None


def _numbers(table: pa.Table, file: Path, column: str, start: int, count: int) -> Float[np.ndarray, "T count"]:
    if column not in table.column_names:
        raise UserError(f"{file} has no column '{column}', only {table.column_names}")
    try:
        values = np.array(table[column].to_pylist(), np.float64).reshape(len(table), -1)
    except (TypeError, ValueError):
        raise UserError(f"{file}: '{column}' must hold the same count of numbers in every row") from None
    if values.shape[1] < start + count:
        raise UserError(f"{file}: '{column}' has {values.shape[1]} values, but the spec needs {start + count}")
    if not np.isfinite(values := values[:, start : start + count]).all():
        raise UserError(f"{file}: '{column}' has missing or infinite values; repair or remove this episode")
    return values


def _frames(file: Path, size: int) -> Iterator[UInt8[np.ndarray, "height width 3"]]:
    try:
        with av.open(file) as video:
            scaler = av.video.reformatter.VideoReformatter()
            for frame in video.decode(video=0):
                width, height = fit(frame.width, frame.height, min(size, max(frame.width, frame.height)))
                yield scaler.reformat(frame, width, height, "rgb24", interpolation="BILINEAR").to_ndarray()
    except (av.FFmpegError, IndexError) as error:
        raise UserError(f"{file} is damaged ({error}); fetch it again") from None
