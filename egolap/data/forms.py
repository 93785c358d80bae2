"""What a rotation's values and labels say about its form, which publishers often name wrongly."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

Angles = Float[np.ndarray, "T 3"]  # in radians
SLACK = 0.02  # radians
JUMP = np.radians(10)  # between two frames


def evident_form(episodes: Sequence[Angles]) -> Literal["euler", "rotvec"] | None:
    """Tells Euler angles from rotation vectors by their values, or returns None if they fit both."""
    # Each form wraps in its own way, so where the numbers wrap, only the right one reads as a smooth turn.
    euler_steps, vector_steps = np.concatenate([_steps_at_wraps(angles) for angles in episodes], axis=1)
    euler_jumps = (euler_steps > JUMP + 3 * vector_steps).sum()
    vector_jumps = (vector_steps > JUMP + 3 * euler_steps).sum()
    if euler_jumps > 2 * vector_jumps:
        return "rotvec"
    if vector_jumps > 2 * euler_jumps:
        return "euler"
    # No conversion to Euler angles gives a pitch beyond a quarter turn.
    pitches = np.concatenate(episodes)[:, 1]
    wrapped = np.arctan2(np.sin(pitches), np.cos(pitches))
    return "rotvec" if np.abs(wrapped).max() > np.pi / 2 + SLACK else None


def passes_half_turn(angles: Angles) -> bool:
    """Returns whether any angle exceeds π, as in a simulator's rotation vector or unwrapped Euler angles."""
    return bool(np.abs(angles).max() > np.pi + SLACK)


def labelled_order(labels: Sequence[str]) -> Literal["xyzw", "wxyz"] | None:
    """Reads a quaternion's order from the last letters of its four labels, or returns None."""
    letters = "".join(re.sub(r"[^a-z]", "", label.lower())[-1:] for label in labels)
    if letters == "xyzw":
        return "xyzw"
    return "wxyz" if letters == "wxyz" else None


def _steps_at_wraps(angles: Angles) -> Float[np.ndarray, "2 wraps"]:
    """Measures how far the tool turns wherever a number leaps: as Euler angles, and as a rotation vector."""
    wraps = np.flatnonzero(np.abs(np.diff(angles, axis=0)).max(1) > np.pi)
    if not len(wraps):
        return np.empty((2, 0))
    before, after = angles[wraps], angles[wraps + 1]
    as_euler = Rotation.from_euler("xyz", before).inv() * Rotation.from_euler("xyz", after)
    as_vector = Rotation.from_rotvec(before).inv() * Rotation.from_rotvec(after)
    return np.stack([as_euler.magnitude(), as_vector.magnitude()])
