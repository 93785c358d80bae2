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
    """An episode's length in rows, and its times in a video file, as the metadata lists them."""

    rows: int
    start_s: float = 0.0
    end_s: float = 0.0  # zero if it is not given


class Place(NamedTuple):
    """An episode's span, and how it lies among the other episodes of its video file."""

    span: Span
    rows_before: int
    rows_in_file: int
    last_end_s: float
    clashes: bool  # with the time of another episode


def places(spans: dict[int, Span], fps: float) -> dict[int, Place]:
    """Locates each of the episodes that share one video file."""
    order = sorted(spans, key=lambda index: (spans[index].start_s, spans[index].end_s))
    rows, starts, ends = np.array([spans[index] for index in order]).T
    before = np.cumsum([0, *rows], dtype=int).tolist()
    overlaps = np.pad((ends[:-1] - starts[1:]) * fps > SLACK_FRAMES, 1)
    found = {}
    for k, index in enumerate(order):
        found[index] = Place(
            span=spans[index],
            rows_before=before[k],
            rows_in_file=before[-1],
            last_end_s=ends.max(),
            clashes=overlaps[k] or overlaps[k + 1],
        )
    return found


def pictures(file: Path, place: Place, fps: float, times_s: Float[np.ndarray, " T"], size: int) -> Iterator[bytes]:
    """Returns a JPEG for each row, and then any spare frames at the end. `times_s` count from the episode's start."""
    timeline = video.timeline(file)
    span = place.span
    alone = place.rows_in_file == span.rows and not span.start_s
    if alone and len(timeline.ticks) <= span.rows + 1:
        return video.pictures(file, size)  # the writer counts these against the rows
    if len(timeline.ticks) == place.rows_in_file:
        return video.pictures(file, size, timeline.ticks[place.rows_before : place.rows_before + span.rows])

    slack = SLACK_FRAMES / fps
    length_s = span.end_s - span.start_s
    if not span.end_s:
        fits = place.rows_in_file == span.rows
    elif length_s > span.rows / fps + slack:  # either leftover frames, or times that have drifted past the file's end
        fits = place.last_end_s <= timeline.seconds[-1] + 1 / fps + slack
    else:
        fits = length_s >= span.rows / fps - slack
    if fits and span.end_s and abs(length_s - span.rows / fps) <= slack and timeline.runs_at(fps):
        times_s = np.arange(span.rows) / fps  # the span has a frame for each row
    wanted_s = span.start_s + times_s
    chosen = timeline.nearest(wanted_s)
    if place.clashes or not fits or np.abs(timeline.seconds[chosen] - wanted_s).max() > 0.75 / fps:
        raise UserError(
            f"{file} has {len(timeline.ticks)} frames for {place.rows_in_file} rows, and its timestamps do not fit"
        )
    return video.pictures(file, size, timeline.ticks[chosen])
