"""A five-joint arm built like an SO-101, and recordings in which it waves."""

import mujoco
import numpy as np
from recording import write_columns

from egolap.data import contract
from egolap.data.mixture import Mixture
from egolap.data.prepare import prepare
from egolap.data.spec import load_spec
from egolap.driving.driver import Driver
from egolap.driving.limits import UserLimits

NAMES = [f"{name}.pos" for name in ("shoulder_pan", "shoulder_lift", "elbow", "wrist_flex", "wrist_roll")] + [
    "gripper.pos"
]
LIMIT_DEG, TOP_SPEED_DEG, FPS = 110, 200, 10
LINKS = [
    ("0 0 0.06", "0 0 1"),
    ("0.03 0 0.05", "0 1 0"),
    ("0 0 0.12", "0 1 0"),
    ("0.13 0 0", "0 1 0"),
    ("0.06 0 0", "1 0 0"),
]
INERTIA = '<inertial><mass value="1"/><inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/></inertial>'
URDF = "".join(
    [
        '<robot name="waver"><mujoco><compiler fusestatic="false"/></mujoco>',
        *(f'<link name="{name}">{INERTIA}</link>' for name in [*range(6), "gripper_frame_link"]),
        *(
            f'<joint name="j{i}" type="revolute"><parent link="{i}"/><child link="{i + 1}"/><origin xyz="{xyz}"/>'
            f'<axis xyz="{axis}"/><limit lower="{-np.radians(LIMIT_DEG)}" upper="{np.radians(LIMIT_DEG)}" '
            f'velocity="{np.radians(TOP_SPEED_DEG)}" effort="1"/></joint>'
            for i, (xyz, axis) in enumerate(LINKS)
        ),
        '<joint name="tip" type="fixed"><parent link="5"/><child link="gripper_frame_link"/>',
        '<origin xyz="0.1 0 0" rpy="0 1.5707963267948966 0"/></joint></robot>',
    ]
)
MODEL = mujoco.MjModel.from_xml_string(URDF)
IMAGE = np.full((16, 16, 3), 120, np.uint8)
CAMERAS = {"observation.images.front": IMAGE, "observation.images.wrist": IMAGE}


def tips(degrees):
    """Where MuJoCo puts the tool, for each row of joints."""
    data, found = mujoco.MjData(MODEL), []
    for row in np.atleast_2d(degrees):
        data.qpos[:] = np.radians(row[:5])
        mujoco.mj_kinematics(MODEL, data)
        found.append(data.body("gripper_frame_link").xpos.copy())
    return np.array(found)


def wave(phase, frames=30):
    """Each joint swings by 25° at its own pace, and the gripper closes after a second and a half."""
    seconds = np.arange(frames)[:, None] / FPS
    joints = [0, 10, 10, 78, 0] + 25 * np.sin(phase + seconds * [1, 1.3, 1.6, 1.9, 2.2])
    return np.hstack([joints, 40.0 * (seconds < 1.5)])


def record(root, convert=lambda rows: rows, phases=range(4), **options):
    rows = [convert(wave(phase)) for phase in phases]
    columns = [{"observation.state": each, "action": each} | dict.fromkeys(CAMERAS, 120) for each in rows]
    write_columns(root, columns, FPS, **{"names": dict.fromkeys(["observation.state", "action"], NAMES)} | options)
    (root / "arm.urdf").write_text(URDF)
    return root


def prepared(recording, *overrides, spec="so101", urdf=True, out="set"):
    description = recording / "arm.urdf" if urdf else None
    return prepare(recording, load_spec(spec, overrides), recording.parent / out, description)


def driver_of(dataset, **limits):
    (robot,) = contract.adapt({}, Mixture(dataset.folder)).values()
    return Driver(robot, UserLimits(**limits), 8.0)
