"""Reads a robot's observations as its recordings were read, and answers with targets in the same terms."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from egolap import control
from egolap.data import calibration, interpret, windows
from egolap.data.embodiments import Embodiment
from egolap.data.episode import Camera
from egolap.data.interpret import Interpreter, first_of
from egolap.data.kinematics import Chain
from egolap.data.profile import Profile, target_places
from egolap.data.sources.source import Recording
from egolap.data.spec import ROTATION_SIZES
from egolap.driving.arms import ArmDriver, ArmState, JointArm, PoseArm, SolvedArm
from egolap.driving.limits import UserLimits, Values, arm_limits
from egolap.errors import UserError
from egolap.language import frames
from egolap.request import channels_last

RecordedObservation = Mapping[str, Any]  # one frame's columns and cameras, by the recording's names
REACHED_CM, REACHED_DEG = 0.5, 5.0
MAX_RATE = 1000


class Targets(NamedTuple):
    """A second of targets, in the units of the robot's recordings. Row k is due (k + 1) / `rate` seconds from now."""

    actions: Float[np.ndarray, "rows values"]  # for each arm: its joints or its pose, and then its gripper
    names: list[str]  # of a row's values
    rate: float
    unreachable: bool  # whether a row misses what the policy asked for by over 0.5 cm or 5°
    miss_cm: float  # the largest such miss
    miss_deg: float
    limited: bool  # whether a joint, speed or workspace limit changed any row
    top_speeds: list[float | None]  # of each value, a second; None for a gripper or a rotation


class Reading(NamedTuple):
    """An observation as the policy takes it, with what its targets will need."""

    images: dict[Camera, Any]
    state: Float[np.ndarray, " state"]
    arms: list[ArmState]


