"""Meta-World as a one-armed robot that follows tool poses. This runs in Meta-World's interpreter, without egolap."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import gymnasium
import numpy as np
from egolap_camera import PlainCamera
from egolap_offscreen import mujoco
from metaworld.env_dict import ALL_V3_ENVIRONMENTS
from metaworld.policies import ENV_POLICY_MAP

CAMERA = "corner4"  # `corner2`, already moved to where the published protocol puts it
IMAGE_SIZE = 128
# Meta-World simulates 80 steps a second. Counted so, a chunk's one second would be a whole episode.
STEPS_PER_SECOND = 30
DOWN = [1, 0, 0, 0, 1, 0]  # the hand's rotation, which never changes
TABLE_CENTRE = [0, 0.7, 0.1]

STEPS_PER_FRAME = 3  # of a demonstration
LONGEST_DEMONSTRATION = 300  # steps
ATTEMPTS = 50
FRAMES_AFTER_SUCCESS = 4  # or a policy would learn to stop on the very edge of success
NOISE, NOISE_MEMORY = 0.25, 0.8  # the largest σ of the noise on an expert's actions, and its correlation over a step
DEMONSTRATION_LAYOUTS = 1_000_000  # those from this seed on are kept for evaluation

warnings.filterwarnings("ignore", "Constant", module="metaworld")  # the experts' actions are clipped by design


class Stage:
    """A task's MuJoCo model and camera. They are slow to load and large, so all of its episodes share them."""

    def __init__(self, task: str) -> None:
        native = ALL_V3_ENVIRONMENTS[f"{task}-v3"]
        self.model = model = native().model
        self.camera = PlainCamera(model, CAMERA, IMAGE_SIZE)
        self.first_layout = self.layout()
        self.native = type(task, (native,), {"_initialize_simulation": lambda _: (model, mujoco.MjData(model))})

    def layout(self) -> tuple[np.ndarray, np.ndarray]:
        """Copies all that an episode changes in the model."""
        return self.model.body_pos.copy(), self.model.site_pos.copy()

    def arrange(self, layout: tuple[np.ndarray, np.ndarray]) -> None:
        """Puts an episode's layout back."""
        self.model.body_pos[:], self.model.site_pos[:] = layout


stage_of = functools.cache(Stage)


