"""The ECoT composite of §4.4, in PaliGemma's location tokens. Points are (y, x), as shares of the camera's image."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float

BINS = 1024
LOCATIONS = [f"<loc{index:04d}>" for index in range(BINS)]
HEADINGS = ("Subtask:", "Objects:", "Trace:")
HANDS = {1: ("gripper",), 2: ("left", "right")}
Size = tuple[int, int]  # width and height


def locate(points: Float[np.ndarray, "N 2"], size: Size) -> str:
    """Their places once the image is letterboxed. A point outside it moves to its edge."""
    squared = 0.5 + (points.clip(0, 1) - 0.5) * size[::-1] / max(size)
    return "".join(LOCATIONS[index] for index in np.minimum(BINS * squared, BINS - 1).astype(int).ravel())


def write_boxes(boxes: Iterable[tuple[str, Float[np.ndarray, "2 2"]]], size: Size) -> str:
    """Each has a name and two opposite corners, and is written y_min, x_min, y_max, x_max."""
    return ", ".join(f"{name}{locate(np.sort(corners, axis=0), size)}" for name, corners in boxes)


def write_trace(points: Float[np.ndarray, "arms N 2"], size: Size) -> str:
    """An arm with an unknown point is left out."""
    named = zip(HANDS[len(points)], points, strict=True)
    return ", ".join(f"{name}{locate(path, size)}" for name, path in named if np.isfinite(path).all())


def composite(subtask: str, boxes: str, trace: str) -> str:
    parts = zip(HEADINGS, (subtask.rstrip("."), boxes, trace), strict=True)
    return " ".join(f"{heading} {text}." for heading, text in parts if text)