class Driver:
    """Drives one of a checkpoint's robots, which must have a profile."""

    def __init__(self, robot: Embodiment, given: UserLimits, top_speed_m_s: float) -> None:
        assert robot.profile
        self._robot, self.profile, spec = robot, robot.profile, robot.profile.spec
        chains = [Chain(joints) if joints else None for joints in self.profile.chains]
        self._interpreter = Interpreter(spec, chains)
        self._cameras = {camera: names for camera, names in spec.cameras.items() if camera in robot.cameras}
        self._arms: list[ArmDriver] = []
        self._row_sizes = []  # of each arm's part of a row of targets
        for side, (arm, chain) in enumerate(zip(spec.arms, chains, strict=True)):
            limits = arm_limits(self.profile.extents[side], chain, given)
            self._row_sizes.append(len(target_places(arm, len(limits.joint_speeds))))
            if not arm.joints:
                self._arms.append(PoseArm(arm, limits, top_speed_m_s))
            elif chain and not robot.joints:
                self._arms.append(SolvedArm(arm, chain, self._interpreter.calibrations[side], limits))
            else:
                self._arms.append(JointArm(self._interpreter.calibrations[side], limits))
        if given.workspace is not None and robot.joints:
            raise UserError("a robot in joint space has no workspace to keep; leave that out, or name another robot")
        if given.top_joint_speed and not all(arm.joints for arm in spec.arms):
            raise UserError("a robot that takes tool poses has no joint speeds to keep; give it a top speed instead")

    @property
    def keys(self) -> list[list[str]]:
        """The columns and cameras that an observation must have. Each may have one of several names."""
        parts = [part for arm in self.profile.spec.arms for part in (arm.joints, arm.position, arm.rotation) if part]
        columns = dict.fromkeys(tuple(part.column) for part in parts)
        return [*map(list, columns), *self._cameras.values()]

    def lacks(self, observation: RecordedObservation) -> list[str]:
        """Lists the keys that an observation needs, and does not have."""
        return [names[0] for names in self.keys if not first_of(names, observation)]

    def read(self, observation: RecordedObservation, last_action: Any = None) -> Reading:
        """Reads an observation. `last_action` is the row of targets that the robot was given last, if any."""
        columns = {name: functools.partial(_one_row, value) for name, value in observation.items()}
        frame = Recording(frames=1, fps=None, columns=columns, cameras={}, instructions=[])
        arms, state = [], []
        for side, last in enumerate(self._by_arm(last_action)):
            measured = self._interpreter.arm(frame, side, self._gripper(frame, side, last))
            arms.append(ArmState(measured, self._turn_as_sent(frame, side), None if last is None else last[:-1]))
            pose = [measured.positions_m, frames.six_d(measured.rotations)]
            state += [*([measured.joints] if self._robot.joints else pose), measured.opening]
        images = {
            camera: channels_last(observation[first_of(names, observation) or ""])
            for camera, names in self._cameras.items()
        }
        return Reading(images, np.concatenate(state, axis=None), arms)

    def targets(
        self, reading: Reading, chunk: control.ActionChunk, rate: float | None = None, slowed: bool = False
    ) -> Targets:
        """Converts a chunk to targets at `rate` rows a second, by default the recordings' rate."""
        robot, rate = self._robot, self.profile.fps if rate is None else rate
        if not 0 < rate <= MAX_RATE:
            raise UserError(f"rate is {rate}; give the controller's steps a second, up to {MAX_RATE}")
        if robot.frame == "joint":
            moving = ~windows.gripper_columns(len(reading.state), robot.joints)
            goals = moving * reading.state + windows.interpolate(chunk, control.step_times(rate), robot.joints)
        else:
            goals = control.targets(reading.state, chunk, robot.frame, rate)
        columns, speeds, found = [], [], []
        for side, own in enumerate(np.hsplit(goals, len(self._arms))):
            arm = self._arms[side].targets(reading.arms[side], own[:, :-1], rate)
            columns += [self._rounded(side, arm.rows), _gripper_targets(self.profile, side, own[:, -1])]
            speeds += [*self._arms[side].top_speeds(arm.rows.shape[1]).tolist(), np.nan]
            found.append(arm)
        miss_cm = 100 * max(arm.miss_m for arm in found)
        miss_deg = float(np.degrees(max(arm.miss_rad for arm in found)))
        return Targets(
            actions=np.column_stack(columns),
            names=self.profile.names,
            rate=rate,
            unreachable=miss_cm > REACHED_CM or miss_deg > REACHED_DEG,
            miss_cm=miss_cm,
            miss_deg=miss_deg,
            limited=slowed or any(arm.limited for arm in found),
            top_speeds=[None if np.isnan(speed) else speed for speed in speeds],
        )

    def _by_arm(self, row: Any) -> list[Values | None]:
        """Splits a row of targets, given as values or by name, into each arm's."""
        if row is None:
            return [None] * len(self._arms)
        names = self.profile.names
        try:
            values = np.array([row[name] for name in names] if isinstance(row, Mapping) else row, float)
        except (KeyError, TypeError, ValueError, OverflowError):
            values = np.empty(0)
        if values.shape != (len(names),) or not np.isfinite(values).all():
            raise UserError(f"last_action must be a row of targets, with a finite number for {', '.join(names)}")
        return [*np.split(values, np.cumsum(self._row_sizes)[:-1])]

    def _gripper(self, frame: Recording, side: int, last: Values | None) -> Values:
        """Finds a gripper's recorded value. If the spec reads a command, the observation may not have that."""
        gripper, measured = self.profile.spec.arms[side].gripper, self.profile.measured_grippers[side]
        if first_of(gripper.column, frame.columns):
            return interpret.gripper_values(frame, gripper)
        if last is not None:
            return last[-1:]
        if measured:
            return interpret.numbers(frame, [measured[0]], measured[1], 1)[0]
        raise UserError(
            f"the observation has no '{gripper.column[0]}', whose value {gripper.index} is the gripper; "
            "give it as it was recorded, or give last_action"
        )

    def _turn_as_sent(self, frame: Recording, side: int) -> Values:
        """Picks an arm's rotation out of an observation. An arm that is given by its joints has none."""
        turn = self.profile.spec.arms[side].rotation
        return interpret.numbers(frame, turn.column, turn.start, ROTATION_SIZES[turn.form])[0] if turn else np.empty(0)

    def _rounded(self, side: int, rows: np.ndarray) -> np.ndarray:
        joints = self.profile.spec.arms[side].joints
        return rows.round() if joints and joints.unit == "ticks" else rows


def _one_row(value: Any) -> np.ndarray:
    return np.reshape(np.asarray(value, np.float64), (1, -1))


def _gripper_targets(profile: Profile, side: int, opening: Float[np.ndarray, " T"]) -> Float[np.ndarray, " T"]:
    """Converts the policy's openings to values such as the gripper was recorded with."""
    extent = profile.extents[side]
    (closed,), (opened,) = extent.opening.low, extent.opening.high
    kept = np.where(opening >= 0.5, opened, closed) if extent.two_state_gripper else opening.clip(closed, opened)
    return calibration.from_opening(profile.spec.arms[side].gripper, kept)
