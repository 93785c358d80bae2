"""The ECoT rationale of §4.4, in PaliGemma's location tokens. Points are (y, x), as fractions of the image."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float

BINS = 1024
LOCATIONS = [f"<loc{index:04d}>" for index in range(BINS)]
HEADINGS = ("Subtask:", "Objects:", "Trace:")
HANDS = {1: ("gripper",), 2: ("left", "right")}
Size = tuple[int, int]  # width and height


def locate(points: Float[np.ndarray, "N 2"], size: Size) -> str:
    """Writes points as location tokens of the letterboxed image. A point outside the image moves to its edge."""
    letterboxed = 0.5 + (points.clip(0, 1) - 0.5) * size[::-1] / max(size)
    bins = np.minimum(BINS * letterboxed, BINS - 1).astype(int)
    return "".join(LOCATIONS[index] for index in bins.ravel())


def write_boxes(boxes: Iterable[tuple[str, Float[np.ndarray, "2 2"]]], size: Size) -> str:
    """Writes named boxes, each given by two opposite corners, as y_min, x_min, y_max, x_max."""
    return ", ".join(f"{name}{locate(np.sort(corners, axis=0), size)}" for name, corners in boxes)


def write_trace(points: Float[np.ndarray, "arms N 2"], size: Size) -> str:
    """Writes each arm's path in the image. An arm with an unknown point is left out."""
    named = zip(HANDS[len(points)], points, strict=True)
    return ", ".join(f"{name}{locate(path, size)}" for name, path in named if np.isfinite(path).all())


def composite(subtask: str, boxes: str, trace: str) -> str:
    """Joins the parts of a rationale under their headings, and leaves out the empty ones."""
    parts = zip(HEADINGS, (subtask.rstrip("."), boxes, trace), strict=True)
    return " ".join(f"{heading} {text}." for heading, text in parts if text)
