"""Between a robot's recorded values and physical ones, for its joints and its gripper."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from egolap.data.kinematics import Chain
from egolap.data.spec import Gripper, Joints
from egolap.errors import UserError

JointValues = Float[np.ndarray, "*T joints"]
GripperValues = Float[np.ndarray, " T"]


class JointCalibration(NamedTuple):
    """The affine map from recorded joint values to radians and metres."""

    scale: Float[np.ndarray, " joints"]
    offset: Float[np.ndarray, " joints"]

    def to_physical(self, recorded: JointValues) -> JointValues:
        """Converts recorded values to radians and metres."""
        return self.offset + self.scale * recorded

    def to_recorded(self, physical: JointValues) -> JointValues:
        """Converts radians and metres to recorded values."""
        return (physical - self.offset) / self.scale


def calibrate(joints: Joints, chain: Chain | None) -> JointCalibration:
    """Builds an arm's calibration. Without a chain every joint turns, and a percent counts as a degree."""
    count = chain.size if chain else joints.count or 0
    for name, values in (("zero", joints.zero), ("sign", joints.sign)):
        if len(values) not in (0, count):
            raise UserError(f"the spec's joints.{name} has {len(values)} values, and the arm {count} joints")
    centre = np.zeros(count)
    if joints.unit == "percent" and chain:
        if not np.isfinite(chain.limits).all():
            raise UserError("joints in percent need limits on every joint of the description")
        centre, scale = chain.limits.mean(1), np.ptp(chain.limits, axis=1) / 200
    else:
        per_turn = {"rad": 2 * np.pi, "ticks": joints.ticks_per_turn}.get(joints.unit, 360)
        scale = np.where(chain.turning if chain else np.ones(count, bool), 2 * np.pi / per_turn, 1)
    scale = scale * (joints.sign or 1)
    zero = joints.zero or (joints.ticks_per_turn / 2 if joints.unit == "ticks" else 0)
    return JointCalibration(scale, centre - scale * zero)


def to_opening(gripper: Gripper, recorded: GripperValues) -> GripperValues:
    """Converts a gripper's recorded values to how far it is open: from 0 to 1, with 0.5 at its `opens_at`."""
    fraction = (recorded - gripper.closed) / (gripper.open - gripper.closed)
    return np.interp(fraction, [0, gripper.opens_at, 1], [0, 0.5, 1])


def from_opening(gripper: Gripper, opening: GripperValues) -> GripperValues:
    """Converts how far a gripper is open to its recorded values."""
    fraction = np.interp(opening, [0, 0.5, 1], [0, gripper.opens_at, 1])
    return gripper.closed + fraction * (gripper.open - gripper.closed)
