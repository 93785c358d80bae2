"""The prompt: instruction, action frame and the state in 256 bins."""

from typing import Literal

import numpy as np
from jaxtyping import Float, Int

Frame = Literal["base", "tool", "head"]
FRAME_NAMES: dict[Frame, str] = {"base": "robot base frame", "tool": "end-effector frame", "head": "head camera frame"}
BINS = 256

OPENING = "Task:"
REQUEST = ", predict the robot's action in the {frame}; State:"
CLOSING = "; Answer: "


def state_bins(state: Float[np.ndarray, " S"]) -> Int[np.ndarray, " S"]:
    """Uniform bins over [-1, 1], closed on the left. Values outside are clipped."""
    return np.clip(np.floor(BINS / 2 * (state.astype(np.float64) + 1)), 0, BINS - 1).astype(int)


def clean(text: str) -> str:
    return text.strip().replace("_", " ").replace("\n", " ")


def write_prompt(instruction: str, frame: Frame, state: Float[np.ndarray, " S"], wording: str = "lap") -> str:
    """`state` is normalised, and holds ten numbers for each arm that the robot has."""
    below = (state < -1) & (wording == "pi05")  # openpi has a bin for these, -1
    bins = " ".join(map(str, state_bins(state) - below))
    if wording == "pi0":
        return f"{clean(instruction)}\n"
    if wording == "pi05":
        return f"{OPENING} {clean(instruction)}, State: {bins};\nAction: "
    return f"{OPENING} {clean(instruction).rstrip('.')}{REQUEST.format(frame=FRAME_NAMES[frame])} {bins}{CLOSING}"
