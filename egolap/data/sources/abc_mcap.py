"""ABC's raw episodes: protobuf messages in MCAP. Each topic has its own clock, so all are sampled at common ticks."""

import collections
import functools
import itertools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from google.protobuf.message import DecodeError
from mcap.exceptions import McapError
from mcap.reader import make_reader
from mcap_protobuf.decoder import DecoderFactory
from zstandard import ZstdError

from egolap.data.episode import DROPPED_STEP
from egolap.data.sources import video
from egolap.data.sources.source import Files, Recording, reading
from egolap.errors import UserError

FPS = 30
NANOSECONDS = 10**9
LONGEST_GAP = 0.5  # seconds without a message


class Topic(NamedTuple):
    times: list[int]
    messages: list[Any]


class AbcMcap(Files):
    FORMAT = "ABC MCAP"

    def read(self, index: int) -> Recording:
        topics: dict[str, Topic] = collections.defaultdict(lambda: Topic([], []))
        with (
            reading(file := self.episodes[index], McapError, DecodeError, ZstdError, struct.error),
            file.open("rb") as stream,
        ):
            reader = make_reader(stream, validate_crcs=True, decoder_factories=[DecoderFactory()])
            for _, channel, record, decoded in reader.iter_decoded_messages():
                topics[channel.topic].times.append(record.log_time)
                topics[channel.topic].messages.append(decoded)
        cameras = {name: topic for name, topic in topics.items() if name.endswith("-camera")}
        signals = {name: topic for name, topic in topics.items() if name.endswith(("-state", "-action"))}
        if not signals:
            raise UserError(f"{file} has no topic such as /left-arm-state, only {', '.join(topics)}")
        clocks = [topic.times for name, topic in (cameras | signals).items() if not name.endswith("-action")]
        ticks = np.arange(max(t[0] for t in clocks), min(t[-1] for t in clocks) + 1, NANOSECONDS // FPS)
        for topic in (topic for name, topic in signals.items() if name.endswith("-state")):
            ticks = ticks[_is_fresh(topic.times, ticks)]
        said = [value for each in topics["/instruction"].messages[:1] for _, value in each.ListFields()]
        return Recording(
            frames=len(ticks),
            fps=FPS,
            columns={
                f"{name}.{field}": functools.partial(_column, name, topic, field, ticks)
                for name, topic in signals.items()
                for field in ("position", "pose")
                if len(getattr(topic.messages[0], field, ()))
            },
            cameras={name: functools.partial(_pictures, file, name, topic, ticks) for name, topic in cameras.items()},
            instructions=[next((text for text in said if isinstance(text, str)), "")] * len(ticks),
            times_s=(ticks - ticks[:1]) / NANOSECONDS,
        )


def _is_fresh(times: list[int], ticks: np.ndarray) -> np.ndarray:
    """False at ticks for which messages were lost. To repeat the last one there would show a stop and then a jump."""
    period = np.median(np.diff(times)) if len(times) > 1 else 0
    ages = ticks - np.asarray(times)[np.searchsorted(times, ticks, side="right") - 1]
    return ages <= max(DROPPED_STEP * period, NANOSECONDS / FPS / 2)


def _latest(name: str, times: Any, ticks: np.ndarray) -> np.ndarray:
    """For each tick, the message at or before it."""
    found = np.maximum(np.searchsorted(times, ticks, side="right") - 1, 0)
    if (gap := np.abs(ticks - np.asarray(times)[found]).max(initial=0) / NANOSECONDS) > LONGEST_GAP:
        raise UserError(f"{name} is silent for {gap:.1f} s")
    return found


def _column(name: str, topic: Topic, field: str, ticks: np.ndarray) -> np.ndarray:
    return np.array([list(getattr(topic.messages[i], field)) for i in _latest(name, topic.times, ticks)])


def _pictures(file: Path, name: str, topic: Topic, ticks: np.ndarray, size: int) -> list[bytes]:
    def frames() -> Iterator[av.VideoFrame]:
        hevc = getattr(topic.messages[0], "format", "").lower() in ("h265", "hevc")
        decoder: Any = av.CodecContext.create("hevc" if hevc else "h264", "r")
        decoder.thread_count = 1
        packets = (packet for data in [*(each.data for each in topic.messages), None] for packet in decoder.parse(data))
        for packet in itertools.chain(packets, [None]):
            yield from decoder.decode(packet)

    with reading(file, av.FFmpegError, AttributeError):
        jpegs, times = list(video.compress(frames(), size)), topic.times
        # A message need not hold exactly one frame.
        shown = times if len(jpegs) == len(times) else np.linspace(times[0], times[-1], len(jpegs), dtype=np.int64)
        return [jpegs[i] for i in _latest(name, shown, ticks)]
