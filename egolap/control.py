"""How a robot follows a chunk: the inverse of the way that windows are cut, and limits on its speed."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from egolap.config.model import ARM_ACTION, ARM_STATE
from egolap.data import windows
from egolap.data.episode import FASTEST
from egolap.errors import UserError
from egolap.language import frames
from egolap.language.grammar import Motion
from egolap.language.prompt import FRAME_NAMES, Frame

Chunk = Float[np.ndarray, "steps action"]
State = Float[np.ndarray, " state"]


class Limits(NamedTuple):
    """How fast a tool may go, from one row of a chunk to the next. The defaults are beyond a person's hand."""

    speed_m_s: float = FASTEST
    turn_deg_s: float = 1800.0


def targets(state: State, chunk: Chunk, frame: Frame, rate: float) -> Float[np.ndarray, "count state"]:
    """The states to reach after 1, 2… steps of a controller that runs `rate` times a second, for up to a second.

    `state` is the one from which the chunk was inferred. In the head frame, targets are as the head stood then.
    """
    state, chunk = np.asarray(state), np.asarray(chunk)
    if frame not in FRAME_NAMES:
        raise UserError(f"frame is {frame!r}; give the reply's, which is one of {', '.join(FRAME_NAMES)}")
    if not 0 < rate < math.inf:
        raise UserError(f"rate is {rate}; give the controller's steps a second")
    if chunk.ndim != 2 or not chunk.size or (state.size / ARM_STATE) * ARM_ACTION != chunk.shape[1]:
        raise UserError(
            f"state has shape {state.shape} and chunk {chunk.shape}; "
            f"each arm needs {ARM_STATE} numbers of the state, and {ARM_ACTION} columns of the chunk"
        )
    if not (np.isfinite(state).all() and np.isfinite(chunk).all()):
        raise UserError("state and chunk must be finite; give the state that was sent, and its reply's actions")
    count = max(1, math.floor(round(rate, 6)))  # 1 / dt can fall a hair short of a whole number
    times = np.minimum(np.linspace(0, count / rate, count + 1)[1:], 1)
    arms, rows = state.reshape(-1, ARM_STATE), windows.interpolate(chunk, times).reshape(count, -1, ARM_ACTION)
    start = _rotations(state)
    offsets = (start @ rows[..., :3, None])[..., 0] if frame == "tool" else rows[..., :3]
    turns = Rotation.from_euler("xyz", rows[..., 3:6].reshape(-1, 3)).as_matrix().reshape(count, -1, 3, 3)
    poses = np.concatenate([arms[:, :3] + offsets, frames.six_d(start @ turns), rows[..., 6:]], axis=-1)
    return poses.reshape(count, -1)


def as_chunk(motion: Motion, state: State, steps: int) -> Chunk:
    """A language action at an even pace. It says only how the gripper ends, so that changes in the last step."""
    rows = np.linspace(0, 1, steps + 1)[1:, None, None] * motion / windows.TO_WORDS
    rows[:-1, :, -1] = state.reshape(-1, ARM_STATE)[:, -1] >= 0.5
    return rows.reshape(steps, -1)


def change_frame(chunk: Chunk, state: State, to_tool: bool) -> Chunk:
    """Turns a chunk's translations from the axes in which `state` is given to the tool's, or back."""
    rows, axes = chunk.reshape(len(chunk), -1, ARM_ACTION).copy(), _rotations(state)
    rows[..., :3] = ((axes.mT if to_tool else axes) @ rows[..., :3, None])[..., 0]
    return rows.reshape(chunk.shape)


def limit(chunk: Chunk, limits: Limits) -> tuple[Chunk, bool]:
    """The chunk with its grippers within 0 to 1 and its motion within `limits`, and whether it had to be slowed.

    An arm that is too fast chases its rows at the top speed. All else keeps its bits.
    """
    rows, slowed = chunk.reshape(len(chunk), -1, ARM_ACTION).copy(), False
    step_m, step_rad = limits.speed_m_s / len(chunk), math.radians(limits.turn_deg_s) / len(chunk)
    rows[..., 6] = rows[..., 6].clip(0, 1)
    for arm in rows.swapaxes(0, 1):
        if np.linalg.norm(np.diff(arm[:, :3], axis=0, prepend=0), axis=1).max() > step_m:
            arm[:, :3], slowed = _chase_positions(arm[:, :3], step_m), True
        turns = Rotation.from_euler("xyz", np.vstack([np.zeros(3), arm[:, 3:6]]))
        if (turns[:-1].inv() * turns[1:]).magnitude().max() > step_rad:
            arm[:, 3:6], slowed = _chase_turns(turns[1:], step_rad), True
    return rows.reshape(chunk.shape), slowed


def _rotations(state: State) -> Float[np.ndarray, "arms 3 3"]:
    return frames.from_six_d(state.reshape(-1, ARM_STATE)[:, 3:9].astype(float))


def _chase_positions(goals: Float[np.ndarray, "steps 3"], step_m: float) -> Float[np.ndarray, "steps 3"]:
    path = [np.zeros(3)]
    for goal in goals:
        path.append(path[-1] + _shorten(goal - path[-1], step_m))
    return np.array(path[1:])


def _chase_turns(goals: Rotation, step_rad: float) -> Float[np.ndarray, "steps 3"]:
    path = [Rotation.identity()]
    for goal in goals:
        remaining = (path[-1].inv() * goal).as_rotvec()
        path.append(path[-1] * Rotation.from_rotvec(_shorten(remaining, step_rad)))
    return frames.euler(Rotation.concatenate(path[1:]).as_matrix())


def _shorten(vector: Float[np.ndarray, " 3"], most: float) -> Float[np.ndarray, " 3"]:
    length = np.linalg.norm(vector)
    return vector if length <= most else vector * most / length
