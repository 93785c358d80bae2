"""ABC's raw episodes: protobuf messages in MCAP. Each topic has its own clock, so all are sampled at common ticks."""

import collections
import functools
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
    """The messages of one MCAP topic, and their times in nanoseconds."""

    times: list[int]
    messages: list[Any]


class AbcMcap(Files):
    """Reads ABC's recordings, which have one MCAP file for each episode."""

    FORMAT = "ABC MCAP"

    def read(self, index: int) -> Recording:
        """Reads an episode at 30 Hz, over the time in which every camera and state topic runs."""
        file = self.episodes[index]
        topics = _read_topics(file)
        cameras = {name: topic for name, topic in topics.items() if name.endswith("-camera")}
        signals = {name: topic for name, topic in topics.items() if name.endswith(("-state", "-action"))}
        if not signals:
            raise UserError(f"{file} has no topic such as /left-arm-state, only {', '.join(topics)}")

        states = [topic for name, topic in signals.items() if name.endswith("-state")]
        measured = [*cameras.values(), *states]
        start = max(topic.times[0] for topic in measured)
        end = min(topic.times[-1] for topic in measured)
        ticks = np.arange(start, end + 1, NANOSECONDS // FPS)
        for topic in states:
            ticks = ticks[_has_recent_message(topic.times, ticks)]

        columns = {}
        for name, topic in signals.items():
            for field in ("position", "pose"):
                if len(getattr(topic.messages[0], field, ())):
                    columns[f"{name}.{field}"] = functools.partial(_column, name, topic, field, ticks)
        return Recording(
            frames=len(ticks),
            fps=FPS,
            columns=columns,
            cameras={name: functools.partial(_pictures, file, name, topic, ticks) for name, topic in cameras.items()},
            instructions=[_instruction(topics["/instruction"])] * len(ticks),
            times_s=(ticks - ticks[:1]) / NANOSECONDS,
        )


def _read_topics(file: Path) -> dict[str, Topic]:
    """Reads all of a file's messages, by topic. A topic that it lacks reads as empty."""
    topics: dict[str, Topic] = collections.defaultdict(lambda: Topic([], []))
    with reading(file, McapError, DecodeError, ZstdError, struct.error), file.open("rb") as stream:
        reader = make_reader(stream, validate_crcs=True, decoder_factories=[DecoderFactory()])
        for _, channel, record, decoded in reader.iter_decoded_messages():
            topics[channel.topic].times.append(record.log_time)
            topics[channel.topic].messages.append(decoded)
    return topics


def _instruction(topic: Topic) -> str:
    """Returns the first text field of the topic's first message, or nothing."""
    if topic.messages:
        for _, value in topic.messages[0].ListFields():
            if isinstance(value, str):
                return value
    return ""


def _has_recent_message(times: list[int], ticks: np.ndarray) -> np.ndarray:
    """Marks the ticks at which no message was lost. Repeating the last one would show a stop and then a jump."""
    period = np.median(np.diff(times)) if len(times) > 1 else 0
    ages = ticks - np.asarray(times)[np.searchsorted(times, ticks, side="right") - 1]
    return ages <= max(DROPPED_STEP * period, NANOSECONDS / FPS / 2)


def _latest(name: str, times: Any, ticks: np.ndarray) -> np.ndarray:
    """Returns, for each tick, the index of the message at or before it."""
    found = np.maximum(np.searchsorted(times, ticks, side="right") - 1, 0)
    gap = np.abs(ticks - np.asarray(times)[found]).max(initial=0) / NANOSECONDS
    if gap > LONGEST_GAP:
        raise UserError(f"{name} is silent for {gap:.1f} s")
    return found


def _column(name: str, topic: Topic, field: str, ticks: np.ndarray) -> np.ndarray:
    return np.array([list(getattr(topic.messages[i], field)) for i in _latest(name, topic.times, ticks)])


def _pictures(file: Path, name: str, topic: Topic, ticks: np.ndarray, size: int) -> list[bytes]:
    def frames() -> Iterator[av.VideoFrame]:
        hevc = getattr(topic.messages[0], "format", "").lower() in ("h265", "hevc")
        decoder: Any = av.CodecContext.create("hevc" if hevc else "h264", "r")
        decoder.thread_count = 1
        payloads = [message.data for message in topic.messages]
        for payload in [*payloads, None]:  # None flushes the parser
            for packet in decoder.parse(payload):
                yield from decoder.decode(packet)
        yield from decoder.decode(None)  # and the decoder

    with reading(file, av.FFmpegError, AttributeError):
        jpegs = list(video.compress(frames(), size))
        times = topic.times
        # A message need not hold exactly one frame.
        shown = times if len(jpegs) == len(times) else np.linspace(times[0], times[-1], len(jpegs), dtype=np.int64)
        return [jpegs[i] for i in _latest(name, shown, ticks)]
