"""Cuts an episode into one-second windows: the state at each start, and the action chunk that follows."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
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
TO_WORDS = np.array([100] * 3 + [180 / np.pi] * 3 + [1])  # to the grammar's units: cm and degrees
LONGEST_GAP_SECONDS = 0.5  # between two frames, across which motion is interpolated
ALL = slice(None)


class RowTimes(NamedTuple):
    """When the rows of some windows are due, in frames from the episode's start."""

    near: slice  # the frames between which they lie
    ticks: Float[np.ndarray, " near"]  # of those frames
    times: Float[np.ndarray, " distinct"]  # windows overlap, so there are few distinct times
    inverse: Int[np.ndarray, "T steps"]  # each row's place in `times`

    def interpolate(self, values: Float[np.ndarray, "frames size"]) -> Float[np.ndarray, "T steps size"]:
        """Interpolates each frame's values linearly, at each row's time."""
        columns = [np.interp(self.times, self.ticks, column) for column in values[self.near].T]
        return np.stack(columns, axis=-1)[self.inverse]

    def hold(self, values: Float[np.ndarray, " frames"]) -> Float[np.ndarray, "T steps"]:
        """Takes the latest frame's value, at each row's time."""
        latest_frames = np.searchsorted(self.ticks, self.times, side="right") - 1
        return values[self.near][latest_frames][self.inverse]


def row_times(episode: Episode, starts: slice) -> RowTimes:
    """Returns the times of the rows of the windows at `starts`. Those past the episode's end are at its end."""
    near = frames_within_reach(episode, starts)
    ticks = episode.ticks[near]
    times = episode.ticks[starts, None] + np.arange(1, CHUNK_STEPS + 1) * episode.fps / CHUNK_STEPS
    return RowTimes(near, ticks, *np.unique(np.minimum(times, ticks[-1]).round(9), return_inverse=True))


def gripper_columns(size: int, joints: int = 0) -> Bool[np.ndarray, " size"]:
    """Marks the grippers in a chunk's row. `joints` is each arm's count in joint space, and 0 for tool motions."""
    arm_size = joints + 1 if joints else ARM_ACTION
    return np.arange(size) % arm_size == arm_size - 1


def states(episode: Episode, starts: slice = ALL) -> Float[np.ndarray, "T 10*A"]:
    """Returns each arm's position, 6-D rotation and gripper, in the head's frame if any, else the base's."""
    positions, rotations = episode.positions_m[starts], episode.rotations[starts]
    if episode.head:
        origin, axes = episode.head
        positions, rotations = frames.into_frame(origin[starts, None], axes[starts, None], positions, rotations)
    arms = np.concatenate([positions, frames.six_d(rotations), episode.grippers[starts, :, None]], axis=-1)
    if episode.tracked is not None:
        arms = np.where(episode.tracked[starts, :, None], arms, RESTING_STATE[: arms.shape[1]])
    return arms.reshape(len(arms), -1)


def chunks(episode: Episode, frame: Frame, starts: slice = ALL) -> Float[np.ndarray, "T steps 7*A"]:
    """Returns the action chunk of each window.

    Row k is the offset from the window's start after (k + 1) / 30 s, in metres and radians, then the gripper. The
    frame is frozen at the window's start. Poses are interpolated and the gripper is held. Past the episode's end, its
    last pose repeats.
    """
    if frame == "head" and not episode.head:
        raise UserError(f"episode {episode.index} needs the head's poses, since its frame is head")
    due, columns = row_times(episode, starts), []
    for arm in range(episode.grippers.shape[1]):
        later_positions = due.interpolate(episode.positions_m[:, arm])
        slerp = Slerp(due.ticks, Rotation.from_matrix(episode.rotations[due.near, arm]))
        later_rotations = slerp(due.times).as_matrix()[due.inverse]
        later_grippers = due.hold(episode.grippers[:, arm])

        positions, rotations = episode.positions_m[starts, arm], episode.rotations[starts, arm]
        offsets = frames.displacement(positions[:, None], rotations[:, None], later_positions, later_rotations)
        axes: dict[str, np.ndarray] = {"base": np.eye(3), "tool": rotations}
        if episode.head:
            axes["head"] = episode.head.rotations[starts]
        rows = np.dstack([offsets[..., :3] @ axes[frame], offsets[..., 3:], later_grippers])
        if episode.tracked is not None:
            rows = np.where(episode.tracked[starts, arm, None, None], rows, RESTING_ACTION)
        columns.append(rows)
    return np.concatenate(columns, axis=-1)


