"""The joint, speed and workspace limits within which an arm's targets are kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from egolap.data.kinematics import Chain
from egolap.data.profile import Extent
from egolap.errors import UserError

Values = Float[np.ndarray, " size"]
Rows = Float[np.ndarray, "T size"]
# By default, an arm may go a little beyond what its recordings show.
WORKSPACE_MARGIN_M = 0.05
JOINT_MARGIN = np.radians(10)
SPEED_FACTOR = 1.5
LEAST_TOP_SPEED = 0.25  # radians or metres a second, for a joint that hardly moved


@dataclass(frozen=True, kw_only=True)
class UserLimits:
    """Limits that replace the defaults, for every arm."""

    top_joint_speed: float | None = None
    """In degrees a second."""
    workspace: Sequence[float] | None = None
    """The least x, y and z of a tool and then the greatest, in metres in the base frame."""

    def __post_init__(self) -> None:
        if self.top_joint_speed is not None and not self.top_joint_speed > 0:
            raise UserError("the top joint speed must be above 0")
        box = self.workspace
        if box is not None and not (len(box) == 6 and all(box[axis] < box[axis + 3] for axis in range(3))):
            raise UserError("the workspace must be six numbers: the least x, y and z, and then the greatest")


class Box(NamedTuple):
    """The least and the greatest value in each dimension."""

    low: Values
    high: Values

    def including(self, values: Values) -> Self:
        """Widens the box to hold `values`, so that an arm which is outside stays put, but goes no further out."""
        return type(self)(np.minimum(self.low, values), np.maximum(self.high, values))

    def distance(self, rows: Rows) -> Float[np.ndarray, " T"]:
        """Measures how far each row lies outside."""
        return np.linalg.norm(rows - rows.clip(*self), axis=-1)


class ArmLimits(NamedTuple):
    """One arm's limits, in radians, metres and seconds."""

    joints: Box
    joint_speeds: Values
    workspace: Box


def arm_limits(extent: Extent, chain: Chain | None, given: UserLimits) -> ArmLimits:
    """Combines what an arm did in its recordings, what its description allows and what the user gave."""
    joints = Box(np.array(extent.joints.low) - JOINT_MARGIN, np.array(extent.joints.high) + JOINT_MARGIN)
    speeds = np.maximum(SPEED_FACTOR * np.array(extent.joint_speeds), LEAST_TOP_SPEED)
    if given.top_joint_speed:
        speeds = np.where(chain.turning if chain else True, np.radians(given.top_joint_speed), speeds)
    if chain:
        joints, speeds = Box(*chain.limits.T), np.minimum(speeds, chain.top_speeds)
    reached = extent.positions
    workspace = Box(np.array(reached.low) - WORKSPACE_MARGIN_M, np.array(reached.high) + WORKSPACE_MARGIN_M)
    if given.workspace is not None:
        workspace = Box(*np.reshape(given.workspace, (2, 3)).astype(float))
    return ArmLimits(joints, speeds, workspace)


def limit_steps(start: Values, goals: Rows, top_steps: Values) -> Rows:
    """Chases `goals` from `start`. A step too large for one joint is shortened for all, to keep its direction."""
    rows = [start]
    for goal in goals:
        excess = np.max(np.abs(goal - rows[-1]) / top_steps)
        rows.append(goal if excess <= 1 else rows[-1] + (goal - rows[-1]) / excess)
    return np.array(rows[1:])
