"""Interprets a recording by a robot spec, to make an `Episode`."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.spatial.transform import Rotation

from egolap.data import calibration, grasps, hands
from egolap.data.clocks import read_clock
from egolap.data.episode import Episode, Lens, Poses
from egolap.data.kinematics import Chain
from egolap.data.sources.source import Recording
from egolap.data.spec import (
    METRES,
    ROTATION_SIZES,
    Body,
    Gripper,
    Hand,
    Head,
    Instruction,
    Joints,
    Pinhole,
    Point,
    Spec,
    Turn,
)
from egolap.errors import UserError
from egolap.language import frames

Table = Float[np.ndarray, "T values"]
GRIPPER_SLACK = 0.35  # of its range, by which a gripper may pass either end
LARGEST_RADIANS = 4 * np.pi


class Limb(NamedTuple):
    """One arm's or hand's part of an episode."""

    positions_m: Float[np.ndarray, "T 3"]
    rotations: Float[np.ndarray, "T 3 3"]
    opening: Float[np.ndarray, " T"]
    tracked: Bool[np.ndarray, " T"]
    joints: Table  # in radians and metres; it has no columns unless joints are recorded


class Interpreter:
    """Converts recordings to episodes by one spec. `chains` are its arms', from `descriptions.read_chains`."""

    def __init__(self, spec: Spec, chains: Sequence[Chain | None]) -> None:
        self.spec, self.chains = spec, chains
        self.calibrations = {
            side: calibration.calibrate(arm.joints, chains[side]) for side, arm in enumerate(spec.arms) if arm.joints
        }
        if spec.in_joint_space and len({len(each.scale) for each in self.calibrations.values()}) > 1:
            raise UserError("in joint space, both arms must have as many joints")

    def episode(self, index: int, recording: Recording) -> Episode:
        """Builds a recording's episode. Its images are decoded only when they are iterated over."""
        spec = self.spec
        fps, times_s = read_clock(recording, spec.fps)
        limbs = [
            self.arm(recording, side, gripper_values(recording, arm.gripper)) for side, arm in enumerate(spec.arms)
        ]
        limbs += [_hand(recording, hand, fps, left=side == 0) for side, hand in enumerate(spec.hands)]
        *stacked, joints = zip(*limbs, strict=True)
        positions, rotations, grippers, tracked = (np.stack(parts, axis=1) for parts in stacked)
        cameras = {}
        for camera, names in spec.cameras.items():
            if name := first_of(names, recording.cameras):
                cameras[camera] = _pictures(recording, name, spec.image_size)
        wordings = {text: instruction(spec.instruction, text) for text in set(recording.instructions)}
        return Episode(
            index=index,
            fps=fps,
            positions_m=positions,
            rotations=rotations,
            grippers=grippers,
            images=cameras,
            instructions=[wordings[text] for text in recording.instructions],
            head=_pose(recording, spec.head) if spec.head else None,
            tracked=tracked,
            joints=joints,
            times_s=times_s,
            lens=_lens(recording, spec.lens, spec.head) if spec.lens else None,
        )

    def arm(self, recording: Recording, side: int, gripper: Float[np.ndarray, " T"]) -> Limb:
        """Reads one arm, whose gripper has these recorded values. Without a chain, its tool stays at the origin."""
        arm, chain, count = self.spec.arms[side], self.chains[side], recording.frames
        joints = self._joints(recording, arm.joints, side) if arm.joints else np.empty((count, 0))
        if chain:
            position, rotation = chain.pose(joints)
            rotation = rotation @ arm.tool_axes
        elif arm.joints:
            position, rotation = np.zeros((count, 3)), np.tile(np.eye(3), (count, 1, 1))
        else:
            position, rotation = _pose(recording, arm)
        return Limb(position, rotation, _opening(arm.gripper, gripper), np.ones(count, bool), joints)

    def _joints(self, recording: Recording, joints: Joints, side: int) -> Table:
        chain, calibrated = self.chains[side], self.calibrations[side]
        values = numbers(recording, joints.column, joints.start, len(calibrated.scale))
        if joints.unit == "rad":
            # Only to catch degrees. A joint without limits is exempt, since it may wind up to any angle.
            _radians(values * (chain.turning & np.isfinite(chain.limits[:, 0]) if chain else 1), joints)
        return calibrated.to_physical(values)


