"""Video frames as JPEG. They stay in YUV throughout, which halves the work."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import simplejpeg
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from jaxtyping import Float, Int

from egolap.data import images
from egolap.data.sources.source import reading
from egolap.errors import UserError


class Timeline(NamedTuple):
    """When each frame of a video is shown, in order."""

    ticks: Int[np.ndarray, " frames"]
    seconds: Float[np.ndarray, " frames"]  # from the first

    def nearest(self, seconds: Float[np.ndarray, " T"]) -> Int[np.ndarray, " T"]:
        """Returns the index of the frame that is nearest to each time."""
        return np.searchsorted((self.seconds[1:] + self.seconds[:-1]) / 2, seconds)

    def runs_at(self, fps: float) -> bool:
        """Returns whether the video's length fits a rate of `fps`, to within 1%."""
        return bool(abs(self.seconds[-1] * fps - (len(self.seconds) - 1)) < 0.01 * len(self.seconds))


class Orientation(NamedTuple):
    """How a player turns and mirrors the stored picture: it transposes, and then steps through rows and columns."""

    transposed: bool = False
    down: int = 1
    across: int = 1

    def apply(self, plane: np.ndarray) -> np.ndarray:
        """Turns and mirrors one plane of a picture."""
        if self == Orientation():
            return plane
        if self.transposed:
            plane = plane.T
        return np.ascontiguousarray(plane[:: self.down, :: self.across])


def timeline(file: Path) -> Timeline:
    """Reads a video's frame times from its packets, without decoding."""
    with reading(file, av.FFmpegError):
        return _timeline(file, file.stat().st_mtime_ns)


@functools.lru_cache(16)
def _timeline(file: Path, modified: int) -> Timeline:
    """Caches a timeline. `modified` is only part of the key, so that a changed file is read again."""
    with av.open(file) as video:
        ticks = np.sort([p.pts for p in video.demux(video=0) if p.pts is not None and not p.is_discard])
        return Timeline(ticks, (ticks - ticks[0]) * float(video.streams.video[0].time_base or 0))


def pictures(file: Path, size: int, ticks: Int[np.ndarray, " T"] | None = None) -> Iterator[bytes]:
    """Yields a JPEG of every frame, or of those that are shown at `ticks`, which must not decrease."""
    with reading(file, av.FFmpegError), av.open(file) as video:
        stream = video.streams.video[0]
        stream.codec_context.thread_count = 1  # each core has an episode of its own
        frames = video.decode(stream)
        if ticks is not None:
            video.seek(int(ticks[0]), stream=stream)
        yield from compress(frames if ticks is None else _shown_at(frames, ticks), size)


def compress(frames: Iterable[av.VideoFrame], size: int) -> Iterator[bytes]:
    """Yields a JPEG of each frame as a player shows it, with sides of at most `size`."""
    scaler = VideoReformatter()
    orientation = None
    for frame in frames:
        orientation = orientation or _orientation(frame)
        width, height = images.fit(frame.width, frame.height, min(size, max(frame.width, frame.height)))
        small: Any = scaler.reformat(
            frame,
            width,
            height,
            "yuv420p",
            dst_colorspace=Colorspace.ITU601,
            interpolation="AREA",
            src_color_range=frame.color_range,
            dst_color_range=ColorRange.JPEG,
            threads=1,
        )
        planes = []
        for plane in small.planes:
            padded = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)
            planes.append(orientation.apply(padded[:, : plane.width]))
        yield simplejpeg.encode_jpeg_yuv_planes(*planes, quality=images.QUALITY)


def _shown_at(frames: Iterable[av.VideoFrame], ticks: Int[np.ndarray, " T"]) -> Iterator[av.VideoFrame]:
    """Yields the frame at each tick. It stops at one that cannot be decoded, so that no later one takes its place."""
    done = 0
    for frame in frames:
        while done < len(ticks) and frame.pts == ticks[done]:
            done += 1
            yield frame
        if done == len(ticks) or (frame.pts or 0) > ticks[done]:
            return


def _orientation(frame: av.VideoFrame) -> Orientation:
    """Reads FFmpeg's display matrix, which takes the pixel (x, y) to (a x + c y, b x + d y)."""
    matrix: Any = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    a, b, _, c, d = np.sign(np.frombuffer(matrix, np.int32)[:5]).tolist()
    if (a or d) and (b or c):
        raise UserError(f"its video asks for a rotation of {frame.rotation}°; encode it again, upright")
    return Orientation(transposed=bool(b), down=b or d or 1, across=a or c or 1)
