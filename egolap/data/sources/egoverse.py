"""EgoVerse: a Zarr v3 group for each episode. Arrays may be padded past `total_frames`."""

import functools
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from egolap.data import images
from egolap.data.sources.source import Files, Recording, reading

BLOCK = 64  # images read at a time


class EgoVerse(Files):
    FORMAT = "EgoVerse"

    def files(self, index: int, cameras: Collection[str]) -> list[Path]:
        return [self.episodes[index] / "zarr.json"]

    def read(self, index: int) -> Recording:
        with reading(file := self.episodes[index], RuntimeError):
            group = zarr.open_group(file, mode="r")
            facts: dict[str, Any] = dict(group.attrs)
            arrays: dict[str, Any] = dict(group.arrays())
            frames = int(facts["total_frames"])
            instructions = [str(facts.get("task_description") or facts.get("task_name") or "")] * frames
            for note in map(json.loads, arrays.pop("annotations")[:] if "annotations" in arrays else ()):
                for frame in range(max(0, note["start_idx"]), min(frames, note["end_idx"])):
                    instructions[frame] = str(note["text"])
            cameras = {name: arrays.pop(name) for name in list(arrays) if name.startswith("images.")}
            return Recording(
                frames=frames,
                fps=float(facts["fps"]),
                columns={name: functools.partial(_column, file, array, frames) for name, array in arrays.items()},
                cameras={name: functools.partial(_pictures, file, array, frames) for name, array in cameras.items()},
                instructions=instructions,
            )


def _column(file: Path, array: Any, frames: int) -> np.ndarray:
    with reading(file, RuntimeError):
        return array[:frames]


def _pictures(file: Path, array: Any, frames: int, size: int) -> Iterator[bytes]:
    with reading(file, RuntimeError):
        for first in range(0, frames, BLOCK):
            yield from (images.compress(jpeg, size) for jpeg in array[first : min(first + BLOCK, frames)])
