"""Turns one arm's part of an action chunk into targets in its recorded units, within its limits."""

import abc
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from egolap.data.calibration import JointCalibration
from egolap.data.episode import Poses
from egolap.data.interpret import Limb
from egolap.data.kinematics import Chain
from egolap.data.spec import METRES, Arm
from egolap.driving import rotations
from egolap.driving.limits import ArmLimits, Rows, Values, limit_steps
from egolap.errors import UserError
from egolap.language import frames

MAX_LEAD = np.radians(5)
MAX_LEAD_M = 0.005  # of a joint that slides
FAR_PAST_LIMITS = 0.6  # radians
WORKSPACE_SLACK_M = 0.002  # for the solver's error


class ArmState(NamedTuple):
    """What is known of an arm when a chunk is asked for."""

    measured: Limb  # of one frame
    turn: Values  # its rotation as it was sent, if it sends a pose
    commanded: Values | None  # its last target, without the gripper


class ArmTargets(NamedTuple):
    """An arm's targets without its gripper, and by how much they fall short of what the policy asked for."""

    rows: Rows
    miss_m: float = 0.0
    miss_rad: float = 0.0
    limited: bool = False


class ArmDriver(abc.ABC):
    """Makes the targets of one kind of arm."""

    @abc.abstractmethod
    def targets(self, state: ArmState, goals: Rows, rate: float) -> ArmTargets:
        """Returns a target for each of `goals`, which are the policy's states to reach, without the gripper."""

    @abc.abstractmethod
    def top_speeds(self, size: int) -> Values:
        """Returns how fast each of a row's values may change, in recorded units. It is NaN for a rotation's."""


class JointArm(ArmDriver):
    """An arm that takes joint targets, and whose policy gives joint angles."""

    def __init__(self, calibration: JointCalibration, limits: ArmLimits) -> None:
        self._calibration, self._limits = calibration, limits
        self._max_lead = np.full(len(calibration.scale), MAX_LEAD)

    def targets(self, state: ArmState, goals: Rows, rate: float) -> ArmTargets:
        """Keeps the goals within the joints' limits and speeds."""
        reachable = goals.clip(*self._limits.joints.including(state.measured.joints[0]))
        _, rows, limited = self._commands(state, reachable, rate)
        miss_rad = float(np.abs(reachable - goals).max())
        return ArmTargets(self._calibration.to_recorded(rows), 0.0, miss_rad, limited or miss_rad > 0)

    def top_speeds(self, size: int) -> Values:
        """Returns each joint's top speed, in recorded units."""
        return self._limits.joint_speeds / np.abs(self._calibration.scale)

    def _commands(self, state: ArmState, path: Rows, rate: float) -> tuple[Values, Rows, bool]:
        """Returns the present command, those that make the joints follow `path`, and whether a limit changed them.

        A servo trails its command, and sags under load. The policy predicts measured motion, so without that lead the
        command would fall back with each chunk, and a soft arm would sink.
        """
        measured = state.measured.joints[0]
        lead = np.zeros_like(measured)
        if state.commanded is not None:
            lead = (self._calibration.to_physical(state.commanded) - measured).clip(-self._max_lead, self._max_lead)
        allowed = self._limits.joints.including(measured)
        start, goals = (measured + lead).clip(*allowed), (path + lead).clip(*allowed)
        rows = limit_steps(start, goals, self._limits.joint_speeds / rate)
        return start, rows, not np.allclose(rows, path + lead)


class SolvedArm(JointArm):
    """An arm that takes joint targets, and whose policy gives tool poses."""

    def __init__(self, arm: Arm, chain: Chain, calibration: JointCalibration, limits: ArmLimits) -> None:
        from egolap.driving.inverse_kinematics import InverseKinematics  # only this needs MuJoCo

        super().__init__(calibration, limits)
        self._axes, self._chain, self._solver = arm.tool_axes, chain, InverseKinematics(chain)
        self._max_lead = np.where(chain.turning, MAX_LEAD, MAX_LEAD_M)

    def targets(self, state: ArmState, goals: Rows, rate: float) -> ArmTargets:
        """Solves for the nearest poses within the workspace and the joints' limits, and then limits the speeds."""
        measured, limits = state.measured.joints[0], self._limits
        past = np.abs(measured - measured.clip(*limits.joints))
        if past.max() > FAR_PAST_LIMITS:
            raise UserError(f"joint {past.argmax() + 1} is far past its limits; give joints in the recordings' unit")
        wanted = _recorded_poses(goals, self._axes)
        inside = wanted.positions_m.clip(*limits.workspace.including(state.measured.positions_m[0]))
        path = self._solver.follow(measured, Poses(inside, wanted.rotations), *limits.joints.including(measured))
        start, rows, limited = self._commands(state, path, rate)

        # Slowed joints cut corners, and an arm that cannot reach a pose ends somewhere else.
        positions, turned = self._chain.pose(np.vstack([path, start, rows]))
        count = len(path)
        outside = limits.workspace.distance(positions[count:])
        leaves = np.flatnonzero(outside[1:] > max(outside[0] + 1e-6, WORKSPACE_SLACK_M))
        if len(leaves):
            rows[leaves[0] :] = rows[leaves[0] - 1] if leaves[0] else start

        miss_m = np.linalg.norm(positions[:count] - wanted.positions_m, axis=1).max()
        miss_rad = Rotation.from_matrix(wanted.rotations.mT @ turned[:count], assume_valid=True).magnitude().max()
        limited = limited or len(leaves) > 0 or not np.array_equal(inside, wanted.positions_m)
        return ArmTargets(self._calibration.to_recorded(rows), float(miss_m), float(miss_rad), limited)


class PoseArm(ArmDriver):
    """An arm that takes tool poses, as it recorded them."""

    def __init__(self, arm: Arm, limits: ArmLimits, top_speed_m_s: float) -> None:
        assert arm.position and arm.rotation
        self._axes, self._turn, self._metres = arm.tool_axes, arm.rotation, METRES[arm.position.unit]
        self._workspace, self._top_speed_m_s = limits.workspace, top_speed_m_s

    def targets(self, state: ArmState, goals: Rows, rate: float) -> ArmTargets:
        """Keeps the goals within the workspace. The chunk has been slowed to the tool's top speed already."""
        wanted = _recorded_poses(goals, self._axes)
        inside = wanted.positions_m.clip(*self._workspace.including(state.measured.positions_m[0]))
        in_degrees = self._turn.unit == "deg" and self._turn.form in ("euler", "rotvec")
        unit = np.radians(1) if in_degrees else 1
        turns = rotations.to_form(wanted.rotations, self._turn.form, unit * state.turn) / unit
        miss_m = float(np.linalg.norm(inside - wanted.positions_m, axis=1).max())
        return ArmTargets(np.hstack([inside / self._metres, turns]), miss_m, 0.0, miss_m > 0)

    def top_speeds(self, size: int) -> Values:
        """Returns the tool's top speed for the position."""
        return np.array([self._top_speed_m_s / self._metres] * 3 + [np.nan] * (size - 3))


def _recorded_poses(goals: Float[np.ndarray, "T 9"], tool_axes: Float[np.ndarray, "3 3"]) -> Poses:
    """Converts the policy's poses, whose axes are forward, left and up, to poses in the robot's own axes."""
    return Poses(goals[:, :3], frames.from_six_d(goals[:, 3:]) @ tool_axes.T)