def first_of(names: Sequence[str], present: Container[str]) -> str | None:
    """Returns the first of `names` that is in `present`, or None."""
    return next((name for name in names if name in present), None)


def numbers(
    recording: Recording, names: Sequence[str], start: int, count: int, stride: int = 1, finite: bool = True
) -> Table:
    """Reads `count` values from each row of the first column of `names` that the recording has.

    The values begin at `start`, `stride` apart. With `finite`, NaN and infinity are refused.
    """
    name = first_of(names, recording.columns)
    if name is None:
        raise UserError(f"there is no column '{names[0]}', only {', '.join(recording.columns):.600}; correct the spec")
    try:
        values = np.asarray(recording.columns[name](), np.float64)
        values = values.reshape(recording.frames, values.size // max(len(values), 1))
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"'{name}' must hold the same count of numbers in each of {recording.frames} rows") from None
    end = start + (count - 1) * stride + 1
    if values.shape[1] < end:
        raise UserError(f"'{name}' has {values.shape[1]} values, but the spec needs {end}")
    values = values[:, start:end:stride]
    if finite and not np.isfinite(values).all():
        raise UserError(f"'{name}' has missing or infinite values")
    return values


def gripper_values(recording: Recording, gripper: Gripper) -> Float[np.ndarray, " T"]:
    """Reads the recorded value that is in effect for a gripper at each frame."""
    values = numbers(recording, gripper.column, gripper.index, 1)[:, 0]
    return values[np.maximum(np.arange(len(values)) - gripper.delay, 0)]


def rotations(values: Table, form: str) -> Float[np.ndarray, "T 3 3"]:
    """Converts rotations in one of a spec's forms to matrices. Angles are in radians."""
    # SciPy refuses a read-only array, which is what Arrow gives, hence the copies.
    if form == "euler":
        return Rotation.from_euler("xyz", values.copy()).as_matrix()
    if form == "rotvec":
        return Rotation.from_rotvec(values.copy()).as_matrix()
    if form in ("xyzw", "wxyz"):
        worst = max(np.linalg.norm(values, axis=1), key=lambda length: abs(length - 1))
        if abs(worst - 1) > 0.02:
            raise UserError(
                f"a quaternion has length {worst:.3g}, not 1; the pose is missing, or the spec's start is off"
            )
        return Rotation.from_quat(values, scalar_first=form == "wxyz").as_matrix()
    if form == "6d":
        return frames.from_six_d(values)
    return values.reshape(len(values), 3, -1)[..., :3]


def _pictures(recording: Recording, camera: str, size: int) -> Iterator[bytes]:
    """Yields a camera's images. As a generator, it reads nothing until it is iterated over."""
    yield from recording.cameras[camera](size)


def _radians(values: Table, part: Turn | Joints) -> Table:
    """Converts angles to radians, and refuses radians so large that they must be degrees."""
    if part.unit == "deg":
        return np.radians(values)
    largest = np.abs(values).max()
    if largest > LARGEST_RADIANS:
        ticks = " or ticks" if isinstance(part, Joints) else ""
        raise UserError(f"'{part.column[0]}' reaches {largest:.0f} radians; is its unit deg{ticks}?")
    return values


def _point(recording: Recording, point: Point, finite: bool = True) -> Float[np.ndarray, "T 3"]:
    return numbers(recording, point.column, point.start, 3, point.stride, finite) * METRES[point.unit]


def _pose(recording: Recording, body: Body) -> Poses:
    turn = body.rotation
    assert body.position and turn
    values = numbers(recording, turn.column, turn.start, ROTATION_SIZES[turn.form])
    if turn.form in ("euler", "rotvec"):
        values = _radians(values, turn)
    return Poses(_point(recording, body.position), rotations(values, turn.form) @ body.tool_axes)


