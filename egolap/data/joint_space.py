"""Windows of a robot that is known by its joints alone. For each arm, a row holds its joints and then its gripper."""

import numpy as np
from jaxtyping import Bool, Float

from egolap.data import windows
from egolap.data.episode import Episode
from egolap.errors import UserError

STILL_RAD = np.radians(1)


def count(episode: Episode) -> int:
    """Returns how many joints each of the episode's arms has."""
    frames, arms = episode.grippers.shape
    shapes = [np.shape(joints) for joints in episode.joints]
    if not shapes or shapes != [(frames, shapes[0][-1] or -1)] * arms:
        raise UserError(f"episode {episode.index} needs joints [frames, joints] for each arm, since its frame is joint")
    return shapes[0][-1]


def states(episode: Episode, starts: slice) -> Float[np.ndarray, "T state"]:
    """Returns each arm's joint angles and gripper."""
    joints = np.stack([each[starts] for each in episode.joints], axis=1)
    return np.dstack([joints, episode.grippers[starts]]).reshape(len(joints), -1)


def chunks(episode: Episode, starts: slice) -> Float[np.ndarray, "T steps action"]:
    """Returns each window's action chunk: how far each joint has moved since the window's start, and the gripper."""
    rows, columns = windows.row_times(episode, starts), []
    for arm, joints in enumerate(episode.joints):
        later = rows.interpolate(joints)
        columns.append(np.dstack([later - joints[starts, None], rows.hold(episode.grippers[:, arm])]))
    return np.concatenate(columns, axis=-1)


def idle(
    states: Float[np.ndarray, "T state"], chunks: Float[np.ndarray, "T steps action"], joints: int
) -> Bool[np.ndarray, " T"]:
    """Marks the windows in which no joint moves by over a degree, and no gripper changes."""
    is_gripper = windows.gripper_columns(chunks.shape[-1], joints)
    still = np.abs(chunks[..., ~is_gripper]) <= STILL_RAD
    gripper_unchanged = (chunks[..., is_gripper] >= 0.5) == (states[:, None, is_gripper] >= 0.5)
    return still.all((1, 2)) & gripper_unchanged.all((1, 2))
