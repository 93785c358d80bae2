"""Two Cartesian arms, a block and a plate, with contact physics. Cameras are ray cast."""

import mujoco
import numpy as np
from jaxtyping import Float, UInt8
from scipy.spatial.transform import Rotation

from egolap.data.episode import CAMERAS, Camera

FPS = 10
IMAGE_SIZE = 48
SUBSTEPS = 25
FINGER_TRAVEL = 0.04
BLOCK_HALF = 0.022
ARMS = ("left", "right")
COLOURS = {"red": (0.9, 0.1, 0.1), "green": (0.1, 0.8, 0.2), "blue": (0.15, 0.3, 0.95)}
LIGHT = np.array([-0.3, 0.2, 0.93])

_ARM = """
<body name="{arm}" gravcomp="1">
  <joint name="{arm}_x" type="slide" axis="1 0 0"/> <joint name="{arm}_y" type="slide" axis="0 1 0"/>
  <joint name="{arm}_z" type="slide" axis="0 0 1"/> <joint name="{arm}_yaw" axis="0 0 1" armature="0.01"/>
  <geom type="box" pos="0 0 0.065" size="0.015 0.05 0.01" mass="1" rgba="0.25 0.25 0.3 1"/>
  <geom type="capsule" fromto="0 0 0.08 0 0 0.2" size="0.015" mass="0.1" rgba="0.4 0.4 0.45 1"/>
  <camera name="{arm}_wrist" pos="0.03 0 0.11" xyaxes="0 -1 0 1 0 0" fovy="110"/>
  <body gravcomp="1">
    <joint name="{arm}_a" type="slide" axis="0 1 0" armature="0.5"/>
    <geom type="box" pos="0 0.004 0.022" size="0.012 0.004 0.034" friction="2" condim="4" rgba="0.1 0.1 0.1 1"/>
  </body>
  <body gravcomp="1">
    <joint name="{arm}_b" type="slide" axis="0 -1 0" armature="0.5"/>
    <geom type="box" pos="0 -0.004 0.022" size="0.012 0.004 0.034" friction="2" condim="4" rgba="0.1 0.1 0.1 1"/>
  </body>
</body>"""
_GAINS = {"x": 800, "y": 800, "z": 800, "yaw": 10, "a": 300, "b": 300}
_SCENE = f"""
<mujoco>
  <option timestep="{1 / (FPS * SUBSTEPS)}" integrator="implicitfast" cone="elliptic" impratio="10"/>
  <worldbody>
    <geom type="plane" size="2 2 0.1" rgba="0.6 0.5 0.38 1"/>
    <camera name="base" pos="0.02 0 0.62" xyaxes="0 -1 0 0.88 0 0.47" fovy="62"/>
    {"".join(_ARM.format(arm=arm) for arm in ARMS)}
    <body name="block">
      <freejoint/> <geom name="block" type="box" size="{BLOCK_HALF} {BLOCK_HALF} {BLOCK_HALF}" mass="0.05"/>
    </body>
    <body name="plate" mocap="true"><geom type="cylinder" size="0.06 0.003" rgba="1 1 1 1"/></body>
  </worldbody>
  <actuator>
    {"".join(f'<position joint="{a}_{j}" kp="{kp}" dampratio="1"/>' for a in ARMS for j, kp in _GAINS.items())}
  </actuator>
</mujoco>"""

# One row an arm: x, y, z in metres, yaw in radians, and the gripper from 0 (closed) to 1 (open).
Command = Float[np.ndarray, "2 5"]


class Tabletop:
    def __init__(self, rng: np.random.Generator) -> None:
        self._model = mujoco.MjModel.from_xml_string(_SCENE)
        self._data = mujoco.MjData(self._model)
        self.colour = str(rng.choice(list(COLOURS)))
        self._model.geom("block").rgba[:3] = COLOURS[self.colour]
        side, yaw = rng.choice([1, -1]), rng.uniform(-0.6, 0.6)
        block = [rng.uniform(0.28, 0.45), side * rng.uniform(0.13, 0.24), BLOCK_HALF]
        self._data.qpos[12:] = [*block, np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)]
        self._data.mocap_pos[0] = [rng.uniform(0.28, 0.45), rng.uniform(-0.03, 0.03), 0.003]
        self.home = np.array([[0.22, 0.22, 0.18, 0, 1], [0.22, -0.22, 0.18, 0, 1]])
        self.home[:, :3] += rng.uniform(-0.02, 0.02, (2, 3))
        self._data.qpos[:12] = _joints(self.home)
        mujoco.mj_forward(self._model, self._data)

    @property
    def arms(self) -> Command:
        """As measured. Fingers that hold the block read as closed."""
        joints = self._data.qpos[:12].reshape(2, 6)
        opening = (joints[:, 4:].mean(1) - BLOCK_HALF) / (FINGER_TRAVEL - BLOCK_HALF)
        return np.column_stack([joints[:, :4], opening.clip(0, 1)])

    @property
    def block(self) -> Float[np.ndarray, " 4"]:
        """Position and yaw."""
        yaw = Rotation.from_quat(self._data.qpos[15:], scalar_first=True).as_euler("xyz")[2]
        return np.append(self._data.qpos[12:15], yaw)

    @property
    def plate(self) -> Float[np.ndarray, " 3"]:
        return self._data.mocap_pos[0].copy()

    @property
    def solved(self) -> bool:
        offset = self.block[:3] - self.plate
        return bool(np.hypot(*offset[:2]) < 0.05 and offset[2] < 1.5 * BLOCK_HALF and self.arms[:, 4].min() > 0.5)

    def step(self, command: Command) -> None:
        self._data.ctrl[:] = _joints(command)
        mujoco.mj_step(self._model, self._data, SUBSTEPS)
        mujoco.mj_kinematics(self._model, self._data)
        mujoco.mj_camlight(self._model, self._data)

    def images(self) -> dict[Camera, UInt8[np.ndarray, "S S 3"]]:
        return {camera: self._render(camera) for camera in CAMERAS}

    def _render(self, name: str) -> UInt8[np.ndarray, "S S 3"]:
        camera, count = self._data.camera(name), IMAGE_SIZE**2
        across = np.linspace(-1, 1, IMAGE_SIZE) * np.tan(np.radians(self._model.camera(name).fovy[0] / 2))
        right, up = np.meshgrid(across, -across)
        rays = np.stack([right, up, -np.ones_like(up)], axis=-1).reshape(-1, 3) @ camera.xmat.reshape(3, 3).T
        hits, distances, normals = np.empty(count, np.int32), np.empty(count), np.empty(3 * count)
        mujoco.mj_multiRay(
            self._model, self._data, camera.xpos, rays.ravel(), None, True, -1, hits, distances, normals, count, 10.0
        )
        shade = 0.55 + 0.45 * np.clip(normals.reshape(-1, 3) @ LIGHT, 0, 1)
        colours = self._model.geom_rgba[hits, :3] * (shade * (hits >= 0))[:, None]
        return (255 * colours).astype(np.uint8).reshape(IMAGE_SIZE, IMAGE_SIZE, 3)


def _joints(command: Command) -> Float[np.ndarray, " 12"]:
    fingers = command[:, 4:] * FINGER_TRAVEL
    return np.hstack([command[:, :4], fingers, fingers]).ravel()