def frames_within_reach(episode: Episode, starts: slice) -> slice:
    """Returns the frames between which the windows at `starts` are interpolated."""
    first, stop, _ = starts.indices(len(episode.ticks))
    last = np.searchsorted(episode.ticks, episode.ticks[stop - 1] + episode.fps)
    return slice(max(first - 1, 0), int(last) + 2)


def untracked(episode: Episode) -> Bool[np.ndarray, " T"]:
    """Marks the windows whose motion is unknown because no hand is seen, or one comes or goes."""
    if episode.tracked is None:
        return np.zeros(len(episode.grippers), bool)
    tracking_changes = np.diff(episode.tracked, axis=0).sum(1) > 0
    return _spanning(episode, tracking_changes) | ~episode.tracked.any(1)


def interrupted(episode: Episode) -> Bool[np.ndarray, " T"]:
    """Marks the windows whose motion is unknown because the recorder paused in them."""
    pauses = np.diff(episode.ticks) > max(LONGEST_GAP_SECONDS * episode.fps, DROPPED_STEP)
    return _spanning(episode, pauses)


def _spanning(episode: Episode, steps: Bool[np.ndarray, " T-1"]) -> Bool[np.ndarray, " T"]:
    """Marks the windows that include any of `steps`, each of which is from one frame to the next."""
    passed = np.concatenate([[0], np.cumsum(steps)])
    ends = np.minimum(np.searchsorted(episode.ticks, episode.ticks + episode.fps), len(passed) - 1)
    return passed[ends] != passed


def idle(states: Float[np.ndarray, "T state"], chunks: Float[np.ndarray, "T steps size"]) -> Bool[np.ndarray, " T"]:
    """Marks the windows in which every motion rounds to zero in a language action, and no gripper changes."""
    rows = chunks.reshape(*chunks.shape[:2], -1, ARM_ACTION) * TO_WORDS  # [T, steps, A, 7]
    conventions = Conventions()
    resolution = np.repeat([conventions.translation_step_cm, conventions.rotation_step_deg], 3)
    still = np.abs(rows[..., :6]) <= resolution / 2
    open_at_start = states.reshape(len(states), 1, rows.shape[2], -1)[..., -1] >= 0.5
    gripper_unchanged = (rows[..., 6] >= 0.5) == open_at_start
    return still.all((1, 2, 3)) & gripper_unchanged.all((1, 2))


def resample(chunk: Float[np.ndarray, "rows size"], steps: int, joints: int = 0) -> Float[np.ndarray, "steps size"]:
    """Resamples a chunk to `steps` rows that cover the same second."""
    if steps == len(chunk):
        return chunk
    return interpolate(chunk, np.linspace(0, 1, steps + 1)[1:], joints)


def interpolate(
    chunk: Float[np.ndarray, "rows size"], times: Float[np.ndarray, " T"], joints: int = 0
) -> Float[np.ndarray, "T size"]:
    """Interpolates a chunk at `times`, in seconds from 0 to 1. `joints` is as in `gripper_columns`.

    Euler angles jump at a half turn, and where pitch passes a quarter turn. There the rotation itself is interpolated.
    """
    start = chunk[:1] * gripper_columns(
        chunk.shape[1], joints
    )  # at time 0 there is no offset yet, but there is a gripper
    rows = np.vstack([start, chunk])
    seconds = np.linspace(0, 1, len(chunk) + 1)
    result = np.array([np.interp(times, seconds, column) for column in rows.T]).T.copy()
    if joints:
        return result
    differences = np.abs(rows[1:] - rows[:-1])
    for first in range(0, chunk.shape[1], ARM_ACTION):
        angles = slice(first + 3, first + 6)
        changes = differences[:, angles].max(1)
        if changes.max() > np.pi / 2:
            rotations = Rotation.from_euler("xyz", rows[:, angles])
            true_changes = (rotations[:-1].inv() * rotations[1:]).magnitude()
            jumps = (changes > np.pi) | (changes > true_changes + np.pi / 2)
            within = jumps[np.searchsorted(seconds[1:], times)]
            result[within, angles] = frames.euler(Slerp(seconds, rotations)(times).as_matrix())[within]
    return result


def net_motion(chunk: Float[np.ndarray, "steps size"]) -> Motion:
    """Returns a chunk's motion over its whole second, in the grammar's units."""
    return chunk[-1].astype(np.float64).reshape(-1, ARM_ACTION) * TO_WORDS


def widen(chunk: Float[np.ndarray, "steps action"], size: int) -> Float[np.ndarray, "steps size"]:
    """Pads a chunk with zeros to `size` columns. A single arm takes the first seven."""
    return np.pad(chunk.astype(np.float32), [(0, 0), (0, size - chunk.shape[1])])
