"""The Gymnasium environment: seeded layouts, contact physics, and success judged from the simulator's state."""

import string
from typing import Any, NamedTuple

import gymnasium
import mujoco
import numpy as np
from gymnasium import spaces
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from egolap.config.model import ARM_STATE, STATE_SIZE
from egolap.data.episode import CAMERAS, Poses
from egolap.sim import camera, looks, scene
from egolap.sim.scene import ARM_JOINTS, FINGER_TRAVEL, FPS, HEAD_BODY, HEAD_MOCAP, PLACE_MOCAP, SUBSTEPS
from egolap.sim.tasks import COLOURS, PLACES, TASKS, THINGS

IMAGE_SIZE, VIDEO_SIZE = 48, 160
HOME = np.array([[0.3, 0.25, 0.17], [0.3, -0.25, 0.17]])
LOW, HIGH = np.array([0.1, -0.45, 0.013]), np.array([0.65, 0.45, 0.4])  # where a tool can be sent
MAX_SPEED = np.array([0.6, 0.6, 0.6, 3.0])  # m/s and rad/s
BASE_CAMERA_M = np.array([0.02, 0, 0.62])
BASE_CAMERA_RAD = np.array([0, 1.08, 0])  # roll, pitch and yaw
SWAY_M, SWAY_RAD = 0.04, 0.12  # the amplitudes of a person's head
LIFTED_M = 0.08  # above the table, for a pick
SUCCESS_STEPS = 3  # for which success must last


class Destination(NamedTuple):
    """Where a thing's centre belongs, and how far to the side of that it may be."""

    position: Float[np.ndarray, " 3"]
    tolerance_m: float


