"""How a robot follows a chunk: the inverse of the way that windows are cut."""

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from egolap.config.model import ARM_ACTION, ARM_STATE
from egolap.data import windows
from egolap.language import frames
from egolap.language.grammar import Motion
from egolap.language.prompt import Frame


def targets(
    state: Float[np.ndarray, " state"], chunk: Float[np.ndarray, "steps action"], frame: Frame, rate: int
) -> Float[np.ndarray, "rate state"]:
    """The states to reach after 1, 2… steps of a controller that runs `rate` times a second.

    `state` is the one from which the chunk was inferred. In the head frame, targets are as the head stood then.
    """
    arms, rows = state.reshape(-1, ARM_STATE), windows.resample(chunk, rate).reshape(rate, -1, ARM_ACTION)
    start = frames.from_six_d(arms[:, 3:9].astype(float))
    offsets = (start @ rows[..., :3, None])[..., 0] if frame == "tool" else rows[..., :3]
    turns = Rotation.from_euler("xyz", rows[..., 3:6].reshape(-1, 3)).as_matrix().reshape(rate, -1, 3, 3)
    return np.concatenate([arms[:, :3] + offsets, frames.six_d(start @ turns), rows[..., 6:]], axis=-1).reshape(
        rate, -1
    )


def as_chunk(motion: Motion, state: Float[np.ndarray, " state"], rate: int) -> Float[np.ndarray, "rate action"]:
    """A language action at an even pace. It says only how the gripper ends, so that changes in the last step."""
    rows = np.linspace(0, 1, rate + 1)[1:, None, None] * motion / windows.TO_WORDS
    rows[:-1, :, -1] = state.reshape(-1, ARM_STATE)[:, -1] >= 0.5
    return rows.reshape(rate, -1)
