"""An SO-101 in MuJoCo that picks up a block, with the interface of a LeRobot `Robot`.

Its links, masses, joint limits and servos are those of TheRobotStudio's `so101_new_calib.xml`. Capsules and two finger
pads stand in for that file's meshes.
"""

from pathlib import Path

import mujoco
import numpy as np

from egolap.sim import camera

FPS, SUBSTEPS = 30, 12
IMAGE_SIZE = 48
TASK = "pick up the block"
MOTORS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
CAMERAS = ("front", "wrist")
HALF_BLOCK_M = 0.0125
LIFTED_M, HELD_STEPS = 0.06, 10  # for a success
MAX_STEPS = 7 * FPS  # three times what the demonstrator takes
HOME_RAD = np.array([0, -0.4, 0.3, 1.55, 0, 0.6])
BOX, CAPSULE, PLANE = mujoco.mjtGeom.mjGEOM_BOX, mujoco.mjtGeom.mjGEOM_CAPSULE, mujoco.mjtGeom.mjGEOM_PLANE


class SimulatedSO101:
    """Joints are in degrees, and the gripper runs from 0 to 100. Each `send_action` advances time by one step.

    `servo_gain`, in N·m a radian, replaces the file's, to make the arm sag as a soft one does.
    """

    action_features = {f"{motor}.pos": float for motor in MOTORS}
    observation_features = action_features | dict.fromkeys(CAMERAS, (IMAGE_SIZE, IMAGE_SIZE, 3))

    def __init__(self, mjcf: Path, servo_gain: float | None = None) -> None:
        self.model = _build(mjcf, servo_gain)
        self.data = mujoco.MjData(self.model)
        self._jaw_rad = self.model.joint("gripper").range

    def reset(self, seed: int) -> None:
        """Puts the block anywhere in 12 × 24 cm, and the arm near its home."""
        rng = np.random.default_rng(seed)
        mujoco.mj_resetData(self.model, self.data)
        x, y = rng.uniform([0.15, -0.12], [0.27, 0.12])
        yaw = np.arctan2(y, x - 0.04) + rng.uniform(-0.4, 0.4)
        self.data.qpos[:6] = self.data.ctrl[:] = HOME_RAD + rng.uniform(-0.15, 0.15, 6)
        self.data.qpos[6:] = [x, y, HALF_BLOCK_M, np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)]
        mujoco.mj_step(self.model, self.data, 10 * SUBSTEPS)
        mujoco.mj_forward(self.model, self.data)
        self._steps_lifted = 0

    def get_observation(self) -> dict:
        """Returns each motor's position and each camera's image."""
        images = {name: self.render(name, IMAGE_SIZE) for name in CAMERAS}
        return dict(zip(self.action_features, self.to_units(self.data.qpos[:6]), strict=True)) | images

    def send_action(self, action: dict[str, float]) -> dict[str, float]:
        """Gives each servo its goal, for one step."""
        *joints, gripper = (action[name] for name in self.action_features)
        self.data.ctrl[:] = [*np.radians(joints), np.interp(gripper, [0, 100], self._jaw_rad)]
        mujoco.mj_step(self.model, self.data, SUBSTEPS)
        mujoco.mj_forward(self.model, self.data)
        self._steps_lifted = self._steps_lifted + 1 if self.block[2] > HALF_BLOCK_M + LIFTED_M else 0
        return action

    def render(self, name: str, size: int) -> np.ndarray:
        """Renders a camera."""
        return camera.render(self.model, self.data, name, size).image

    def to_units(self, radians: np.ndarray) -> list[float]:
        """Converts the six motors' angles to LeRobot's units."""
        return [*np.degrees(radians[:5]).tolist(), float(np.interp(radians[5], self._jaw_rad, [0, 100]))]

    @property
    def block(self) -> np.ndarray:
        """The block's position."""
        return self.data.qpos[6:9]

    @property
    def succeeded(self) -> bool:
        """Whether the block has been 6 cm up for a third of a second."""
        return self._steps_lifted >= HELD_STEPS


def _build(mjcf: Path, servo_gain: float | None) -> mujoco.MjModel:
    spec = mujoco.MjSpec.from_file(str(mjcf))
    for part in [*spec.geoms, *spec.meshes, *spec.materials]:
        spec.delete(part)
    spec.option.timestep = 1 / (FPS * SUBSTEPS)
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    spec.option.cone, spec.option.impratio = mujoco.mjtCone.mjCONE_ELLIPTIC, 10
    for actuator in spec.actuators if servo_gain else ():
        actuator.gainprm[0], actuator.biasprm[1] = servo_gain, -servo_gain

    for name in ("base", "shoulder", "upper_arm", "lower_arm", "wrist"):
        link = spec.body(name)
        ends = [0, 0, 0, *link.bodies[0].pos]
        link.add_geom(type=CAPSULE, fromto=ends, size=[0.018, 0, 0], rgba=[1, 0.82, 0.12, 1], contype=0, conaffinity=0)
    # The pads touch the table and the block, but not each other.
    pad = {"type": BOX, "rgba": [0.15, 0.15, 0.15, 1], "friction": [1.5, 0.02, 0.002], "condim": 6, "contype": 1}
    pad |= {"conaffinity": 0, "priority": 1, "solref": [0.006, 1], "solimp": [0.99, 0.999, 0.001, 0.5, 2]}
    hand = spec.body("gripper")
    hand.add_geom(pos=[-0.0119, 0, -0.055], size=[0.004, 0.009, 0.049], **pad)
    spec.body("moving_jaw_so101_v1").add_geom(pos=[-0.008, -0.04, 0.019], size=[0.004, 0.04, 0.009], **pad)
    hand.add_site(name="grasp", pos=[0.01, 0, -0.096])
    hand.add_camera(name="wrist", pos=[0.005, 0.045, -0.02], xyaxes=[1, 0, 0, 0, 0.92, -0.39], fovy=80)

    world = spec.worldbody
    world.add_geom(type=PLANE, size=[2, 2, 0.1], rgba=[0.6, 0.5, 0.38, 1], contype=1, conaffinity=1)
    world.add_camera(name="front", pos=[0.5, 0, 0.3], xyaxes=[0, 1, 0, -0.66, 0, 0.75], fovy=48)
    world.add_camera(name="side", pos=[0.42, -0.42, 0.26], xyaxes=[0.86, 0.51, 0, -0.16, 0.27, 0.95], fovy=42)
    block = world.add_body()
    block.add_freejoint()
    block.add_geom(type=BOX, size=[HALF_BLOCK_M] * 3, mass=0.02, rgba=[0.9, 0.1, 0.1, 1], contype=1, conaffinity=1)
    return spec.compile()
