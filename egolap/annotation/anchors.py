"""Splits an episode into segments. The first frame of each is an anchor, which is what gets a label."""

import numpy as np
from jaxtyping import Bool, Float

from egolap.config.model import ARM_STATE

TURN_DEG = 60
MOVING_M = 0.002  # for each frame; below this a direction is noise
PERSISTENT = 3  # frames for which a gripper change must hold


def anchors(states: Float[np.ndarray, "T state"], stride: int) -> list[int]:
    """Finds each segment's first frame. A segment lasts `stride` frames, or until a gripper changes or an arm turns."""
    arms = states.reshape(len(states), -1, ARM_STATE)
    positions = arms[..., :3]
    opened = arms[..., -1] >= 0.5
    found = [0]
    for t in range(1, len(states) - 1):
        start = found[-1]
        grips = _gripper_changes(opened, t) and (opened[t] != opened[start]).any()
        turns = t - start >= PERSISTENT and _turns(positions[t] - positions[start], positions[t + 1] - positions[t])
        if t - start >= stride or grips or turns:
            found.append(t)
    return found


def _gripper_changes(opened: Bool[np.ndarray, "T A"], t: int) -> bool:
    """Returns whether a gripper changes at frame `t`, and stays changed for `PERSISTENT` frames."""
    ahead = opened[t : t + PERSISTENT]
    return len(ahead) == PERSISTENT and bool((ahead != opened[t - 1]).all(0).any())


def _turns(so_far: Float[np.ndarray, "A 3"], ahead: Float[np.ndarray, "A 3"]) -> bool:
    """Returns whether any arm's next step is more than `TURN_DEG` from its displacement so far."""
    lengths = np.linalg.norm([so_far, ahead], axis=-1)
    sharp = (so_far * ahead).sum(-1) < np.cos(np.radians(TURN_DEG)) * lengths.prod(0)
    return bool((sharp & (lengths > MOVING_M).all(0)).any())
