"""How a robot follows a chunk: the inverse of the way that chunks are cut, and limits on its speed."""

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
from egolap.language.prompt import FRAME_NAMES, Space

ActionChunk = Float[np.ndarray, "steps action"]
State = Float[np.ndarray, " state"]


class Limits(NamedTuple):
    """How fast a tool may go, from one row of a chunk to the next. The defaults are beyond a person's hand."""

    speed_m_s: float = FASTEST
    turn_deg_s: float = 1800.0


def targets(state: State, chunk: ActionChunk, frame: Space, rate: float) -> Float[np.ndarray, "count state"]:
    """Computes the states to reach after 1, 2… steps of a controller that runs `rate` times a second, for a second.

    `state` is the one from which the chunk was inferred. In the head frame, targets are as the head stood then.
    """
    state, chunk = np.asarray(state), np.asarray(chunk)
    if frame == "joint":
        raise UserError("this robot is in joint space, and has no tool poses; drive it with `Policy.act` or the client")
    if frame not in FRAME_NAMES:
        raise UserError(f"frame is {frame!r}; give the reply's, which is one of {', '.join(FRAME_NAMES)}")
    times = step_times(rate)
    if chunk.ndim != 2 or not chunk.size or (state.size / ARM_STATE) * ARM_ACTION != chunk.shape[1]:
        raise UserError(
            f"state has shape {state.shape} and chunk {chunk.shape}; "
            f"each arm needs {ARM_STATE} numbers of the state, and {ARM_ACTION} columns of the chunk"
        )
    if not (np.isfinite(state).all() and np.isfinite(chunk).all()):
        raise UserError("state and chunk must be finite; give the state that was sent, and its reply's actions")
    count = len(times)
    arms = state.reshape(-1, ARM_STATE)
    rows = windows.interpolate(chunk, times).reshape(count, -1, ARM_ACTION)
    start = _rotations(state)
    offsets = (start @ rows[..., :3, None])[..., 0] if frame == "tool" else rows[..., :3]
    rotations = frames.from_euler(rows[..., 3:6])
    poses = np.concatenate([arms[:, :3] + offsets, frames.six_d(start @ rotations), rows[..., 6:]], axis=-1)
    return poses.reshape(count, -1)


def step_times(rate: float) -> Float[np.ndarray, " count"]:
    """Returns when each step of a controller ends, within a second."""
    if not 0 < rate < math.inf:
        raise UserError(f"rate is {rate}; give the controller's steps a second")
    count = max(1, math.floor(round(rate, 6)))  # 1 / dt can fall a hair short of a whole number
    return np.minimum(np.linspace(0, count / rate, count + 1)[1:], 1)


def as_chunk(motion: Motion, state: State, steps: int) -> ActionChunk:
    """Spreads a language action evenly over `steps` rows. The gripper changes in the last, as only its end is known."""
    rows = np.linspace(0, 1, steps + 1)[1:, None, None] * motion / windows.TO_WORDS
    rows[:-1, :, -1] = state.reshape(-1, ARM_STATE)[:, -1] >= 0.5
    return rows.reshape(steps, -1)


def change_frame(chunk: ActionChunk, state: State, to_tool: bool) -> ActionChunk:
    """Rotates a chunk's translations from the axes in which `state` is given to the tool's, or back."""
    rows = chunk.reshape(len(chunk), -1, ARM_ACTION).copy()
    rotations = _rotations(state).mT if to_tool else _rotations(state)
    rows[..., :3] = (rotations @ rows[..., :3, None])[..., 0]
    return rows.reshape(chunk.shape)


def limit(chunk: ActionChunk, limits: Limits) -> tuple[ActionChunk, bool]:
    """Clips the grippers to 0 to 1 and the motion to `limits`, and returns the chunk and whether it was slowed.

    An arm that is too fast moves towards each row at the top speed. All else keeps its bits.
    """
    rows = chunk.reshape(len(chunk), -1, ARM_ACTION).copy()
    step_m = limits.speed_m_s / len(chunk)
    step_rad = math.radians(limits.turn_deg_s) / len(chunk)
    rows[..., 6] = rows[..., 6].clip(0, 1)
    # Summed over their three axes, the changes bound distance and angle from above, and are far quicker to find.
    changes = np.abs(np.concatenate([rows[:1], rows[1:] - rows[:-1]]))
    if changes[..., :3].sum(-1).max() < step_m and changes[..., 3:6].sum(-1).max() < step_rad:
        return rows.reshape(chunk.shape), False
    slowed = False
    for arm in rows.swapaxes(0, 1):
        distances = np.linalg.norm(np.diff(arm[:, :3], axis=0, prepend=0), axis=1)
        if distances.max() > step_m:
            arm[:, :3] = _rate_limit_positions(arm[:, :3], step_m)
            slowed = True
        rotations = Rotation.from_euler("xyz", np.vstack([np.zeros(3), arm[:, 3:6]]))
        angles = (rotations[:-1].inv() * rotations[1:]).magnitude()
        if angles.max() > step_rad:
            arm[:, 3:6] = _rate_limit_rotations(rotations[1:], step_rad)
            slowed = True
    return rows.reshape(chunk.shape), slowed


def _rotations(state: State) -> Float[np.ndarray, "arms 3 3"]:
    return frames.from_six_d(state.reshape(-1, ARM_STATE)[:, 3:9].astype(float))


def _rate_limit_positions(goals: Float[np.ndarray, "steps 3"], step_m: float) -> Float[np.ndarray, "steps 3"]:
    path = [np.zeros(3)]
    for goal in goals:
        path.append(path[-1] + _clip_norm(goal - path[-1], step_m))
    return np.array(path[1:])


def _rate_limit_rotations(goals: Rotation, step_rad: float) -> Float[np.ndarray, "steps 3"]:
    path = [Rotation.identity()]
    for goal in goals:
        remaining = (path[-1].inv() * goal).as_rotvec()
        path.append(path[-1] * Rotation.from_rotvec(_clip_norm(remaining, step_rad)))
    return frames.euler(Rotation.concatenate(path[1:]).as_matrix())


def _clip_norm(vector: Float[np.ndarray, " 3"], max_norm: float) -> Float[np.ndarray, " 3"]:
    length = np.linalg.norm(vector)
    return vector if length <= max_norm else vector * max_norm / length
