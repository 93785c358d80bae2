"""One-second windows of an episode: the state at each start, and the action chunk that follows."""

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation, Slerp

from egolap.config.model import ARM_ACTION, CHUNK_STEPS
from egolap.data.episode import Episode
from egolap.language import frames
from egolap.language.grammar import Motion
from egolap.language.prompt import Frame


def states(episode: Episode) -> Float[np.ndarray, "T 10*A"]:
    """Position, 6-D rotation and gripper of each arm, in the base frame."""
    arms = np.concatenate([episode.positions_m, frames.six_d(episode.rotations), episode.grippers[..., None]], axis=-1)
    return arms.reshape(len(arms), -1)


def chunks(episode: Episode, frame: Frame) -> Float[np.ndarray, "T steps 7*A"]:
    """Row k is the offset from the window's start after (k + 1) / 30 s, in metres and radians, then the gripper.

    Poses are interpolated and the gripper is held. Past the episode's end, its last pose repeats.
    """
    count, arms = episode.grippers.shape
    known = np.arange(count)
    times = np.minimum(known[:, None] + np.arange(1, CHUNK_STEPS + 1) * episode.fps / CHUNK_STEPS, count - 1)
    columns = []
    for arm in range(arms):
        positions, rotations = episode.positions_m[:, arm], episode.rotations[:, arm]
        start = positions[:, None], rotations[:, None]
        later = (
            np.stack([np.interp(times, known, axis) for axis in positions.T], axis=-1),
            Slerp(known, Rotation.from_matrix(rotations))(times.ravel()).as_matrix().reshape(*times.shape, 3, 3),
        )
        if frame == "tool":
            start, later = frames.into_frame(*start, *start), frames.into_frame(*start, *later)
        columns += [frames.displacement(*start, *later), episode.grippers[(times + 1e-6).astype(int), arm, None]]
    return np.concatenate(columns, axis=-1)


def resample(chunk: Float[np.ndarray, "rows size"], steps: int) -> Float[np.ndarray, "steps size"]:
    """The same second in another number of rows."""
    if steps == len(chunk):
        return chunk
    start = chunk[:1] * (np.arange(chunk.shape[1]) % ARM_ACTION == ARM_ACTION - 1)  # no offset yet, but a gripper
    times, known = np.linspace(0, 1, steps + 1)[1:], np.linspace(0, 1, len(chunk) + 1)
    return np.stack([np.interp(times, known, column) for column in np.vstack([start, chunk]).T], axis=1)


def net_motion(chunk: Float[np.ndarray, "steps size"]) -> Motion:
    """The whole second, in the grammar's units."""
    return chunk[-1].astype(np.float64).reshape(-1, ARM_ACTION) * np.array([100] * 3 + [180 / np.pi] * 3 + [1])
