"""Where each tool will be over the next second, as the base camera sees it now (§4.4)."""

import numpy as np
from jaxtyping import Float

from egolap.data import windows
from egolap.data.episode import Episode, Lens, Poses
from egolap.language import grounding

SECONDS = np.arange(1, 6) / 5
NEAREST_M = 0.01  # in front of the lens


def project(lens: Lens, points: Float[np.ndarray, "T *shape 3"]) -> Float[np.ndarray, "T *shape 2"]:
    """Projects points through a pinhole camera, to (y, x) as fractions of the image. One behind it gives NaN."""
    origin, axes = lens.pose
    in_camera = (points.reshape(len(points), -1, 3) - origin[:, None]) @ axes
    forward, left, up = np.moveaxis(in_camera, -1, 0)
    depth = np.where(forward > NEAREST_M, forward, np.nan)
    slopes = -np.stack([left, up], axis=-1) / depth[..., None]
    xy = (slopes * lens.focal + lens.centre) / lens.size
    return xy[..., ::-1].reshape(*points.shape[:-1], 2)


def traces(episode: Episode, lens: Lens, starts: slice = windows.ALL) -> list[str]:
    """Writes each sample's trace as text. Past the episode's end, its last position repeats."""
    near = windows.frames_within_reach(episode, starts)
    known, positions = episode.ticks[near], episode.positions_m[near]
    if episode.tracked is not None:
        positions = np.where(episode.tracked[near, :, None], positions, np.nan)
    times = episode.ticks[starts, None] + SECONDS * episode.fps
    lens = lens._replace(pose=Poses(lens.pose.positions_m[starts], lens.pose.rotations[starts]))
    later = np.stack([np.interp(times, known, axis) for axis in positions.reshape(len(known), -1).T], axis=-1)
    paths = later.reshape(*times.shape, -1, 3).swapaxes(1, 2)
    return [grounding.write_trace(points, lens.size) for points in project(lens, paths)]
