"""Small one-arm sets whose motion is plain: the arm slides forward at a steady speed, and closes its gripper."""

import numpy as np
from scipy.spatial.transform import Rotation

from egolap.data.episode import Episode
from egolap.data.prepare import write_set
from egolap.data.spec import Layout

FRAMES, FPS = 20, 10
STATE = np.array([0.35, 0, 0.2, 1, 0, 0, 0, 1, 0, 1])
IMAGE = np.full((32, 32, 3), 120, np.uint8)


def slide(out, episodes=12, speed=0.1, start=(0.3, 0, 0.2), yaw=0, cameras=("base",), grippers=None, **layout):
    """`speed` and `grippers` may be functions of the episode's index."""

    def read(index):
        seconds = np.arange(FRAMES) / FPS
        forward = (speed(index) if callable(speed) else speed) * seconds + index / 1000
        return Episode(
            index=index,
            fps=FPS,
            positions_m=(start + np.outer(forward, [1, 0, 0]))[:, None],
            rotations=np.tile(Rotation.from_euler("z", yaw, degrees=True).as_matrix(), (FRAMES, 1, 1, 1)),
            grippers=(grippers(index) if grippers else 1.0 * (seconds < 1))[:, None],
            images={camera: [IMAGE] * FRAMES for camera in cameras},
            instructions=["push the block"] * FRAMES,
        )

    return write_set("slide", range(episodes), read, Layout(**{"frame": "base"} | layout), out).folder
