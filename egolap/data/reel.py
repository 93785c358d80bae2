"""An episode's pictures as JPEG, kept in a scratch file, since they need not fit in memory."""

import array
import os
from collections.abc import Iterable, Sequence
from typing import IO

import numpy as np
import pyarrow as pa

from egolap.data import images
from egolap.data.episode import CAMERAS, Camera, Episode
from egolap.errors import UserError

SPARE_VIDEO_FRAMES = 1  # recorders often write one frame after the last row
BLANK = images.compress(np.zeros((8, 8, 3), np.uint8), 8)


class Reel:
    """An episode's JPEG images, by camera and frame.

    Publishers fill in an absent camera with black, so a black camera is left out. An episode without cameras gets one
    black image for each frame.
    """

    def __init__(self, episode: Episode, size: int, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._offsets: dict[Camera, np.ndarray] = {}  # where each picture starts, and where the last one ends
        self.counts = {"spare_video_frames": 0}
        frames = len(episode.grippers)
        for camera in CAMERAS:
            if camera not in episode.images:
                continue
            offsets = self._append(images.compress(image, size) for image in episode.images[camera])
            count = len(offsets) - 1
            if not frames <= count <= frames + SPARE_VIDEO_FRAMES:
                raise UserError(f"episode {episode.index} has {frames} poses but {count} {camera} images; repair it")
            self.counts["spare_video_frames"] += count - frames
            sampled = (self._read(*offsets[t : t + 2]) for t in range(0, count, max(1, frames // 8)))
            if all(map(images.is_black, sampled)):
                self.counts[f"episodes_with_a_black_{camera}_camera"] = 1
            else:
                self._offsets[camera] = offsets
        if episode.images and not self._offsets:
            raise UserError(f"episode {episode.index} has only black cameras")
        self.cameras: list[Camera] = list(self._offsets) or ["base"]
        self.bytes_per_frame = 1 + sum(int(each[-1] - each[0]) for each in self._offsets.values()) // frames

    def column(self, frames: Sequence[int]) -> pa.Array:
        """Returns an Arrow column that holds, for each of `frames`, a list with each camera's image."""
        if not self._offsets:
            return pa.array([[BLANK]] * len(frames), pa.list_(pa.large_binary()))
        rows = np.array(frames, int)
        starts = np.stack([each[rows] for each in self._offsets.values()], axis=1).ravel()
        ends = np.stack([each[rows + 1] for each in self._offsets.values()], axis=1).ravel()
        bounds = np.concatenate([[0], np.cumsum(ends - starts)])
        content = bytearray(bounds[-1])  # filled in place, so that a block's pictures are in memory only once
        for k, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
            content[bounds[k] : bounds[k + 1]] = self._read(start, end)
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(content)]  # validity, offsets and data
        jpegs = pa.Array.from_buffers(pa.large_binary(), len(starts), buffers)
        return pa.ListArray.from_arrays(np.arange(len(rows) + 1, dtype=np.int32) * len(self.cameras), jpegs)

    def _append(self, jpegs: Iterable[bytes]) -> np.ndarray:
        offsets = array.array("q", [self._scratch.seek(0, os.SEEK_END)])
        for jpeg in jpegs:
            offsets.append(offsets[-1] + self._scratch.write(jpeg))
        return np.asarray(offsets)

    def _read(self, start: int, end: int) -> bytes:
        self._scratch.seek(start)
        return self._scratch.read(end - start)
