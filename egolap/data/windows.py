"""One-second windows of an episode: the state at each start, and the action chunk that follows."""

import numpy as np
from jaxtyping import Bool, Float
from scipy.spatial.transform import Rotation, Slerp

from egolap.config.model import ARM_ACTION, CHUNK_STEPS, Conventions
from egolap.data.episode import DROPPED_STEP, Episode
from egolap.errors import UserError
from egolap.language import frames
from egolap.language.grammar import Motion
from egolap.language.prompt import Frame

# A missing hand rests, open, below the head camera's view.
RESTING_STATE = np.array([[0, 0.2, -0.6, 1, 0, 0, 0, 1, 0, 1], [0, -0.2, -0.6, 1, 0, 0, 0, 1, 0, 1]])
RESTING_ACTION = np.eye(ARM_ACTION)[-1]
TO_WORDS = np.array([100] * 3 + [180 / np.pi] * 3 + [1])
LONGEST_GAP_SECONDS = 0.5  # between two frames, across which motion is interpolated
ALL = slice(None)


def states(episode: Episode, starts: slice = ALL) -> Float[np.ndarray, "T 10*A"]:
    """Position, 6-D rotation and gripper of each arm: in the base frame, or as the head camera sees them."""
    positions, rotations = episode.positions_m[starts], episode.rotations[starts]
    if episode.head:
        origin, axes = episode.head
        positions, rotations = frames.into_frame(origin[starts, None], axes[starts, None], positions, rotations)
    arms = np.concatenate([positions, frames.six_d(rotations), episode.grippers[starts, :, None]], axis=-1)
    if episode.tracked is not None:
        arms = np.where(episode.tracked[starts, :, None], arms, RESTING_STATE[: arms.shape[1]])
    return arms.reshape(len(arms), -1)


def chunks(episode: Episode, frame: Frame, starts: slice = ALL) -> Float[np.ndarray, "T steps 7*A"]:
    """Row k is the offset from the window's start after (k + 1) / 30 s, in metres and radians, then the gripper.

    The frame is frozen at the window's start. Poses are interpolated and the gripper is held. Past the episode's end,
    its last pose repeats.
    """
    if frame == "head" and not episode.head:
        raise UserError(f"episode {episode.index} needs the head's poses, since its frame is head")
    near = frames_within_reach(episode, starts)
    known = episode.ticks[near]
    # Windows overlap, so few distinct times need a pose.
    times = episode.ticks[starts, None] + np.arange(1, CHUNK_STEPS + 1) * episode.fps / CHUNK_STEPS
    times, where = np.unique(np.minimum(times, known[-1]).round(9), return_inverse=True)
    latest = np.searchsorted(known, times, side="right") - 1
    columns = []
    for arm in range(episode.grippers.shape[1]):
        later = np.stack([np.interp(times, known, axis) for axis in episode.positions_m[near, arm].T], axis=-1)[where]
        turned = Slerp(known, Rotation.from_matrix(episode.rotations[near, arm]))(times).as_matrix()[where]
        positions, rotations = episode.positions_m[starts, arm], episode.rotations[starts, arm]
        axes = {"base": np.eye(3), "tool": rotations, "head": episode.head and episode.head.rotations[starts]}[frame]
        offsets = frames.displacement(positions[:, None], rotations[:, None], later, turned)
        rows = np.dstack([offsets[..., :3] @ axes, offsets[..., 3:], episode.grippers[near, arm][latest][where]])
        if episode.tracked is not None:
            rows = np.where(episode.tracked[starts, arm, None, None], rows, RESTING_ACTION)
        columns.append(rows)
    return np.concatenate(columns, axis=-1)


def frames_within_reach(episode: Episode, starts: slice) -> slice:
    """The frames between which the windows at `starts` are interpolated."""
    first, stop, _ = starts.indices(len(episode.ticks))
    last = np.searchsorted(episode.ticks, episode.ticks[stop - 1] + episode.fps)
    return slice(max(first - 1, 0), int(last) + 2)


def untracked(episode: Episode) -> Bool[np.ndarray, " T"]:
    """Windows whose motion is not known: no hand is seen, or one comes or goes."""
    if episode.tracked is None:
        return np.zeros(len(episode.grippers), bool)
    return _spanning(episode, np.diff(episode.tracked, axis=0).sum(1) > 0) | ~episode.tracked.any(1)


def interrupted(episode: Episode) -> Bool[np.ndarray, " T"]:
    """Windows whose motion is not known, since the recorder paused in them."""
    return _spanning(episode, np.diff(episode.ticks) > max(LONGEST_GAP_SECONDS * episode.fps, DROPPED_STEP))


def _spanning(episode: Episode, steps: Bool[np.ndarray, " T-1"]) -> Bool[np.ndarray, " T"]:
    """Windows that take in any of these steps from one frame to the next."""
    passed = np.concatenate([[0], np.cumsum(steps)])
    ends = np.minimum(np.searchsorted(episode.ticks, episode.ticks + episode.fps), len(passed) - 1)
    return passed[ends] != passed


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