class MetaWorld(gymnasium.Env):
    """One task. An action is a pose to reach, like the state, and the episode ends at its first success.

    The hand trails the position that Meta-World commands. So a pose counts by its offset from the hand as it was last
    observed, and the command moves by that offset, at most a centimetre a step along each axis.

    In `training`, success is judged only when the policy looks, which makes a step three times as quick.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": STEPS_PER_SECOND}
    action_space = gymnasium.spaces.Box(-np.inf, np.inf, (10,))

    def __init__(
        self, task: str, instruction: str, render_mode: str = "rgb_array", training: bool = False, **_: Any
    ) -> None:
        self.render_mode, self.looking = render_mode, True
        self._task, self._instruction, self._training = task, instruction, training
        self._stage = stage_of(task)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        """Starts a new environment, since Meta-World's own reset remembers earlier episodes."""
        super().reset(seed=seed)
        self._stage.arrange(self._stage.first_layout)
        self.native = native = self._stage.native()
        native._set_task_called, native._partially_observable = True, False
        native._freeze_rand_vec, native.seeded_rand_vec = False, True
        del native.sawyer_observation_space  # a cached property, which would clip the goal to zero
        native.seed(int(self.np_random.integers(2**63)))
        self._true_state, _ = native.reset()
        self._layout = self._stage.layout()
        return self._observe(), {"privileged": self._privileged()}

    def step(self, action: np.ndarray) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        """Moves towards a pose. The reward is 1 on success."""
        motion = (action[:3] + self._lead - self._command) / self.native.action_scale
        success = self._act(np.append(motion, 1 - 2 * float(action[-1])), judge=self.looking or not self._training)
        truncated = self.native.curr_path_length >= self.native.max_path_length
        if not (self.looking or success or truncated):
            return {}, 0.0, False, False, {"success": False}
        info = {"success": success, "privileged": self._privileged()}
        return self._observe(), float(success), success, truncated, info

    def render(self) -> np.ndarray:
        """The camera's view. It is mounted upside down, so its image is turned by a half turn."""
        self._stage.arrange(self._layout)
        return self._stage.camera.render(self.native.data)[:, ::-1]

    def demonstrate(self, index: int) -> dict[str, Any]:
        """Records the scripted expert, a little disturbed so that it shows how to recover. A failure is tried anew."""
        for attempt in range(ATTEMPTS):
            rng = np.random.default_rng([index, attempt])
            self.reset(seed=int(rng.integers(DEMONSTRATION_LAYOUTS)))
            if rng.random() < 0.5:  # or the hand's position would tell a policy where things are
                stray = rng.uniform([-1, -0.7, -0.3], [1, 0.5, 0.7])
                for step in range(12):
                    self._act(np.append(stray * (step < 8), -1))
            recording, success = self.record(rng, NOISE * rng.random() / (1 + attempt), LONGEST_DEMONSTRATION)
            if success:
                return recording
        raise RuntimeError(f"the expert failed on {ATTEMPTS} layouts in a row")

    def record(self, rng: np.random.Generator, noise: float, max_steps: int) -> tuple[dict[str, Any], bool]:
        """Runs the expert from here. Returns its images, states and commanded poses, and whether it succeeded."""
        images: list[np.ndarray] = []
        states, commands = [], []
        drift, gripper, success, frames = np.zeros(3), 1.0, False, max_steps // STEPS_PER_FRAME
        while len(images) <= frames:
            for _ in range(STEPS_PER_FRAME if images else 0):
                motion, gripper = self.expert()
                drift = NOISE_MEMORY * drift + rng.normal(0, noise * (1 - NOISE_MEMORY**2) ** 0.5, 3)
                if self._act(np.append(motion + drift, 1 - 2 * gripper)) and not success:
                    success, frames = True, len(images) + FRAMES_AFTER_SUCCESS
            images.append(self.render())
            states.append(self._state())
            commands.append([*self._command, *DOWN, gripper])
        recording = {"images": {"base": np.array(images)}, "states": np.array(states), "commands": np.array(commands)}
        return recording | {"instruction": self._instruction, "fps": STEPS_PER_SECOND / STEPS_PER_FRAME}, success

    def expert(self) -> tuple[np.ndarray, float]:
        """The scripted expert's motion in Meta-World's units, and its gripper from 0 (closed hard) to 1 (open).

        Some experts hold the gripper open with an effort of 0, though 0.04 closes it. No policy could copy that.
        """
        action = ENV_POLICY_MAP[f"{self._task}-v3"]().get_action(self._true_state.copy()).astype(float).clip(-1, 1)
        return action[:3], (1 - action[3]) / 2 if action[3] > 0 else 1.0

    @property
    def _command(self) -> np.ndarray:
        return self.native.data.mocap_pos[0].copy()

    def _act(self, action: np.ndarray, judge: bool = True) -> bool:
        """Takes one of Meta-World's own actions, and returns whether the task is done."""
        native, action = self.native, action.clip(-1, 1)
        self._stage.arrange(self._layout)
        if judge:
            self._true_state, *_, info = native.step(action)
            return bool(info["success"])
        native.set_xyz_action(action[:3])
        native.do_simulation([action[3], -action[3]], native.frame_skip)
        native.curr_path_length += 1
        return False

    def _state(self) -> np.ndarray:
        return np.array([*self._true_state[:3], *DOWN, self._true_state[3]], np.float32)

    def _observe(self) -> dict[str, Any]:
        self._lead = self._command - self._true_state[:3]
        return {"instruction": self._instruction, "images": {"base": self.render()}, "state": self._state()}

    def _privileged(self) -> np.ndarray:
        """The true state for a critic, at about unit size. Each offset is given both coarsely and finely."""
        hand, gripper, thing, rotation, other = np.split(self._true_state[:14], [3, 4, 7, 11])
        goal = self._true_state[-3:]
        places = np.array([hand, thing, other if other.any() else thing, goal]) - TABLE_CENTRE
        offsets = np.array([thing - hand, goal - thing])
        parts = 5 * places, 10 * offsets, np.tanh(30 * offsets), 20 * (self._command - hand), 4 * gripper - 2, rotation
        return np.concatenate(parts, axis=None)


gymnasium.register("metaworld-v0", f"{__name__}:MetaWorld")
