"""The record that every source of recordings yields."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

import numpy as np
from jaxtyping import Bool, Float, UInt8

from egolap.errors import UserError

Camera = Literal["base", "left_wrist", "right_wrist"]
CAMERAS: tuple[Camera, ...] = get_args(Camera)
FASTEST = 8.0  # m/s, at the 90th percentile; a thrown punch is about this
MAX_FRAMES = 1_000_000
DROPPED_STEP = 1.5  # frames; a step in time this long or longer has skipped one


class Poses(NamedTuple):
    """The positions and rotation matrices of one or more bodies, at each frame."""

    positions_m: Float[np.ndarray, "T *arms 3"]
    rotations: Float[np.ndarray, "T *arms 3 3"]


class Commands(NamedTuple):
    """Where the tools had been told to go, at each frame."""

    positions_m: Float[np.ndarray, "T A 3"]
    rotations: Float[np.ndarray, "T A 3 3"]
    grippers: Float[np.ndarray, "T A"]


class Lens(NamedTuple):
    """The base camera's pinhole calibration. Each pair is in pixels, across and then down, from the corner."""

    size: tuple[int, int]
    focal: tuple[float, float]
    centre: tuple[float, float]
    pose: Poses  # for each frame, in the tools' fixed frame; columns: the view's forward, left and up


@dataclass(frozen=True, kw_only=True)
class Episode:
    """Measured tool poses in a fixed frame. With two arms, the left comes first.

    A tool's up is opposite to the way that it approaches, so a gripper that points straight down has the identity.
    """

    index: int
    fps: float
    positions_m: Float[np.ndarray, "T A 3"]
    rotations: Float[np.ndarray, "T A 3 3"]  # columns: the tool's forward, left and up
    grippers: Float[np.ndarray, "T A"]  # 1 is open
    images: Mapping[Camera, Iterable[UInt8[np.ndarray, "height width 3"] | bytes]]  # RGB, or JPEG or PNG files
    instructions: Sequence[str]  # one for each frame
    rationales: Sequence[str] = ()  # none, or one for each frame; blank where a frame has none
    subtasks: Sequence[str] = ()  # likewise
    boxes: Sequence[str] = ()  # likewise, of the base camera's image, from `grounding.write_boxes`
    lens: Lens | None = None  # with it, samples get traces
    head: Poses | None = None  # of a head camera, in the same fixed frame, with the same columns
    tracked: Bool[np.ndarray, "T A"] | None = None  # false where a hand is missing, and its pose means nothing
    times_s: Float[np.ndarray, " T"] | None = None  # of each frame, if they are not 1 / fps apart
    commands: Commands | None = None  # if given, chunks are cut from these, and so keep how hard a tool pushed
    joints: Sequence[Float[np.ndarray, "T joints"]] = ()  # each arm's, in radians; the `joint` frame uses them alone

    def __post_init__(self) -> None:
        problem = self._shape_problem() or self._value_problem()
        if problem:
            raise UserError(f"episode {self.index} {problem}")
        if self.commands and self.commanded.grippers.shape != self.grippers.shape:
            raise UserError(f"episode {self.index} needs a command for each frame and arm")

    @functools.cached_property
    def commanded(self) -> "Episode":
        """This episode, with its commands in place of its measured poses."""
        return replace(self, **self.commands._asdict(), commands=None) if self.commands else self

    @functools.cached_property
    def ticks(self) -> Float[np.ndarray, " T"]:
        """When each frame was taken, in steps of 1 / fps from the first."""
        if self.times_s is None:
            return np.arange(len(self.grippers), dtype=np.float64)
        times = np.asarray(self.times_s, np.float64)
        return ((times - times[0]) * self.fps).round(3)  # so that a timestamp's rounding leaves a whole step whole

    @property
    def dropped_frames(self) -> int:
        """The number of frames that the recorder skipped, judged by the gaps in time."""
        steps = np.diff(self.ticks)
        return int((steps[steps >= DROPPED_STEP].round() - 1).sum())

    @property
    def _poses(self) -> list[Poses]:
        """The poses of the tools, and then of any cameras."""
        poses = [Poses(self.positions_m, self.rotations)]
        if self.head:
            poses.append(self.head)
        if self.lens:
            poses.append(self.lens.pose)
        return poses

    def _shape_problem(self) -> str | None:
        frames, arms = len(self.positions_m), np.shape(self.grippers)[-1]
        if not 2 <= frames <= MAX_FRAMES:
            return f"has {frames} frame(s), and needs from 2 to {MAX_FRAMES}; remove or split it"
        shapes = [np.shape(each) for each in (self.grippers, *itertools.chain(*self._poses))]
        expected = [(frames, arms), (frames, arms, 3), (frames, arms, 3, 3)]
        for _ in self._poses[1:]:  # the cameras
            expected += [(frames, 3), (frames, 3, 3)]
        if arms not in (1, 2) or shapes != expected:
            return "needs positions [frames, arms, 3], rotations [frames, arms, 3, 3] and grippers [frames, arms]"
        optional = {len(texts) for texts in (self.rationales, self.subtasks, self.boxes)}
        if isinstance(self.instructions, str) or len(self.instructions) != frames or optional - {0, frames}:
            return "needs one instruction, and at most one rationale, subtask and list of boxes, for each frame"
        if self.times_s is not None and np.shape(self.times_s) != (frames,):
            return "needs one time for each frame, or none"
        if not set(self.images) <= set(CAMERAS):
            return f"may have only the cameras {', '.join(CAMERAS)}"
        return None

    def _value_problem(self) -> str | None:
        if not all(np.isfinite(each).all() for each in (self.grippers, *itertools.chain(*self._poses))):
            return "has NaN or infinite poses; repair or remove it"
        if not 0 < self.fps <= 1000:
            return f"has {self.fps} frames a second; give a rate up to 1000"
        if not (np.isfinite(self.ticks).all() and (np.diff(self.ticks) > 0).all()):
            return "has times that do not rise from frame to frame; give them in seconds"
        for _, rotations in self._poses:
            if np.abs(rotations @ rotations.mT - np.eye(3)).max() > 0.05 or np.linalg.det(rotations).min() < 0:
                return "has rotations that are not rotation matrices; check their form"
        if self.grippers.min() < -0.1 or self.grippers.max() > 1.1:
            return "has grippers outside 0 (closed) to 1 (open); scale them"
        speeds = np.linalg.norm(np.diff(self.positions_m, axis=0), axis=-1) * self.fps
        speed = np.percentile(speeds.max(1) / np.diff(self.ticks), 90)
        if speed > FASTEST:
            return f"moves at {speed:.0f} m/s; are its positions in millimetres, not metres?"
        return None
