"""Human hands as grippers, from five keypoints."""

import numpy as np
from jaxtyping import Bool, Float

from egolap.data.episode import Poses

Points = Float[np.ndarray, "T 3"]
PALM_M = (0.02, 0.2)  # the least and greatest believable length and width
BRIDGED_SECONDS = 0.25


def palm(wrist: Points, index_knuckle: Points, little_knuckle: Points, left: bool) -> Poses:
    """Returns the palm's pose as a tool's. A flat hand, palm down and fingers forward, is a gripper pointing down."""
    knuckles = (index_knuckle + little_knuckle) / 2
    forward = _unit(knuckles - wrist)
    across = little_knuckle - index_knuckle
    leftward = across * (1 if left else -1)
    up = _unit(np.cross(forward, leftward))
    return Poses((wrist + knuckles) / 2, np.stack([forward, np.cross(up, forward), up], axis=-1))


def is_hand(keypoints: Float[np.ndarray, "T 5 3"]) -> Bool[np.ndarray, " T"]:
    """Marks the frames whose keypoints have a palm's size. Publishers mark a missing hand with zeros, NaN or 1e9."""
    wrist, index, little = np.moveaxis(keypoints[:, :3], 1, 0)
    with np.errstate(invalid="ignore"):
        sides = np.linalg.norm([index - wrist, little - wrist, index - little], axis=-1)
    return ((PALM_M[0] < sides) & (sides < PALM_M[1])).all(0) & np.isfinite(keypoints).all((1, 2))


def bridge(
    keypoints: Float[np.ndarray, "T 5 3"], seen: Bool[np.ndarray, " T"], fps: float
) -> tuple[Float[np.ndarray, "T 5 3"], Bool[np.ndarray, " T"]]:
    """Fills the gaps in a hand's track, and returns the keypoints and where the hand counts as tracked.

    A short gap is interpolated, and counts as tracked. A long one repeats the last keypoints, and does not.
    """
    frames = np.arange(len(seen))
    known = np.flatnonzero(seen)
    if not len(known):
        placeholder = np.eye(5, 3) * PALM_M[1] / 2
        return np.broadcast_to(placeholder, keypoints.shape), seen
    before = known[np.maximum(np.searchsorted(known, frames, side="right") - 1, 0)]
    after = known[np.minimum(np.searchsorted(known, frames), len(known) - 1)]
    tracked = (before <= frames) & (frames <= after) & (after - before - 1 <= BRIDGED_SECONDS * fps)
    weight = np.where(tracked, (frames - before) / np.maximum(after - before, 1), 0)[:, None, None]
    return (1 - weight) * keypoints[before] + weight * keypoints[after], tracked


def _unit(vectors: Points) -> Points:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
