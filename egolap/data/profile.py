"""A robot's profile: all that is needed to drive it in the terms of its recordings.

`prepare` writes it into a dataset, and training copies it into each checkpoint.
"""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from egolap.config.base import Settings
from egolap.data.episode import Episode
from egolap.data.interpret import Interpreter, first_of
from egolap.data.kinematics import Joint
from egolap.data.sources.source import Recording
from egolap.data.spec import ROTATION_SIZES, Arm, Spec
from egolap.data.statistics import Range

PROFILE_FILE = "robot.json"
Place = tuple[str, int]  # a column, and an index in its row


class Extent(Settings):
    """How far and how fast one arm went in its recordings, in metres, radians and seconds."""

    positions: Range
    joints: Range
    joint_speeds: list[float]
    opening: Range
    two_state_gripper: bool
    """Whether the gripper was only ever at the two ends of `opening`."""

    @classmethod
    def of(cls, episode: Episode, arm: int) -> Self:
        """Measures an arm in one episode."""
        joints, opening = episode.joints[arm], episode.grippers[:, arm, None]
        speeds = np.abs(np.diff(joints, axis=0)) * episode.fps / np.diff(episode.ticks)[:, None]
        return cls(
            positions=Range.extremes(episode.positions_m[:, arm]),
            joints=Range.extremes(joints),
            joint_speeds=speeds.max(0).tolist(),
            opening=Range.extremes(opening),
            two_state_gripper=len(np.unique(opening)) <= 2,
        )

    @classmethod
    def envelope(cls, parts: Sequence["Extent"]) -> Self:
        """Returns the smallest extent that holds all of `parts`."""
        ends = {end for each in parts for end in (*each.opening.low, *each.opening.high)}
        return cls(
            positions=Range.envelope([each.positions for each in parts]),
            joints=Range.envelope([each.joints for each in parts]),
            joint_speeds=np.max([each.joint_speeds for each in parts], axis=0).tolist(),
            opening=Range.envelope([each.opening for each in parts]),
            two_state_gripper=len(ends) <= 2 and all(each.two_state_gripper for each in parts),
        )


class Profile(Settings):
    """A recorded robot. Each list of arms has the left first."""

    spec: Spec
    fps: float
    chains: list[list[Joint]]
    """For each arm. It is empty where there was no description."""
    extents: list[Extent]
    names: list[str]
    """Of the values in a row of targets: for each arm, its joints or its pose, and then its gripper."""
    measured_grippers: list[Place | None]
    """For each arm, where an observation has the gripper, if the spec reads it from a command."""

    def has_arms_of(self, other: "Profile | None") -> bool:
        """Returns whether another profile is of the same arms, recorded in the same way."""
        return other is not None and (other.spec.arms, other.chains) == (self.spec.arms, self.chains)

    def joined_with(self, earlier: "Profile | None") -> "Profile":
        """Returns this profile, widened by the extents of an earlier one if that is of the same arms."""
        if not (earlier and self.has_arms_of(earlier)):
            return self
        extents = [Extent.envelope(pair) for pair in zip(self.extents, earlier.extents, strict=True)]
        return self.model_copy(update={"extents": extents})


def make_profile(interpreter: Interpreter, recording: Recording, fps: float, extents: list[Extent]) -> Profile:
    """Builds the profile of an interpreter's robot. `recording` is any of its episodes, for the values' labels."""
    labels = {
        (column, index): label
        for column, names in recording.names.items()
        if column in recording.columns
        for index, label in enumerate(names)
    }
    places, measured = [], []
    for arm, extent in zip(interpreter.spec.arms, extents, strict=True):
        for columns, index in target_places(arm, len(extent.joint_speeds)):
            places.append((first_of(columns, recording.columns) or "", index))
        measured.append(_same_label(labels, places[-1], column=places[-2][0]))
    names = [labels.get(place, "") for place in places]
    if len(set(names) - {""}) < len(names):
        names = [f"{column}[{index}]" for column, index in places]
    return Profile(
        spec=interpreter.spec,
        fps=fps,
        chains=[chain.joints if chain else [] for chain in interpreter.chains],
        extents=extents,
        names=names,
        measured_grippers=measured,
    )


def target_places(arm: Arm, joints: int) -> list[tuple[list[str], int]]:
    """Lists where a recording has each of an arm's targets: the names that its column may have, and its index."""
    gripper = [(arm.gripper.column, arm.gripper.index)]
    if arm.joints:
        return [(arm.joints.column, arm.joints.start + i) for i in range(joints)] + gripper
    point, turn = arm.position, arm.rotation
    assert point and turn  # the spec's validator demands them
    position = [(point.column, point.start + point.stride * i) for i in range(3)]
    size = ROTATION_SIZES[turn.form]
    # Of a 4 × 4 transform, every fourth value is the position.
    return position + [(turn.column, turn.start + i) for i in range(size) if turn.form != "4x4" or i % 4 < 3] + gripper


def _same_label(labels: Mapping[Place, str], place: Place, column: str) -> Place | None:
    """Finds the one value of another `column` that has the label of `place`, as LeRobot's state and action do."""
    found = [other for other, label in labels.items() if other[0] == column != place[0] and label == labels.get(place)]
    return found[0] if len(found) == 1 else None
