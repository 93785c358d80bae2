"""Which frames of a LeRobot video belong to an episode's rows.

Where a file has a frame for each row, frames are matched by count, since timestamps drift from the video. Otherwise it
holds other frames too, such as the end of a take that was thrown away, and only the timestamps can tell.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from egolap.data.sources import video
from egolap.errors import UserError

SLACK_FRAMES = 1.5


class Span(NamedTuple):
    """An episode in a video file, by the listing."""

    rows: int
    start_s: float = 0.0
    end_s: float = 0.0  # zero if it is not given


class Place(NamedTuple):
    """A span, and what the others in its file say about it."""

    span: Span
    rows_before: int
    rows_in_file: int
    last_end_s: float
    clashes: bool  # with the time of another episode


def places(spans: dict[int, Span], fps: float) -> dict[int, Place]:
    """For the episodes of one file."""
    order = sorted(spans, key=lambda index: (spans[index].start_s, spans[index].end_s))
    rows, starts, ends = np.array([spans[index] for index in order]).T
    before = np.cumsum([0, *rows], dtype=int).tolist()
    overlaps = np.pad((ends[:-1] - starts[1:]) * fps > SLACK_FRAMES, 1)
    return {
        index: Place(spans[index], before[k], before[-1], ends.max(), overlaps[k] or overlaps[k + 1])
        for k, index in enumerate(order)
    }


def pictures(file: Path, place: Place, fps: float, times_s: Float[np.ndarray, " T"], size: int) -> Iterator[bytes]:
    """A JPEG for each row, whose times count from the episode's start. Spare frames at the end follow them."""
    line, span = video.timeline(file), place.span
    alone = place.rows_in_file == span.rows and not span.start_s
    if alone and len(line.ticks) <= span.rows + 1:
        return video.pictures(file, size)  # the writer counts these against the rows
    if len(line.ticks) == place.rows_in_file:
        return video.pictures(file, size, line.ticks[place.rows_before : place.rows_before + span.rows])

    slack, length_s = SLACK_FRAMES / fps, span.end_s - span.start_s
    if not span.end_s:
        fits = place.rows_in_file == span.rows
    elif length_s > span.rows / fps + slack:  # either leftover frames, or times that have drifted past the file's end
        fits = place.last_end_s <= line.seconds[-1] + 1 / fps + slack
    else:
        fits = length_s >= span.rows / fps - slack
    if fits and span.end_s and abs(length_s - span.rows / fps) <= slack and line.runs_at(fps):
        times_s = np.arange(span.rows) / fps  # the span has a frame for each row
    wanted_s = span.start_s + times_s
    chosen = line.nearest(wanted_s)
    if place.clashes or not fits or np.abs(line.seconds[chosen] - wanted_s).max() > 0.75 / fps:
        raise UserError(
            f"{file} has {len(line.ticks)} frames for {place.rows_in_file} rows, and its timestamps do not fit"
        )
    return video.pictures(file, size, line.ticks[chosen])