def _lens(recording: Recording, lens: Pinhole, head: Head | None) -> Lens:
    if recording.intrinsics is not None:
        focal = np.diag(recording.intrinsics)[:2].astype(float)
        centre = recording.intrinsics[:2, 2].astype(float)
        # A calibration for the same camera at another size has the same ratios.
        if not np.allclose(focal * lens.centre, centre * lens.focal, rtol=0.01):
            raise UserError(
                f"its camera has the focal length {focal.round(1).tolist()} and centre {centre.round(1).tolist()}, "
                f"but the spec has {list(lens.focal)} and {list(lens.centre)}; correct lens.focal and lens.centre"
            )
    if lens.fixed:
        values = np.tile(lens.fixed, (recording.frames, 1))
        pose = Poses(values[:, :3], rotations(values[:, 3:], "euler") @ Body(forward="z", down="y").tool_axes)
    else:
        camera = lens.pose or head
        assert camera  # the spec's validator demands one
        pose = _pose(recording, camera)
    return Lens(lens.size, lens.focal, lens.centre, pose)


def _opening(gripper: Gripper, values: Float[np.ndarray, " T"]) -> Float[np.ndarray, " T"]:
    """Converts a gripper's recorded values to how far it is open, and refuses any far outside its range."""
    middle, span = (gripper.open + gripper.closed) / 2, abs(gripper.open - gripper.closed)
    if np.abs(values - middle).max() > (0.5 + GRIPPER_SLACK) * span:
        raise UserError(
            f"the gripper runs from {values.min():.3g} to {values.max():.3g}, but the spec has closed = "
            f"{gripper.closed:g} and open = {gripper.open:g}"
        )
    return calibration.to_opening(gripper, values)


def _hand(recording: Recording, hand: Hand, fps: float, left: bool) -> Limb:
    points = hand.wrist, hand.index_knuckle, hand.little_knuckle, hand.thumb_tip, hand.index_tip
    if first_of(hand.wrist.column, recording.columns):
        keypoints = np.stack([_point(recording, point, finite=False) for point in points], axis=1)
    else:  # a recording of the other hand alone
        keypoints = np.zeros((recording.frames, len(points), 3))
    seen = hands.is_hand(keypoints)
    if hand.confidence and first_of(hand.confidence.column, recording.columns):
        seen &= numbers(recording, hand.confidence.column, hand.confidence.start, 1, finite=False)[:, 0] > 0
    keypoints, tracked = hands.bridge(keypoints, seen, fps)
    if hand.gripper:
        opening = _opening(hand.gripper, gripper_values(recording, hand.gripper))
    else:
        opening = 1.0 - _holding(keypoints, tracked, hand, fps)
    palm = hands.palm(keypoints[:, 0], keypoints[:, 1], keypoints[:, 2], left)
    return Limb(palm.positions_m, palm.rotations, opening, tracked, np.empty((recording.frames, 0)))


def _holding(
    keypoints: Float[np.ndarray, "T 5 3"], tracked: Bool[np.ndarray, " T"], hand: Hand, fps: float
) -> Bool[np.ndarray, " T"]:
    held = np.zeros(len(tracked), bool)
    for track in grasps.stretches(tracked):
        _, knuckle, _, thumb, index = np.moveaxis(100 * keypoints[track], 1, 0)
        held[track] = grasps.holding(knuckle, np.linalg.norm(thumb - index, axis=-1), fps, hand.closed_cm, hand.open_cm)
    return held


def instruction(settings: Instruction, text: str) -> str:
    """Picks the spec's choice among a text's wordings, or its default if all are blank."""
    parts = text.split(settings.separator) if settings.separator else [text]
    wordings = [part.strip() for part in parts if any(map(str.isalnum, part))]
    if wordings:
        return wordings[0] if settings.part == "first" else wordings[-1]
    if not settings.default:
        raise UserError(f"its instruction is blank ({text!r}); give one with instruction.default=TEXT")
    return settings.default
