"""Human hands as grippers, from five keypoints."""

import numpy as np
from jaxtyping import Bool, Float

from egolap.data.episode import Poses

Points = Float[np.ndarray, "T 3"]
PALM_M = (0.02, 0.2)  # the least and greatest believable length and width
BRIDGED_SECONDS = 0.25


def palm(wrist: Points, index_knuckle: Points, little_knuckle: Points, left: bool) -> Poses:
    """A flat hand with its palm down and its fingers forward is a gripper that points down."""
    knuckles = (index_knuckle + little_knuckle) / 2
    forward = _unit(knuckles - wrist)
    up = _unit(np.cross(forward, (little_knuckle - index_knuckle) * (1 if left else -1)))
    return Poses((wrist + knuckles) / 2, np.stack([forward, np.cross(up, forward), up], axis=-1))


def is_hand(keypoints: Float[np.ndarray, "T 5 3"]) -> Bool[np.ndarray, " T"]:
    """Publishers mark a missing hand with zeros, NaN or 1e9. None of those has a palm's size."""
    wrist, index, little = np.moveaxis(keypoints[:, :3], 1, 0)
    with np.errstate(invalid="ignore"):
        sides = np.linalg.norm([index - wrist, little - wrist, index - little], axis=-1)
    return ((PALM_M[0] < sides) & (sides < PALM_M[1])).all(0) & np.isfinite(keypoints).all((1, 2))


def bridge(
    keypoints: Float[np.ndarray, "T 5 3"], seen: Bool[np.ndarray, " T"], fps: float
) -> tuple[Float[np.ndarray, "T 5 3"], Bool[np.ndarray, " T"]]:
    """Keypoints with every gap filled, and where the hand counts as tracked: short gaps do."""
    frames, known = np.arange(len(seen)), np.flatnonzero(seen)
    if not len(known):
        return np.broadcast_to(np.eye(5, 3) * PALM_M[1] / 2, keypoints.shape), seen
    before = known[np.maximum(np.searchsorted(known, frames, side="right") - 1, 0)]
    after = known[np.minimum(np.searchsorted(known, frames), len(known) - 1)]
    tracked = (before <= frames) & (frames <= after) & (after - before - 1 <= BRIDGED_SECONDS * fps)
    share = np.where(tracked, (frames - before) / np.maximum(after - before, 1), 0)[:, None, None]
    return (1 - share) * keypoints[before] + share * keypoints[after], tracked


def _unit(vectors: Points) -> Points:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
