"""LIBERO, in the terms of the client that an imported model was made for. This runs in LIBERO's interpreter."""

from __future__ import annotations

import os
import pickle
import re
import runpy
import sys
import zipfile
from pathlib import Path
from typing import Any

import egolap_offscreen
import gymnasium
import numpy as np
from scipy.spatial.transform import Rotation

os.environ["LIBERO_CONFIG_PATH"] = sys.prefix  # or it would write to, and obey, another install's ~/.libero
import libero.libero
from libero.libero.envs import OffScreenRenderEnv

ROOT = Path(libero.libero.__file__).parent
CAMERAS = {"base": "agentview", "left_wrist": "robot0_eye_in_hand"}
IMAGE_SIZE = 256
FIXED_STARTS = range(1_000_000, 2_000_000)  # the seeds of `eval`; any other gets a new layout
SETTLING_STEPS = 10  # objects start in the air
IDLE = [0, 0, 0, 0, 0, 0, -1]
FINGER_TRAVEL_M = 0.04


class Libero(gymnasium.Env):
    """One task. An action is the controller's own: a translation, a rotation vector and the gripper.

    `client` is `openpi` or `lap`. They differ in the state, the gripper's sign and the frame that the prompt names.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}
    action_space = gymnasium.spaces.Box(-1, 1, (7,))

    def __init__(
        self, suite: str, index: int, max_steps: int, client: str, render_mode: str = "rgb_array", **_: Any
    ) -> None:
        self.render_mode, self.looking = render_mode, True
        self._max_steps, self._client = max_steps, client
        egolap_offscreen.context(IMAGE_SIZE)
        if not Path(libero.libero.get_assets_path(), "scenes").exists():
            raise gymnasium.error.DependencyNotInstalled(
                f"LIBERO could not download its meshes from Hugging Face; put its `assets` folder in {ROOT}"
            )
        # Read as files, since LIBERO's own reader imports PyTorch.
        name = runpy.run_path(str(ROOT / "benchmark/libero_suite_task_map.py"))["libero_task_map"][suite][index]
        with zipfile.ZipFile(ROOT / "init_files" / suite / f"{name}.pruned_init") as archive:
            self._starts = pickle.loads(archive.read("archive/data.pkl"))
        self._instruction = re.sub(r".*SCENE\d+_", "", name).replace("_", " ")
        task = str(ROOT / "bddl_files" / suite / f"{name}.bddl")
        self.native = OffScreenRenderEnv(bddl_file_name=task, use_camera_obs=False, hard_reset=False)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        """Starts an episode, and lets the objects settle."""
        super().reset(seed=seed)
        self.native.seed(int(self.np_random.integers(2**32)))
        self.native.reset()
        if seed is not None and seed in FIXED_STARTS:
            self.native.set_init_state(self._starts[(seed - FIXED_STARTS.start) % len(self._starts)])
        for _ in range(SETTLING_STEPS):
            sensed, *_ = self.native.step(IDLE)
        self._steps = 0
        return self._observe(sensed), {"privileged": _privileged(sensed)}

    def step(self, action: np.ndarray) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        """Takes one action. The reward is 1 on success, which ends the episode."""
        gripper = np.sign(1 - 2 * action[6]) if self._client == "lap" else action[6]  # LAP's 1 is open, and LIBERO's -1
        sensed, *_ = self.native.step([*action[:6], gripper])
        self._steps += 1
        success, truncated = bool(self.native.check_success()), self._steps >= self._max_steps
        observation = self._observe(sensed) if self.looking or success or truncated else {}
        return observation, float(success), success, truncated, {"success": success, "privileged": _privileged(sensed)}

    def render(self) -> np.ndarray:
        """The base camera's view."""
        return self._image(CAMERAS["base"])

    def close(self) -> None:
        """Frees the simulator."""
        self._make_current()
        self.native.close()

    def _make_current(self) -> None:
        """Each environment has an OpenGL context of its own, and robosuite assumes that there is only one."""
        self.native.sim._render_context_offscreen.gl_ctx.make_current()

    def _image(self, camera: str) -> np.ndarray:
        """A camera's image, turned by a half turn as the demonstrations are."""
        self._make_current()
        return self.native.sim.render(camera_name=camera, width=IMAGE_SIZE, height=IMAGE_SIZE)[::-1, ::-1]

    def _observe(self, sensed: dict[str, np.ndarray]) -> dict[str, Any]:
        position, quaternion, fingers = (sensed[f"robot0_{key}"] for key in ("eef_pos", "eef_quat", "gripper_qpos"))
        seen = {"instruction": self._instruction, "images": {key: self._image(name) for key, name in CAMERAS.items()}}
        if self._client == "lap":
            columns = Rotation.from_quat(quaternion).as_matrix().T[:2].ravel()
            opening = np.clip(fingers[:1] / FINGER_TRAVEL_M, 0, 1)
            return seen | {"state": np.concatenate([position, columns, opening]), "action_frame": "tool"}
        return seen | {"state": np.concatenate([position, _rotation_vector(quaternion), fingers])}


def _rotation_vector(quaternion: np.ndarray) -> np.ndarray:
    """Converts (x, y, z, w), keeping its sign. The gripper is at about a half turn, where SciPy's vector would flip."""
    sine = np.linalg.norm(quaternion[:3])
    return quaternion[:3] * 2 * np.arctan2(sine, quaternion[3]) / max(sine, 1e-12)


def _privileged(sensed: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([sensed["robot0_proprio-state"], sensed["object-state"]])


gymnasium.register("libero-v0", f"{__name__}:Libero")
