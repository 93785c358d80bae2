"""Builds a task's MuJoCo model: two Cartesian arms that can turn about the vertical, some things, and a place."""

import mujoco
import numpy as np

from egolap.sim.looks import Look
from egolap.sim.tasks import PLACES, THINGS, Shape, Task

FPS, SUBSTEPS = 10, 20
FINGER_TRAVEL = 0.05
BASE_FIELD_DEG = 62
WRIST_CAMERA_M = np.array([0.03, 0, 0.068])  # in the gripper's frame
ARMS = ("left", "right")
ARM_JOINTS = 6  # x, y, z, yaw and two fingers; in `qpos`, the things come after both arms
HEAD_MOCAP, PLACE_MOCAP = 0, 1  # rows of `mocap_pos`
HEAD_BODY = 1  # the world is body 0
SKIN = "0.9 0.68 0.55 1"

_ARM = """
<body name="{arm}" gravcomp="1">
  <joint name="{arm}_x" type="slide" axis="1 0 0"/> <joint name="{arm}_y" type="slide" axis="0 1 0"/>
  <joint name="{arm}_z" type="slide" axis="0 0 1"/> <joint name="{arm}_yaw" axis="0 0 1" armature="0.01"/>
  {body}
  <camera name="{arm}_wrist" xyaxes="0 -1 0 1 0 0" fovy="110"/>
  <body gravcomp="1">
    <joint name="{arm}_a" type="slide" axis="0 1 0" armature="0.05"/> <geom {finger} pos="0 0.004 0.028"/>
  </body>
  <body gravcomp="1">
    <joint name="{arm}_b" type="slide" axis="0 -1 0" armature="0.05"/> <geom {finger} pos="0 -0.004 0.028"/>
  </body>
</body>"""
_FINGER = 'type="box" size="0.016 0.004 0.04" mass="0.02" friction="2 0.05 0.01" condim="6" priority="1" rgba="{}"'
_BODIES = {
    "robot": {
        "body": '<geom type="box" pos="0 0 0.095" size="0.015 0.06 0.025" mass="1" rgba="0.25 0.25 0.3 1"/>',
        "finger": _FINGER.format("0.1 0.1 0.1 1"),
    },
    "hand": {
        "body": f'<geom type="ellipsoid" pos="-0.01 0 0.085" size="0.045 0.055 0.018" mass="1" rgba="{SKIN}"/>'
        f'<geom type="capsule" fromto="-0.04 0 0.095 -0.22 0 0.16" size="0.024" mass="0.1" '
        f'contype="0" conaffinity="0" rgba="{SKIN}"/>',
        "finger": _FINGER.format(SKIN),
    },
}
# An arm is told a speed, with which it gets to its target by the end of a step. One much lighter than
# 1 kg would chatter between its force limits.
_ACTUATORS = (
    "".join(f'<velocity joint="{{arm}}_{axis}" kv="400" forcerange="-40 40"/>' for axis in "xyz")
    + '<velocity joint="{arm}_yaw" kv="4" forcerange="-2 2"/>'
    + "".join(f'<position joint="{{arm}}_{finger}" kp="400" dampratio="1"/>' for finger in "ab")
)


def build(task: Task, embodiment: str) -> mujoco.MjModel:
    """Compiles the model. A reset then lays it out, and gives it a look."""
    place = _place_xml(PLACES[task.place]) if task.place else ""
    arms = "".join(_ARM.format(arm=arm, **_BODIES[embodiment]) for arm in ARMS)
    geoms = [_geom_xml(THINGS[name], f"thing{index}") for index, name in enumerate(task.things)]
    things = "".join(f"<body><freejoint/>{geom}</body>" for geom in geoms)
    actuators = "".join(_ACTUATORS.format(arm=arm) for arm in ARMS)
    return mujoco.MjModel.from_xml_string(
        f"""<mujoco>
        <option timestep="{1 / (FPS * SUBSTEPS)}" integrator="implicitfast" cone="elliptic" impratio="10"/>
        <default><geom condim="6" friction="1 0.005 0.002" solref="0.01 1"/></default>
        <worldbody>
          <geom name="table" type="plane" size="2 2 0.1"/>
          <body mocap="true"><camera name="base" xyaxes="0 -1 0 0 0 1" fovy="{BASE_FIELD_DEG}"/></body>
          <body mocap="true">{place}</body>
          {arms}
          {things}
        </worldbody>
        <actuator>{actuators}</actuator>
        </mujoco>"""
    )


def apply_look(model: mujoco.MjModel, look: Look) -> None:
    """Paints the table and mounts the wrist cameras. The base camera is posed at each step, since it may sway."""
    model.geom("table").rgba[:3] = look.table_rgb
    for arm in ARMS:
        model.camera(f"{arm}_wrist").pos[:] = WRIST_CAMERA_M + look.wrist_offset_m


def _geom_xml(shape: Shape, name: str) -> str:
    x, y, z = shape.half_size
    size = {"box": f"{x} {y} {z}", "cylinder": f"{x} {z}", "sphere": f"{x}"}[shape.kind]
    return f'<geom name="{name}" type="{shape.kind}" size="{size}" mass="0.05" rgba="{shape.colour} 1"/>'


def _place_xml(shape: Shape) -> str:
    """Writes a place's geom, and four walls around it if it has a rim."""
    xml = _geom_xml(shape, "place")
    if not shape.rim:
        return xml
    side, thickness, z = shape.half_size[0], 0.003, shape.rim / 2
    walls = [
        (side, 0, thickness, side),
        (-side, 0, thickness, side),
        (0, side, side, thickness),
        (0, -side, side, thickness),
    ]
    for x, y, half_x, half_y in walls:
        xml += f'<geom type="box" pos="{x} {y} {z}" size="{half_x} {half_y} {z}" rgba="0.5 0.35 0.65 1"/>'
    return xml
