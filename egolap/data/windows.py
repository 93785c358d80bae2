"""One-second windows of an episode: the state at each start, and the action chunk that follows."""

import math

import numpy as np
from jaxtyping import Bool, Float
from scipy.spatial.transform import Rotation, Slerp

from egolap.config.model import ARM_ACTION, CHUNK_STEPS, Conventions
from egolap.data.episode import Episode
from egolap.errors import UserError
from egolap.language import frames
from egolap.language.grammar import Motion
from egolap.language.prompt import Frame

# A missing hand rests, open, below the head camera's view.
RESTING_STATE = np.array([[0, 0.2, -0.6, 1, 0, 0, 0, 1, 0, 1], [0, -0.2, -0.6, 1, 0, 0, 0, 1, 0, 1]])
RESTING_ACTION = np.eye(ARM_ACTION)[-1]
TO_WORDS = np.array([100] * 3 + [180 / np.pi] * 3 + [1])


def states(episode: Episode) -> Float[np.ndarray, "T 10*A"]:
    """Position, 6-D rotation and gripper of each arm: in the base frame, or as the head camera sees them."""
    positions, rotations = episode.positions_m, episode.rotations
    if episode.head:
        origin, axes = episode.head
        positions, rotations = frames.into_frame(origin[:, None], axes[:, None], positions, rotations)
    arms = np.concatenate([positions, frames.six_d(rotations), episode.grippers[..., None]], axis=-1)
    if episode.tracked is not None:
        arms = np.where(episode.tracked[..., None], arms, RESTING_STATE[: arms.shape[1]])
    return arms.reshape(len(arms), -1)


def chunks(episode: Episode, frame: Frame) -> Float[np.ndarray, "T steps 7*A"]:
    """Row k is the offset from the window's start after (k + 1) / 30 s, in metres and radians, then the gripper.

    The frame is frozen at the window's start. Poses are interpolated and the gripper is held. Past the episode's end,
    its last pose repeats.
    """
    if frame == "head" and not episode.head:
        raise UserError(f"episode {episode.index} needs the head's poses, since its frame is head")
    count, arms = episode.grippers.shape
    known = np.arange(count)
    # Windows overlap, so few distinct times need a pose.
    times = np.minimum(known[:, None] + np.arange(1, CHUNK_STEPS + 1) * episode.fps / CHUNK_STEPS, count - 1)
    times, where = np.unique(times.round(9), return_inverse=True)
    columns = []
    for arm in range(arms):
        positions, rotations = episode.positions_m[:, arm], episode.rotations[:, arm]
        later = np.stack([np.interp(times, known, axis) for axis in positions.T], axis=-1)[where]
        turned = Slerp(known, Rotation.from_matrix(rotations))(times).as_matrix()[where]
        axes = {"base": np.eye(3), "tool": rotations, "head": episode.head and episode.head.rotations}[frame]
        offsets = frames.displacement(positions[:, None], rotations[:, None], later, turned)
        rows = np.dstack([offsets[..., :3] @ axes, offsets[..., 3:], episode.grippers[times.astype(int), arm][where]])
        columns.append(
            rows if episode.tracked is None else np.where(episode.tracked[:, arm, None, None], rows, RESTING_ACTION)
        )
    return np.concatenate(columns, axis=-1)


def untracked(episode: Episode) -> Bool[np.ndarray, " T"]:
    """Windows whose motion is not known: no hand is seen, or one comes or goes."""
    if episode.tracked is None:
        return np.zeros(len(episode.grippers), bool)
    changes = np.cumsum(np.diff(episode.tracked, axis=0, prepend=episode.tracked[:1]).any(1))
    ends = np.minimum(np.arange(len(changes)) + math.ceil(episode.fps), len(changes) - 1)
    return (changes[ends] != changes) | ~episode.tracked.any(1)


def idle(states: Float[np.ndarray, "T state"], chunks: Float[np.ndarray, "T steps size"]) -> Bool[np.ndarray, " T"]:
    """Windows in which no arm ever moves far enough for a word, and no gripper changes."""
    rows, steps = chunks.reshape(*chunks.shape[:2], -1, ARM_ACTION) * TO_WORDS, Conventions()
    still = np.abs(rows[..., :6]) <= np.repeat([steps.translation_step_cm, steps.rotation_step_deg], 3) / 2
    held = (rows[..., 6] >= 0.5) == (states.reshape(len(states), 1, rows.shape[2], -1)[..., -1] >= 0.5)
    return still.all((1, 2, 3)) & held.all((1, 2))


def resample(chunk: Float[np.ndarray, "rows size"], steps: int) -> Float[np.ndarray, "steps size"]:
    """The same second in another number of rows."""
    if steps == len(chunk):
        return chunk
    return interpolate(chunk, np.linspace(0, 1, steps + 1)[1:])


def interpolate(chunk: Float[np.ndarray, "rows size"], times: Float[np.ndarray, " T"]) -> Float[np.ndarray, "T size"]:
    """A chunk's rows at `times`, in seconds from 0 to 1.

    Euler angles jump at a half turn, and where pitch passes a quarter turn. There the rotation itself is interpolated.
    """
    start = chunk[:1] * (np.arange(chunk.shape[1]) % ARM_ACTION == ARM_ACTION - 1)  # no offset yet, but a gripper
    rows, known = np.vstack([start, chunk]), np.linspace(0, 1, len(chunk) + 1)
    result = np.stack([np.interp(times, known, column) for column in rows.T], axis=1)
    for first in range(0, chunk.shape[1], ARM_ACTION):
        angles = slice(first + 3, first + 6)
        changes = np.abs(np.diff(rows[:, angles], axis=0)).max(1)
        if changes.max() > np.pi / 2:
            turns = Rotation.from_euler("xyz", rows[:, angles])
            true_changes = (turns[:-1].inv() * turns[1:]).magnitude()
            jumps = (changes > np.pi) | (changes > true_changes + np.pi / 2)
            within = jumps[np.searchsorted(known[1:], times)]
            result[within, angles] = frames.euler(Slerp(known, turns)(times).as_matrix())[within]
    return result


def net_motion(chunk: Float[np.ndarray, "steps size"]) -> Motion:
    """The whole second, in the grammar's units."""
    return chunk[-1].astype(np.float64).reshape(-1, ARM_ACTION) * TO_WORDS


def widen(chunk: Float[np.ndarray, "steps action"], size: int) -> Float[np.ndarray, "steps size"]:
    """A single arm takes the first seven columns, and the rest are zero."""
    return np.pad(chunk.astype(np.float32), [(0, 0), (0, size - chunk.shape[1])])
