"""The Gymnasium environment: seeded layouts, contact physics, and success judged from the simulator's state."""

import string
from typing import Any

import gymnasium
import mujoco
import numpy as np
from gymnasium import spaces
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from egolap.config.model import ARM_STATE, STATE_SIZE
from egolap.data.episode import CAMERAS, Poses
from egolap.sim import camera, looks, scene
from egolap.sim.scene import FINGER_TRAVEL, FPS, SUBSTEPS
from egolap.sim.tasks import COLOURS, PLACES, TASKS, THINGS

IMAGE_SIZE, VIDEO_SIZE = 48, 160
HOME = np.array([[0.3, 0.25, 0.17], [0.3, -0.25, 0.17]])
BASE_CAMERA_M = np.array([0.02, 0, 0.62])
LOW, HIGH = np.array([0.1, -0.45, 0.013]), np.array([0.65, 0.45, 0.4])  # where a tool can be sent
FASTEST = np.array([0.6, 0.6, 0.6, 3.0])  # m/s and rad/s
LIFTED = 0.08  # metres above the table, for a pick
HELD_STEPS = 3  # for which success must last
Vector = Float[np.ndarray, " 3"]


class Tabletop(gymnasium.Env):
    """An action is the state to reach by the next step. A gripper that is sent below one half squeezes."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": FPS}

    def __init__(
        self, task: str, embodiment: str = "robot", render_mode: str | None = None, look: str = looks.STANDARD
    ) -> None:
        self._look_names = looks.select(look)
        self._look_rng = np.random.default_rng()
        self.task, self.embodiment, self.render_mode = TASKS[task], embodiment, render_mode
        self.looking = True  # while it is false, observations repeat the last images
        self._model = scene.build(self.task, embodiment)
        self._data, self._cameras = mujoco.MjData(self._model), CAMERAS if embodiment == "robot" else CAMERAS[:1]
        self.halves = np.array([THINGS[name].half for name in self.task.things])
        low, high = (np.tile([*end, *[sign] * 6, max(sign, 0)], 2) for end, sign in ((LOW, -1), (HIGH, 1)))
        self.action_space = spaces.Box(low.astype(np.float32), high.astype(np.float32))
        image = spaces.Box(0, 255, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
        self.observation_space = spaces.Dict(
            images=spaces.Dict(dict.fromkeys(self._cameras, image)),
            state=spaces.Box(-1, 1, (STATE_SIZE,)),
            instruction=spaces.Text(100, charset=string.ascii_lowercase + " "),
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._choose_look(seed)
        rng, data = self.np_random, self._data
        mujoco.mj_resetData(self._model, data)
        self.colours = rng.permutation(list(COLOURS))[: len(self.halves)].tolist()
        self.instruction = self.task.words.format(*self.colours)
        for index, (spot, half) in enumerate(zip(self._spots(), self.halves, strict=True)):
            self._model.geom(f"thing{index}").rgba[:3], yaw = COLOURS[self.colours[index]], rng.uniform(-0.3, 0.3)
            data.qpos[12 + 7 * index :][:7] = [*spot, half[2], np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)]
        rise = PLACES[self.task.place].half[2] if self.task.place else 0
        data.mocap_pos[1] = [rng.uniform(0.3, 0.44), rng.uniform(-0.03, 0.03), rise]
        data.qpos[:12] = np.hstack(
            [HOME + rng.uniform(-0.03, 0.03, (2, 3)), [[0, FINGER_TRAVEL, FINGER_TRAVEL]] * 2]
        ).ravel()
        self._sway = rng.uniform([[0.1], [0.0]], [[0.4], [2 * np.pi]], (2, 6))  # of a head: hertz and phases
        self._steps, self._held, self._stages = 0, 0, np.zeros(len(self.task.goals))
        self._pose_head()
        self.sides = [int(position[1] < 0) for position in self.things[:, :3]]  # the arm that is nearer to each
        self._views: dict[str, camera.View] = {}
        return self.observe(), {"success": False, "progress": 0.0}

    def step(self, action: Float[np.ndarray, " 20"]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        targets = np.asarray(action, float).reshape(2, ARM_STATE)
        goals = np.column_stack([targets[:, :3].clip(LOW, HIGH), np.arctan2(targets[:, 4], targets[:, 3])])
        fingers = FINGER_TRAVEL * np.where(targets[:, 9:] < 0.5, 0, targets[:, 9:].clip(0, 1))
        speeds = ((goals - self.arms[:, :4]) * FPS).clip(-FASTEST, FASTEST)
        self._data.ctrl[:] = np.hstack([speeds, fingers, fingers]).ravel()
        mujoco.mj_step(self._model, self._data, SUBSTEPS)
        self._steps += 1
        self._pose_head()
        stages = [self.stage(index) for index in range(len(self.task.goals))]
        self._stages, self._held = np.maximum(self._stages, stages), (self._held + 1) * (min(stages) == 1)
        success = bool(self._held >= HELD_STEPS)
        info = {"success": success, "progress": 1.0 if success else float(self._stages.clip(0, 0.9).mean())}
        return self.observe(), float(success), success, not success and self._steps >= self.task.steps, info

    def render(self) -> Any:
        return camera.render(self._model, self._data, "base", VIDEO_SIZE, self.look).image if self.render_mode else None

    @property
    def arms(self) -> Float[np.ndarray, "2 5"]:
        """Position, yaw and opening. Fingers around any of the things are under half open."""
        joints = self._data.qpos[:12].reshape(2, 6)
        return np.column_stack([joints[:, :4], (joints[:, 4:].sum(1) / (2 * FINGER_TRAVEL)).clip(0, 1)])

    @property
    def things(self) -> Float[np.ndarray, "N 4"]:
        """Position and yaw."""
        *position, w, x, y, z = self._data.qpos[12:].reshape(-1, 7).T
        return np.column_stack([*position, np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))])

    @property
    def head(self) -> Poses:
        return Poses(self._data.mocap_pos[0].copy(), self._data.xmat[1].reshape(3, 3).copy())

    def holds(self, arm: int, index: int) -> bool:
        tool = self.arms[arm]
        return bool(0.2 < tool[4] < 0.55 and np.linalg.norm(tool[:3] - self.things[index, :3]) < 0.045)

    def rest(self, index: int) -> tuple[Vector, float] | None:
        """Where a thing's centre belongs, and how far to the side it may be."""
        goal, rise = self.task.goals[index], np.array([0, 0, self.halves[index, 2]])
        if isinstance(goal, int):
            return self.things[goal, :3] + rise + [0, 0, self.halves[goal, 2]], 0.025
        if goal is None:
            return None
        return self._data.mocap_pos[1] + rise + [0, 0, PLACES[goal].half[2]], PLACES[goal].half[0] - 0.005

    def stage(self, index: int) -> float:
        """A third each for reaching a thing, for carrying it, and for having it where it belongs."""
        thing, held, rest = self.things[index, :3], self.holds(0, index) or self.holds(1, index), self.rest(index)
        height = thing[2] - self.halves[index, 2]
        if rest is None and held and height > LIFTED:
            return 1
        if rest and not held and np.abs(thing - rest[0])[:2].max() < rest[1] and abs(thing - rest[0])[2] < 0.01:
            return 1
        return 2 / 3 if held and height > 0.02 else (np.linalg.norm(self.arms[:, :3] - thing, axis=1).min() < 0.05) / 3

    def _choose_look(self, seed: int | None) -> None:
        """Draws the episode's look, from a random stream of its own so that the layout is the same in every look."""
        if seed is not None:
            self._look_rng = np.random.default_rng([seed, 3])  # demonstrations draw from streams 1 and 2
        name = self._look_names[self._look_rng.integers(len(self._look_names))]
        self.look = looks.LOOKS[name]
        scene.apply_look(self._model, self.look)

    def _spots(self) -> list[tuple[float, float]]:
        """The first two things are on opposite sides if each has a goal. Things on one side are a gripper apart."""
        rng, count = self.np_random, len(self.halves)
        if count > len(self.task.goals):
            cells = [(0.29 + 0.14 * (cell // 2) + rng.uniform(-0.02, 0.02), cell % 2) for cell in rng.permutation(4)]
        else:
            cells = [(rng.uniform(0.28, 0.45), side) for side in rng.permutation(2)]
        return [(x, (1 - 2 * side) * rng.uniform(0.17, 0.28)) for x, side in cells[:count]]

    def _pose_head(self) -> None:
        """The robot's base camera is fixed. A person's sways."""
        sway = np.sin(2 * np.pi * self._sway[0] * self._steps / FPS + self._sway[1]) * (self.embodiment == "hand")
        self._data.mocap_pos[0] = BASE_CAMERA_M + self.look.base_offset_m + 0.04 * sway[:3]
        if self._steps == 0 or sway.any():
            self._data.mocap_quat[0] = Rotation.from_euler("xyz", [0, 1.08, 0] + 0.12 * sway[3:]).as_quat(
                scalar_first=True
            )
        mujoco.mj_kinematics(self._model, self._data)
        mujoco.mj_camlight(self._model, self._data)

    def observe(self) -> dict[str, Any]:
        if self.looking or not self._views:
            self._views = {
                name: camera.render(self._model, self._data, name, IMAGE_SIZE, self.look) for name in self._cameras
            }
        images = {name: view.image for name, view in self._views.items()}
        return {"images": images, "state": as_state(self.arms), "instruction": self.instruction}

    def boxes(self) -> list[tuple[str, Float[np.ndarray, "2 2"]]]:
        """What the last base image shows of each thing, and of the place."""
        things = enumerate(zip(self.colours, self.task.things, strict=True))
        names = {f"thing{index}": " ".join(words) for index, words in things}
        names |= {"place": self.task.place} if self.task.place else {}
        shown = ((name, self._views["base"].geoms == self._model.geom(geom).id) for geom, name in names.items())
        return [(name, camera.box(pixels)) for name, pixels in shown if pixels.any()]


def as_state(arms: Float[np.ndarray, "2 5"]) -> Float[np.ndarray, " 20"]:
    cos, sin, zero = np.cos(arms[:, 3]), np.sin(arms[:, 3]), np.zeros(2)
    return np.column_stack([arms[:, :3], cos, sin, zero, -sin, cos, zero, arms[:, 4]]).ravel().astype(np.float32)


for _name in TASKS:
    gymnasium.register(f"{_name}-v0", f"{__name__}:Tabletop", kwargs={"task": _name})
