"""An arm's kinematic chain, and its forward kinematics."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from egolap.config.base import Settings

Vector = tuple[float, float, float]
IDENTITY = ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))


class Joint(Settings):
    """A fixed transform from the parent's frame, followed by a motion about or along `axis`."""

    kind: Literal["fixed", "revolute", "prismatic"] = "fixed"
    offset: Vector
    rotation: tuple[Vector, Vector, Vector] = IDENTITY
    axis: Vector = (0.0, 0.0, 0.0)
    limits: tuple[float, float] | None = None
    top_speed: float | None = None
    zero: float = 0.0
    """The value at which the joint is as drawn."""


class Chain:
    """The joints from a robot's base to its tool. Values are in radians and metres, and unknown limits infinite."""

    def __init__(self, joints: Sequence[Joint]) -> None:
        self.joints = list(joints)
        moving = [joint for joint in joints if joint.kind != "fixed"]
        self.size = len(moving)
        self.limits = np.array([joint.limits or (-np.inf, np.inf) for joint in moving]).reshape(-1, 2)
        self.top_speeds = np.array([joint.top_speed or np.inf for joint in moving])
        self.turning = np.array([joint.kind == "revolute" for joint in moving], bool)

    def pose(
        self, values: Float[np.ndarray, "T joints"]
    ) -> tuple[Float[np.ndarray, "T 3"], Float[np.ndarray, "T 3 3"]]:
        """Computes the tool's positions and rotations from joint values."""
        position = np.zeros((len(values), 3))
        rotation = np.tile(np.eye(3), (len(values), 1, 1))
        columns = iter(values.T)
        for joint in self.joints:
            position = position + rotation @ joint.offset
            rotation = rotation @ joint.rotation
            if joint.kind == "fixed":
                continue
            amount = next(columns) - joint.zero
            if joint.kind == "prismatic":
                position += (rotation @ joint.axis) * amount[:, None]
            else:
                rotation = rotation @ Rotation.from_rotvec(np.outer(amount, joint.axis)).as_matrix()
        return position, rotation
