"""The prompt: instruction, action frame and the state in 256 bins. An export for openpi runs a copy of this file."""

from typing import Literal

import numpy as np
from jaxtyping import Float, Int

Frame = Literal["base", "tool", "head"]
FRAME_NAMES: dict[Frame, str] = {"base": "robot base frame", "tool": "end-effector frame", "head": "head camera frame"}
Space = Frame | Literal["joint"]  # in which a robot's actions are given. Joint space has no language actions.
SPACE_NAMES = FRAME_NAMES | {"joint": "joint space"}
BINS = 256

OPENING = "Task:"
REQUEST = ", predict the robot's action in the {frame}; State:"
CLOSING = "; Answer: "


def state_bins(state: Float[np.ndarray, " S"]) -> Int[np.ndarray, " S"]:
    """Discretises into uniform bins over [-1, 1], closed on the left. Values outside are clipped."""
    return np.clip(np.floor(BINS / 2 * (state.astype(np.float64) + 1)), 0, BINS - 1).astype(int)


def clean(text: str) -> str:
    """Strips the text, and replaces underscores and line breaks with spaces."""
    return text.strip().replace("_", " ").replace("\n", " ")


def write_prompt(instruction: str, frame: Space, state: Float[np.ndarray, " S"], wording: str = "lap") -> str:
    """Writes an observation's prompt. `state` is normalised."""
    instruction = clean(instruction)
    if wording == "pi0":
        return f"{instruction}\n"
    bins = state_bins(state)
    if wording == "pi05":
        bins[state < -1] = -1  # openpi has a bin for these
        return f"{OPENING} {instruction}, State: {' '.join(map(str, bins))};\nAction: "
    request = REQUEST.format(frame=SPACE_NAMES[frame])
    return f"{OPENING} {instruction.rstrip('.')}{request} {' '.join(map(str, bins))}{CLOSING}"
