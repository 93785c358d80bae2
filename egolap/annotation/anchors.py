"""Where an episode gets a rationale."""

import numpy as np
from jaxtyping import Float

from egolap.config.model import ARM_STATE

TURN_DEG = 60
MOVING_M = 0.002  # for each frame; below this a direction is noise
PERSISTENT = 3  # frames for which a gripper change must hold


def anchors(states: Float[np.ndarray, "T state"], stride: int) -> list[int]:
    """The first frame of each segment. A segment lasts `stride` frames, or until a gripper changes or an arm turns."""
    arms = states.reshape(len(states), -1, ARM_STATE)
    positions, opened = arms[..., :3], arms[..., -1] >= 0.5
    found = [0]
    for t in range(1, len(states) - 1):
        start, held = found[-1], opened[t : t + PERSISTENT]
        grips = len(held) == PERSISTENT and (held != opened[t - 1]).all(0).any() and (opened[t] != opened[start]).any()
        turns = t - start >= PERSISTENT and _turns(positions[t] - positions[start], positions[t + 1] - positions[t])
        if t - start >= stride or grips or turns:
            found.append(t)
    return found


def _turns(so_far: Float[np.ndarray, "A 3"], ahead: Float[np.ndarray, "A 3"]) -> bool:
    lengths = np.linalg.norm([so_far, ahead], axis=-1)
    sharp = (so_far * ahead).sum(-1) < np.cos(np.radians(TURN_DEG)) * lengths.prod(0)
    return bool((sharp & (lengths > MOVING_M).all(0)).any())
