"""Video frames as JPEG. They stay in YUV throughout, which halves the work."""

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import simplejpeg
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from egolap.data import images
from egolap.data.sources.source import reading


class Timeline(NamedTuple):
    """When each frame of a video is shown, in order."""

    ticks: list[int]
    seconds_per_tick: float

    def nearest(self, seconds: float) -> int:
        tick = self.ticks[0] + seconds / self.seconds_per_tick
        after = bisect.bisect_left(self.ticks, tick)
        return min(range(max(0, after - 1), min(after + 1, len(self.ticks))), key=lambda i: abs(self.ticks[i] - tick))


@functools.lru_cache(16)
def timeline(file: Path, modified: int) -> Timeline:
    """Read from the packets, without decoding. `modified` keeps the cache from outliving the file."""
    with reading(file, av.FFmpegError), av.open(file) as video:
        ticks = sorted(p.pts for p in video.demux(video=0) if p.pts is not None and not p.is_discard)
        return Timeline([ticks[0], *ticks[1:]], float(video.streams.video[0].time_base or 0))


def pictures(file: Path, size: int, first_tick: int | None = None, count: int | None = None) -> Iterator[bytes]:
    with reading(file, av.FFmpegError), av.open(file) as video:
        stream = video.streams.video[0]
        stream.codec_context.thread_count = 1  # each core has an episode of its own
        frames = video.decode(stream)
        if first_tick is not None:
            video.seek(first_tick, stream=stream)
            frames = (frame for frame in frames if (frame.pts or 0) >= first_tick)
        yield from compress(itertools.islice(frames, count), size)


def compress(frames: Iterable[av.VideoFrame], size: int) -> Iterator[bytes]:
    scaler = VideoReformatter()
    for frame in frames:
        width, height = images.fit(frame.width, frame.height, min(size, max(frame.width, frame.height)))
        small: Any = scaler.reformat(
            frame, width, height, "yuv420p", dst_colorspace=Colorspace.ITU601, interpolation="AREA",
            src_color_range=frame.color_range, dst_color_range=ColorRange.JPEG, threads=1,
        )  # fmt: skip
        planes = (np.frombuffer(p, np.uint8).reshape(p.height, -1)[:, : p.width] for p in small.planes)
        yield simplejpeg.encode_jpeg_yuv_planes(*planes, quality=images.QUALITY)
