"""When each frame of a recording was taken, from its stated rate and its timestamps."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from egolap.data.episode import DROPPED_STEP
from egolap.data.sources.source import Recording
from egolap.errors import UserError

SAME_RATE = 0.1  # the fraction by which two rates may differ, and still be one rate on two clocks
STEADY = 0.02  # the fraction by which an episode's length may differ from its count of frames


class Clock(NamedTuple):
    """A recording's frame rate, and each frame's time from the first."""

    fps: float
    times_s: Float[np.ndarray, " T"] | None = None  # None if the frames are evenly spaced


def read_clock(recording: Recording, spec_fps: float | None) -> Clock:
    """Works out a recording's frame rate and frame times.

    The recording's own are believed. `spec_fps` is used only if it states no rate, or its timestamps contradict it.
    """
    fps = recording.fps or spec_fps
    if not fps:
        raise UserError("this format does not record its frame rate; set fps in the spec")
    if recording.times_s is None:
        return Clock(fps)
    steps = np.diff(np.asarray(recording.times_s, np.float64))
    if not len(steps) or not np.isfinite(steps).all() or np.median(steps) <= 0:
        return Clock(fps)  # converters often fill the column with one value

    stamped_fps = 1 / np.median(steps)
    if not _same_rate(stamped_fps, fps) and not _same_rate(1 / steps[steps > 0].mean(), fps):
        if spec_fps and _same_rate(spec_fps, fps):
            return Clock(fps)
        if not spec_fps or not _same_rate(spec_fps, stamped_fps):
            raise UserError(
                f"it states {fps:g} fps, but its timestamps run at {stamped_fps:.3g} fps; "
                "add fps=N with the one that is right"
            )
        fps = spec_fps

    steps = np.where(steps > 0, steps, 1 / fps)
    if steps.max() * fps < DROPPED_STEP and abs(steps.mean() * fps - 1) <= STEADY:
        return Clock(fps)
    return Clock(fps, np.concatenate([[0], np.cumsum(steps)]))


def _same_rate(first_fps: float, second_fps: float) -> bool:
    return math.isclose(first_fps, second_fps, rel_tol=SAME_RATE)
