"""Records scripted demonstrations on the simulated SO-101, as a LeRobot dataset.

python benchmarks/so101/record.py so101_new_calib.xml --out recordings
"""

import argparse
import functools
import json
import multiprocessing
from pathlib import Path

import mink
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import simplejpeg
from arm import CAMERAS, FPS, HALF_BLOCK_M, MAX_STEPS, TASK, SimulatedSO101
from scipy.spatial.transform import Rotation

OPEN_RAD, CLOSED_RAD, JAW_STEP_RAD = 0.6, -0.17, 0.09
MAX_STEP_M, MAX_STEP_RAD, GAIN = 0.005, 0.04, 0.15
PAN_AXIS_X_M = 0.0388


class Demonstrator:
    """Acts on the present state alone, so it recovers from wherever it finds itself."""

    def __init__(self, robot: SimulatedSO101) -> None:
        self._robot = robot
        self._commanded = mink.Configuration(robot.model, robot.data.qpos)
        self._task = mink.FrameTask("grasp", "site", position_cost=1, orientation_cost=0.05, lm_damping=1)

    def act(self, mistake_m: np.ndarray) -> dict[str, float]:
        """Returns the next action, for a block that it takes to be `mistake_m` from where it is."""
        robot, pose = self._robot, self._commanded.get_transform_frame_to_world("grasp", "site")
        goal, closing = self._goal(robot.data.site("grasp").xpos, robot.block + mistake_m)
        step = _shortened(GAIN * (goal - robot.data.site("grasp").xpos), MAX_STEP_M)
        now = Rotation.from_matrix(pose.rotation().as_matrix())
        turn = _shortened(GAIN * (self._facing(pose.translation()) * now.inv()).as_rotvec(), MAX_STEP_RAD)
        rotation = mink.SO3.from_matrix((Rotation.from_rotvec(turn) * now).as_matrix())
        self._task.set_target(mink.SE3.from_rotation_and_translation(rotation, pose.translation() + step))
        self._commanded.integrate_inplace(mink.solve_ik(self._commanded, [self._task], 1, "daqp", damping=1e-6), 1)
        jaw = np.clip(robot.data.ctrl[5] + (-JAW_STEP_RAD if closing else JAW_STEP_RAD), CLOSED_RAD, OPEN_RAD)
        return dict(zip(robot.action_features, robot.to_units(np.append(self._commanded.q[:5], jaw)), strict=True))

    def _goal(self, hand: np.ndarray, block: np.ndarray) -> tuple[np.ndarray, bool]:
        """Returns where the hand should go, and whether it should close."""
        jaw, command = self._robot.data.qpos[5], self._robot.data.ctrl[5]
        distance, height = np.linalg.norm((block - hand)[:2]), hand[2] - block[2]
        if command < CLOSED_RAD + 0.01 and jaw > command + 0.15 and np.linalg.norm(block - hand) < 0.025:
            return np.append(hand[:2], min(0.11, hand[2] + 0.012 + block[2])), True  # it holds the block
        if jaw < -0.05:
            return np.append(hand[:2], 0.06), False  # it has closed on nothing
        if command < OPEN_RAD - 0.01 and np.linalg.norm(block - hand) < 0.013:
            return hand, True
        # The way down is a funnel. From outside it, the fingers rise before they cross.
        sideways = np.clip(height / 0.03, 0, 1) ** 2 if distance > 0.012 else 1
        above = np.clip(3 * (distance - 0.005), 0, 0.06)
        goal = np.append(hand[:2] + sideways * (block - hand)[:2], HALF_BLOCK_M + above)
        return goal, distance < 0.005 and height < 0.005

    def _facing(self, hand: np.ndarray) -> Rotation:
        """The hand's rotation when it points down, square to the block's face that is nearest to its usual bearing."""
        bearing = np.arctan2(hand[1], hand[0] - PAN_AXIS_X_M)
        yaw = Rotation.from_quat(self._robot.data.qpos[9:], scalar_first=True).as_euler("zyx")[0]
        return Rotation.from_euler("z", bearing + (yaw - bearing + np.pi / 4) % (np.pi / 2) - np.pi / 4)


def record(mjcf: Path, out: Path, index: int) -> tuple[int, bool]:
    """Writes one episode, and returns its length and whether it succeeded."""
    robot, rng = _robot(mjcf), np.random.default_rng([index, 1])
    robot.reset(index)
    demonstrator = Demonstrator(robot)
    if rng.random() < 0.6:  # it opens after a mistake that is not recorded, and so shows how to recover
        mistake_m = np.append(rng.normal(0, rng.choice([0.012, 0.04]), 2), 0)
        for _ in range(rng.integers(15, 70)):
            robot.send_action(demonstrator.act(mistake_m))
    rows = []
    while len(rows) < 2 or not (robot.succeeded or len(rows) == MAX_STEPS):
        seen, action = robot.get_observation(), demonstrator.act(np.zeros(3))
        row = {"observation.state": [seen[name] for name in action], "action": list(action.values()), "task_index": 0}
        rows.append(row | {f"observation.images.{name}": {"bytes": _jpeg(seen[name])} for name in CAMERAS})
        robot.send_action(action)
    pq.write_table(pa.Table.from_pylist(rows), out / f"data/episode_{index:06d}.parquet")
    return len(rows), robot.succeeded


def write_metadata(out: Path, lengths: list[int]) -> None:
    """Writes `meta/`, in LeRobot's format v2.1."""
    motors = {"dtype": "float32", "shape": [6], "names": list(SimulatedSO101.action_features)}
    cameras = {f"observation.images.{name}": {"dtype": "image"} for name in CAMERAS}
    info = {
        "codebase_version": "v2.1",
        "robot_type": "so101_follower",
        "fps": FPS,
        "data_path": "data/episode_{episode_index:06d}.parquet",
        "features": {"observation.state": motors, "action": motors} | cameras,
    }
    episodes = [json.dumps({"episode_index": index, "length": length}) for index, length in enumerate(lengths)]
    (out / "meta").mkdir()
    (out / "meta/info.json").write_text(json.dumps(info))
    (out / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": TASK}))
    (out / "meta/episodes.jsonl").write_text("\n".join(episodes))


_robot = functools.cache(SimulatedSO101)


def _jpeg(image: np.ndarray) -> bytes:
    return simplejpeg.encode_jpeg(image, 95)


def _shortened(vector: np.ndarray, longest: float) -> np.ndarray:
    return vector * longest / max(longest, np.linalg.norm(vector))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mjcf", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--episodes", type=int, default=400)
    arguments = parser.parse_args()
    (arguments.out / "data").mkdir(parents=True)
    with multiprocessing.Pool() as pool:
        results = pool.map(functools.partial(record, arguments.mjcf, arguments.out), range(arguments.episodes))
    lengths, successes = zip(*results, strict=True)
    write_metadata(arguments.out, list(lengths))
    print(f"{sum(successes)} of {len(successes)} demonstrations succeed, in {np.mean(lengths) / FPS:.1f} s on average")