class Tabletop(gymnasium.Env):
    """One task of the suite, for the `robot` or for a person's `hand`, in one look or in the `seen` ones.

    An action is the state to reach by the next step. A gripper that is sent below one half squeezes.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": FPS}
    # Read from the simulator once a step. Fingers around any of the things are under half open.
    arms: Float[np.ndarray, "2 5"]  # position, yaw and opening
    things: Float[np.ndarray, "N 4"]  # position and yaw

    def __init__(
        self, task: str, embodiment: str = "robot", render_mode: str | None = None, look: str = looks.STANDARD
    ) -> None:
        self.task = TASKS[task]
        self.embodiment = embodiment
        self.render_mode = render_mode
        self.looking = True  # while it is false, observations repeat the last images
        self.half_sizes = np.array([THINGS[name].half_size for name in self.task.things])
        self._look_names = looks.select(look)
        self._look_rng = np.random.default_rng()
        self._model = scene.build(self.task, embodiment)
        self._data = mujoco.MjData(self._model)
        self._cameras = CAMERAS if embodiment == "robot" else CAMERAS[:1]

        low = np.tile([*LOW, *[-1] * 6, 0], 2)  # each arm's position, 6-D rotation and opening
        high = np.tile([*HIGH, *[1] * 6, 1], 2)
        self.action_space = spaces.Box(low.astype(np.float32), high.astype(np.float32))
        image = spaces.Box(0, 255, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
        self.observation_space = spaces.Dict(
            images=spaces.Dict(dict.fromkeys(self._cameras, image)),
            state=spaces.Box(-1, 1, (STATE_SIZE,)),
            instruction=spaces.Text(100, charset=string.ascii_lowercase + " "),
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Starts an episode. The seed decides its layout, its colours and, among several looks, its look."""
        super().reset(seed=seed)
        mujoco.mj_resetData(self._model, self._data)
        self._choose_look(seed)
        self._draw_layout()
        self._steps = 0
        self._steps_at_goal = 0
        self._best_stages = np.zeros(len(self.task.goals))
        self._views: dict[str, camera.View] = {}
        self._pose_head()
        self._update_kinematics()
        self.instruction = self.task.instruction.format(*self.colours)
        self.nearer_arms = [int(y < 0) for y in self.things[:, 1]]  # for each thing: 0 is left, and 1 right
        stages = [self.stage(index) for index in range(len(self.task.goals))]
        return self.observe(), {"success": False, "progress": 0.0, "privileged": self._privileged(stages)}

    def step(self, action: Float[np.ndarray, " 20"]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Moves both arms towards `action` for one step. The reward is 1 on success, which ends the episode."""
        self._data.ctrl[:] = self._controls(action)
        mujoco.mj_step(self._model, self._data, SUBSTEPS)
        self._steps += 1
        if self.embodiment == "hand":
            self._pose_head()
        self._update_kinematics()

        stages = [self.stage(index) for index in range(len(self.task.goals))]
        self._best_stages = np.maximum(self._best_stages, stages)
        self._steps_at_goal = self._steps_at_goal + 1 if min(stages) == 1 else 0
        success = self._steps_at_goal >= SUCCESS_STEPS
        truncated = not success and self._steps >= self.task.max_steps
        progress = 1.0 if success else float(self._best_stages.clip(0, 0.9).mean())
        info: dict[str, Any] = {"success": success, "progress": progress}
        if self.looking or success or truncated:
            info["privileged"] = self._privileged(stages)
        return self.observe(), float(success), success, truncated, info

    def render(self) -> Any:
        """Renders the base camera at the size of a video's frame."""
        if not self.render_mode:
            return None
        return camera.render(self._model, self._data, "base", VIDEO_SIZE, self.look).image

    def observe(self) -> dict[str, Any]:
        """Builds the present observation. It renders new images only while `looking`."""
        if self.looking or not self._views:
            for name in self._cameras:
                self._views[name] = camera.render(self._model, self._data, name, IMAGE_SIZE, self.look)
        images = {name: view.image for name, view in self._views.items()}
        return {"images": images, "state": as_state(self.arms), "instruction": self.instruction}

    def boxes(self) -> list[tuple[str, Float[np.ndarray, "2 2"]]]:
        """Lists a label and a bounding box for each thing, and the place, that the last base image shows."""
        labels = {f"thing{index}": f"{self.colours[index]} {thing}" for index, thing in enumerate(self.task.things)}
        if self.task.place:
            labels["place"] = self.task.place
        boxes = []
        for geom, label in labels.items():
            mask = self._views["base"].geoms == self._model.geom(geom).id
            if mask.any():
                boxes.append((label, camera.bounding_box(mask)))
        return boxes

    @property
    def head(self) -> Poses:
        """The base camera's pose."""
        return Poses(self._data.mocap_pos[HEAD_MOCAP].copy(), self._data.xmat[HEAD_BODY].reshape(3, 3).copy())

    def holds(self, arm: int, index: int) -> bool:
        """Tells whether an arm's fingers have closed on thing `index`."""
        tool = self.arms[arm]
        return bool(0.2 < tool[4] < 0.55 and np.linalg.norm(tool[:3] - self.things[index, :3]) < 0.045)

    def destination(self, index: int) -> Destination | None:
        """Finds where thing `index` must come to rest. One that is only to be lifted has no destination."""
        goal = self.task.goals[index]
        if goal is None:
            return None
        if isinstance(goal, int):
            support, support_half_height = self.things[goal, :3], self.half_sizes[goal, 2]
            tolerance_m = 0.025
        else:
            support, support_half_height = self._data.mocap_pos[PLACE_MOCAP], PLACES[goal].half_size[2]
            tolerance_m = PLACES[goal].half_size[0] - 0.005
        height = support[2] + self.half_sizes[index, 2] + support_half_height
        return Destination(np.array([support[0], support[1], height]), tolerance_m)

    def stage(self, index: int) -> float:
        """Scores thing `index`: 1/3 when a gripper is at it, 2/3 when it is carried, and 1 when it is at its goal."""
        position = self.things[index, :3]
        height = position[2] - self.half_sizes[index, 2]
        held = self.holds(0, index) or self.holds(1, index)
        destination = self.destination(index)
        if destination is None:
            at_goal = held and height > LIFTED_M
        else:
            error = np.abs(position - destination.position)
            at_goal = not held and error[:2].max() < destination.tolerance_m and error[2] < 0.01
        if at_goal:
            return 1
        if held and height > 0.02:
            return 2 / 3
        distance = np.linalg.norm(self.arms[:, :3] - position, axis=1).min()
        return 1 / 3 if distance < 0.05 else 0

    def _privileged(self, stages: list[float]) -> Float[np.ndarray, " features"]:
        """Describes the true state for a critic, in numbers of about unit size. A policy never sees it.

        It is mostly about the first thing that is not yet at its goal. That one's offsets come at two scales, since
        both centimetres and decimetres matter.
        """
        index = next((index for index, stage in enumerate(stages) if stage < 1), len(stages) - 1)
        (x, y, z, yaw), offsets = self.things[index], self._offsets(index)
        nearness = 2 * np.exp(-np.linalg.norm(offsets, axis=1) / 0.04)
        heights, yaws, openings = self.arms[:, 2:].T
        arms = [10 * heights - 1, np.sin(4 * (yaw - yaws)), yaws, 3 * openings - 2]
        thing = [self.holds(0, index), self.holds(1, index), 10 * x - 3.5, 4 * y, 15 * z]
        order = [stages[index], index, len(stages) - 1 - index]
        scales = [5 * offsets.ravel(), np.tanh(offsets.ravel() / 0.03), nearness]
        other = self._offsets(1 - index).ravel() if len(stages) > 1 else np.zeros(9)
        return np.concatenate([*scales, *arms, thing, order, 5 * other[:6], np.tanh(other[6:] / 0.05)])

    def _offsets(self, index: int) -> Float[np.ndarray, "3 3"]:
        """From each gripper to thing `index`, and from there to its destination if it has one."""
        position, destination = self.things[index, :3], self.destination(index)
        return np.vstack([position - self.arms[:, :3], destination.position - position if destination else [0, 0, 0]])

    @property
    def _arm_joints(self) -> Float[np.ndarray, "2 6"]:
        """A writable view of each arm's x, y, z, yaw and two fingers."""
        return self._data.qpos[: 2 * ARM_JOINTS].reshape(2, ARM_JOINTS)

    @property
    def _thing_joints(self) -> Float[np.ndarray, "N 7"]:
        """A writable view of each thing's position and quaternion."""
        return self._data.qpos[2 * ARM_JOINTS :].reshape(-1, 7)

    def _controls(self, action: Float[np.ndarray, " 20"]) -> Float[np.ndarray, " 12"]:
        """Turns an action into each arm's four joint speeds and two finger positions."""
        targets = np.asarray(action, float).reshape(2, ARM_STATE)
        yaws = np.arctan2(targets[:, 4], targets[:, 3])
        poses = np.column_stack([targets[:, :3].clip(LOW, HIGH), yaws])
        speeds = ((poses - self.arms[:, :4]) * FPS).clip(-MAX_SPEED, MAX_SPEED)
        openings = targets[:, 9:]
        fingers = FINGER_TRAVEL * np.where(openings < 0.5, 0, openings.clip(0, 1))
        return np.hstack([speeds, fingers, fingers]).ravel()

    def _choose_look(self, seed: int | None) -> None:
        """Draws the episode's look, from a random stream of its own so that the layout is the same in every look."""
        if seed is not None:
            self._look_rng = np.random.default_rng([seed, 3])  # demonstrations draw from streams 1 and 2
        name = self._look_names[self._look_rng.integers(len(self._look_names))]
        self.look = looks.LOOKS[name]
        scene.apply_look(self._model, self.look)

    def _draw_layout(self) -> None:
        """Paints and places the things, and then places the place and the arms."""
        rng = self.np_random
        self.colours = rng.permutation(list(COLOURS))[: len(self.task.things)].tolist()
        for index, (x, y) in enumerate(self._draw_spots()):
            yaw = rng.uniform(-0.3, 0.3)
            self._thing_joints[index] = [x, y, self.half_sizes[index, 2], np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)]
            self._model.geom(f"thing{index}").rgba[:3] = COLOURS[self.colours[index]]
        place_height = PLACES[self.task.place].half_size[2] if self.task.place else 0
        self._data.mocap_pos[PLACE_MOCAP] = [rng.uniform(0.3, 0.44), rng.uniform(-0.03, 0.03), place_height]
        self._arm_joints[:, :3] = HOME + rng.uniform(-0.03, 0.03, (2, 3))
        self._arm_joints[:, 4:] = FINGER_TRAVEL
        self._sway_hz = rng.uniform(0.1, 0.4, 6)
        self._sway_phase = rng.uniform(0, 2 * np.pi, 6)

    def _draw_spots(self) -> list[tuple[float, float]]:
        """Draws each thing's x and y. Two things that both have a goal are on opposite sides of the table."""
        rng = self.np_random
        count = len(self.task.things)
        if count > len(self.task.goals):
            # With distractors, each takes a cell of a 2 × 2 grid, so that a gripper fits between them.
            cells = [divmod(cell, 2) for cell in rng.permutation(4)]
            slots = [(0.29 + 0.14 * row + rng.uniform(-0.02, 0.02), side) for row, side in cells]
        else:
            slots = [(rng.uniform(0.28, 0.45), side) for side in rng.permutation(2)]
        return [(x, (-1 if side else 1) * rng.uniform(0.17, 0.28)) for x, side in slots[:count]]

    def _pose_head(self) -> None:
        """Puts the base camera on its mount. The robot's is fixed there, and a person's sways about it."""
        sway = np.zeros(6)
        if self.embodiment == "hand":
            sway = np.sin(2 * np.pi * self._sway_hz * self._steps / FPS + self._sway_phase)
        rotation = Rotation.from_euler("xyz", BASE_CAMERA_RAD + SWAY_RAD * sway[3:])
        self._data.mocap_pos[HEAD_MOCAP] = BASE_CAMERA_M + self.look.base_offset_m + SWAY_M * sway[:3]
        self._data.mocap_quat[HEAD_MOCAP] = rotation.as_quat(scalar_first=True)

    def _update_kinematics(self) -> None:
        """Brings geoms, cameras, `arms` and `things` up to date with the joints."""
        mujoco.mj_kinematics(self._model, self._data)
        mujoco.mj_camlight(self._model, self._data)

        arm_joints = self._arm_joints
        opening = arm_joints[:, 4:].sum(1) / (2 * FINGER_TRAVEL)
        self.arms = np.column_stack([arm_joints[:, :4], opening.clip(0, 1)])
        thing_joints = self._thing_joints
        w, x, y, z = thing_joints[:, 3:].T
        yaw = np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
        self.things = np.column_stack([thing_joints[:, :3], yaw])


def as_state(arms: Float[np.ndarray, "2 5"]) -> Float[np.ndarray, " 20"]:
    """Converts each arm's position, yaw and opening to the policy's state, whose rotations are 6-D."""
    state = []
    for x, y, z, yaw, opening in arms.tolist():
        cos, sin = np.cos(yaw), np.sin(yaw)
        state += [x, y, z, cos, sin, 0, -sin, cos, 0, opening]
    return np.array(state, np.float32)


for _name in TASKS:
    gymnasium.register(f"{_name}-v0", f"{__name__}:Tabletop", kwargs={"task": _name})
