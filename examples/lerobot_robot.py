"""Drives a LeRobot `Robot` from `egolap serve`. It runs in LeRobot's environment, beside a copy of `egolap/client.py`.

    python lerobot_robot.py --task "pick up the block" --seconds 20 \\
        --robot.type so101_follower --robot.port /dev/ttyACM0 --robot.id my_arm \\
        --robot.cameras "{front: {type: opencv, index_or_path: 0, width: 640, height: 480, fps: 30}}"

Give the `--robot` options that `lerobot-record` had, so that the cameras, units and calibration are the recordings'.
"""

import dataclasses
import functools
import time
from typing import Any

import numpy as np


def observe(robot: Any) -> dict[str, Any]:
    """Reads the robot, and names its values as `lerobot-record` does."""
    values, features = robot.get_observation(), robot.observation_features
    state = np.array([values[name] for name, kind in features.items() if kind is float])
    cameras = {f"observation.images.{name}": values[name] for name, kind in features.items() if kind is not float}
    return {"observation.state": state} | cameras


def main() -> None:
    """Connects to the server and the robot, and runs the task."""
    import draccus
    from client import Client
    from lerobot.cameras import opencv  # noqa: F401  (importing a camera or a robot registers its type)
    from lerobot.robots import RobotConfig, bi_so_follower, make_robot_from_config, so_follower  # noqa: F401

    @dataclasses.dataclass
    class Options:
        robot: RobotConfig
        task: str
        server: str = "ws://127.0.0.1:8000"
        seconds: float = 20

    options = draccus.parse(Options)
    with Client(options.server) as client, make_robot_from_config(options.robot) as robot:
        deadline = time.monotonic() + options.seconds
        for action in client.drive(options.task, functools.partial(observe, robot)):
            robot.send_action(action)
            if time.monotonic() > deadline:
                break


if __name__ == "__main__":
    main()
