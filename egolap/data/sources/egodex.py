"""EgoDex: for each episode, an HDF5 file of skeleton transforms and a video beside it."""

import functools
from collections.abc import Collection
from pathlib import Path

import h5py
import numpy as np

from egolap.data.sources import video
from egolap.data.sources.source import Files, Recording, reading

FPS = 30
CAMERA = "video"


class EgoDex(Files):
    """Reads EgoDex's recordings."""

    FORMAT = "EgoDex"

    def __init__(self, root: Path, episodes: list[Path]) -> None:
        super().__init__(root, episodes)
        self.absent = [] if any(file.with_suffix(".mp4").exists() for file in episodes) else [CAMERA]

    def files(self, index: int, cameras: Collection[str]) -> list[Path]:
        """Lists an episode's HDF5 file, and its video if that camera is wanted."""
        file = self.episodes[index]
        return [file, file.with_suffix(".mp4")] if CAMERA in cameras else [file]

    def read(self, index: int) -> Recording:
        """Reads an episode. Its columns are the HDF5 file's transforms and confidences."""
        file = self.episodes[index]
        with reading(file), h5py.File(file) as store:
            frames = len(store["transforms/camera"])
            names = [f"{group}/{name}" for group in ("transforms", "confidences") for name in store.get(group, ())]
            # A reversible task has a description of each direction.
            second = str(store.attrs.get("which_llm_description")) == "2"
            instruction = str(store.attrs.get("llm_description2" if second else "llm_description", ""))
            intrinsics = store["camera/intrinsic"][()].reshape(3, 3) if "camera/intrinsic" in store else None
        video_file = file.with_suffix(".mp4")
        times_s = video.timeline(video_file).seconds[:frames] if video_file.exists() else ()
        return Recording(
            frames=frames,
            fps=FPS,
            columns={name: functools.partial(_column, file, name) for name in names},
            cameras={} if self.absent else {CAMERA: functools.partial(video.pictures, video_file)},
            instructions=[instruction] * frames,
            times_s=np.asarray(times_s) if len(times_s) == frames else None,
            intrinsics=intrinsics,
        )


def _column(file: Path, name: str) -> np.ndarray:
    with reading(file), h5py.File(file) as store:
        return store[name][()]
