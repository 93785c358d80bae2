"""Drives a LeRobot `Robot` from `egolap serve`. It runs in LeRobot's environment, beside a copy of `egolap/client.py`.

python lerobot_robot.py "pick up the block"
"""

import argparse
import functools
import time
from typing import Any

import numpy as np


def make_robot() -> Any:
    """Edit this to match what `lerobot-record` had, so that the cameras, units and calibration are the recordings'."""
    from lerobot.cameras.opencv import OpenCVCameraConfig
    from lerobot.robots.so_follower import SO101Follower, SO101FollowerConfig

    cameras = {
        "front": OpenCVCameraConfig(index_or_path=0, width=640, height=480, fps=30),
        "wrist": OpenCVCameraConfig(index_or_path=1, width=640, height=480, fps=30),
    }
    # It keeps its torque at the end, so that it does not fall from wherever the task has left it.
    config = SO101FollowerConfig(port="/dev/ttyACM0", id="my_arm", cameras=cameras, disable_torque_on_disconnect=False)
    return SO101Follower(config)


def observe(robot: Any) -> dict[str, Any]:
    """Reads the robot, and names its values as `lerobot-record` does."""
    values, features = robot.get_observation(), robot.observation_features
    state = np.array([values[name] for name, kind in features.items() if kind is float])
    cameras = {f"observation.images.{name}": values[name] for name, kind in features.items() if kind is not float}
    return {"observation.state": state} | cameras


if __name__ == "__main__":
    from client import Client

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("--server", default="ws://127.0.0.1:8000")
    parser.add_argument("--seconds", type=float, default=20)
    arguments = parser.parse_args()

    with Client(arguments.server) as client, make_robot() as robot:
        deadline = time.monotonic() + arguments.seconds
        for action in client.drive(arguments.task, functools.partial(observe, robot)):
            robot.send_action(action)
            if time.monotonic() > deadline:
                break
