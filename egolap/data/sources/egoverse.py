"""EgoVerse: a Zarr v3 group for each episode. Arrays may be padded past `total_frames`."""

import functools
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from egolap.data import images
from egolap.data.sources import folders
from egolap.data.sources.source import Files, Recording, reading
from egolap.errors import UserError

BLOCK = 64  # images read at a time
TIMESTAMPS = "obs_rgb_timestamps_ns"


class EgoVerse(Files):
    """Reads EgoVerse's recordings."""

    FORMAT = "EgoVerse"

    def files(self, index: int, cameras: Collection[str]) -> list[Path]:
        """Lists the metadata file of an episode's store, which stands for all of it."""
        return [self.episodes[index] / "zarr.json"]

    def read(self, index: int) -> Recording:
        """Reads an episode. Arrays named `images.*` are its cameras, and the others its columns."""
        file = self.episodes[index]
        with reading(file, RuntimeError):
            group = zarr.open_group(file, mode="r")
            attributes: dict[str, Any] = dict(group.attrs)
            arrays: dict[str, Any] = {
                entry.name: group[entry.name] for entry in folders.entries(file) if (entry / "zarr.json").exists()
            }
            arrays = {name: each for name, each in arrays.items() if isinstance(each, zarr.Array)}
            _check_keypoint_order(file, str(attributes.get("embodiment", "")), arrays)
            frames = int(attributes["total_frames"])
            task = attributes.get("task_description") or attributes.get("task_name") or ""
            instructions = [str(task)] * frames
            if "annotations" in arrays:
                for note in map(json.loads, arrays.pop("annotations")[:]):
                    for frame in range(max(0, note["start_idx"]), min(frames, note["end_idx"])):
                        instructions[frame] = str(note["text"])
            cameras = {name: arrays.pop(name) for name in list(arrays) if name.startswith("images.")}
            stamps: Any = arrays[TIMESTAMPS][:frames].ravel() if TIMESTAMPS in arrays else ()
            return Recording(
                frames=frames,
                fps=float(attributes["fps"]),
                columns={name: functools.partial(_column, file, array, frames) for name, array in arrays.items()},
                cameras={name: functools.partial(_pictures, file, array, frames) for name, array in cameras.items()},
                instructions=instructions,
                times_s=(stamps - stamps[0]) / 1e9 if 0 < len(stamps) == frames else None,
            )


def _check_keypoint_order(file: Path, embodiment: str, names: Collection[str]) -> None:
    """Refuses an Aria store that lacks Aria's own keypoints, since its others are then not in MANO's order."""
    from_aria = embodiment.lower().startswith("aria") or "obs_eye_gaze" in names
    for side in ("left", "right"):
        if from_aria and f"{side}.obs_keypoints" in names and f"{side}.obs_aria_keypoints" not in names:
            raise UserError(
                f"{file} is from Aria but has no {side}.obs_aria_keypoints, so its keypoints are in Aria's order, "
                "not MANO's; download the whole of its current version"
            )


def _column(file: Path, array: Any, frames: int) -> np.ndarray:
    with reading(file, RuntimeError):
        return array[:frames]


def _pictures(file: Path, array: Any, frames: int, size: int) -> Iterator[bytes]:
    with reading(file, RuntimeError):
        for first in range(0, frames, BLOCK):
            yield from (images.compress(jpeg, size) for jpeg in array[first : min(first + BLOCK, frames)])
