"""Robot specs: which columns of a recording mean what. Embodiments differ by this data, never by name."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from jaxtyping import Float
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from egolap.config import loading
from egolap.config.base import COMMAS, Settings
from egolap.config.model import ARM_STATE
from egolap.data.episode import Camera
from egolap.files import PathLike
from egolap.language.prompt import Space

PRESETS = Path(__file__).parent / "specs"
SPEC_FILE = "spec.json"  # in a dataset that was prepared from a recording: the resolved spec
Direction = Literal["x", "y", "z", "-x", "-y", "-z"]
Doubt = Literal["still-gripper", "still-arm", "small-angles", "joint-limits", "joint-unit", "rotation-form"]
# A name, or several of which the first that a recording has is used.
Names = Annotated[list[str], BeforeValidator(lambda x: [x] if isinstance(x, str) else x), Field(min_length=1)]
ROTATION_SIZES = {"euler": 3, "rotvec": 3, "xyzw": 4, "wxyz": 4, "6d": 6, "3x3": 9, "4x4": 12}
MAX_JOINTS = ARM_STATE - 1  # so that with its gripper, an arm fits the state of one given by its pose
METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001}


class Slice(Settings):
    """Where some values lie in a recording."""

    column: Names
    start: NonNegativeInt = 0
    """Where the values begin, in the column's flattened row."""


class Point(Slice):
    """Where a 3-D position lies in a recording, and its unit."""

    stride: PositiveInt = 1
    """Between x, y and z. In a 4 × 4 transform they start at 3, with a stride of 4."""
    unit: Literal["m", "cm", "mm"] = "m"


class Turn(Slice):
    """Where a rotation lies in a recording, and its form."""

    form: Literal["euler", "rotvec", "xyzw", "wxyz", "6d", "3x3", "4x4"]
    """`euler` is extrinsic XYZ, `xyzw` and `wxyz` are quaternions, `6d` is two columns, and matrices are row-major."""
    unit: Literal["rad", "deg"] = "rad"


class Mount(Settings):
    """Where a link is that the description lacks, as a URDF's fixed joint would say it."""

    parent: str
    xyz: tuple[float, float, float] = (0, 0, 0)
    """In metres."""
    rpy: tuple[float, float, float] = (0, 0, 0)
    """In radians."""
    robot: str = ""
    """It applies only to a description whose robot has this in its name."""


class Joints(Slice):
    """Where an arm's joint values lie in a recording. They are in the description's order, from the base outward."""

    unit: Literal["rad", "deg", "percent", "ticks"] = "rad"
    """`percent` runs from -100 to 100, between a joint's limits. `ticks` are a servo's raw counts."""
    ticks_per_turn: PositiveFloat = 4096
    zero: Annotated[list[float], COMMAS] = []
    """Each joint's recorded value at the description's zero. By default 0, or half a turn of ticks."""
    sign: Annotated[list[int], COMMAS] = []
    """-1 for each joint that is recorded against the description's direction, and 1 for the others."""
    link: str = ""
    """The link, body or site whose pose is the tool's. Without one, the arm is trained in joint space."""
    mount: Mount | None = None
    count: Annotated[int, Field(ge=1, le=MAX_JOINTS)] | None = None
    """How many joints there are, if no description says so."""
    maybe_percent: bool = False
    """This robot is also recorded in `percent`, so degrees that never pass 100 are doubted."""

    @model_validator(mode="after")
    def _signs(self) -> Self:
        if not set(self.sign) <= {-1, 1}:
            raise ValueError("each sign must be 1 or -1")
        return self


class Gripper(Settings):
    """Where a gripper's value lies in a recording, and which values mean open and closed."""

    column: Names
    index: NonNegativeInt = 0
    closed: float
    """The recorded value of a closed gripper."""
    open: float
    opens_at: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The fraction of the way from closed to open at which it counts as open."""
    delay: NonNegativeInt = 0
    """Frames until a command is in effect."""

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if self.open == self.closed:
            raise ValueError("open and closed must differ")
        return self


class Body(Settings):
    """A rigid body's pose in a recording, and which of its axes point forward and down."""

    position: Point | None = None
    rotation: Turn | None = None
    forward: Direction = "x"
    """The axis that is "forward" while the gripper points straight down."""
    down: Direction = "z"
    """The axis along which the gripper approaches."""

    @property
    def tool_axes(self) -> Float[np.ndarray, "3 3"]:
        """The matrix whose columns are the tool's forward, left and up, in the recorded frame."""
        forward, down = _unit_vector(self.forward), _unit_vector(self.down)
        return np.stack([forward, np.cross(forward, down), -down], axis=1)

    @model_validator(mode="after")
    def _perpendicular(self) -> Self:
        if self.forward[-1] == self.down[-1]:
            raise ValueError("forward and down must be different axes")
        return self


class Arm(Body):
    """A robot arm: its gripper, and its tool's pose or else its joints."""

    joints: Joints | None = None
    gripper: Gripper

    @model_validator(mode="after")
    def _has_pose(self) -> Self:
        by_joints = self.joints and not self.position and not self.rotation
        by_pose = self.position and self.rotation and not self.joints
        if not (by_joints or by_pose):
            raise ValueError("an arm needs either joints, or a position and a rotation")
        return self


class Head(Body):
    """A head camera's pose. The default axes are a camera's optical ones."""

    position: Point
    rotation: Turn
    forward: Direction = "z"
    down: Direction = "y"


class Pinhole(Settings):
    """The base camera's calibration, for traces. Each pair is in pixels, across and then down."""

    size: tuple[PositiveInt, PositiveInt]
    focal: tuple[PositiveFloat, PositiveFloat]
    centre: tuple[float, float]
    pose: Head | None = None
    """By default, the head's."""
    fixed: tuple[float, float, float, float, float, float] | None = None
    """In place of `pose`: x, y, z in metres, and extrinsic XYZ angles in radians, of its optical axes."""


class Hand(Settings):
    """A human hand, whose pose and grip come from five keypoints. Publishers' hand axes differ, and may be wrong."""

    wrist: Point
    index_knuckle: Point
    little_knuckle: Point
    thumb_tip: Point
    index_tip: Point
    confidence: Slice | None = None
    """If a recording has it, a hand counts as missing where it is not above zero."""
    closed_cm: PositiveFloat = 3
    """The gap between the thumb and index tips in a pinch."""
    open_cm: PositiveFloat = 9
    """That of an open hand. A pinch ends halfway between the two."""
    gripper: Gripper | None = None
    """A column that says when the hand holds something. Without it, that is estimated from the keypoints."""


class Instruction(Settings):
    """How a recording's task text becomes an instruction."""

    separator: str = ""
    """Where one text holds several wordings or languages."""
    part: Literal["first", "last"] = "first"
    """Which of those that are not blank to take."""
    default: str = ""
    """For episodes that have none."""


class Layout(Settings):
    """How episodes become a dataset."""

    frame: Space
    """The action frame, or `joint` for joint space.

    The paper uses `tool` for one arm with a wrist camera, `head` for people, and else `base`.
    """
    category: str = ""
    """Datasets of one category share their statistics. By default `one-arm`, `two-arm` or `human`."""
    holdout_every: Annotated[int, Field(ge=2)] = 10
    """Episodes whose index is a multiple of this are held out."""
    image_size: Annotated[int, Field(ge=8, le=2048)] = 224
    """Larger images are shrunk until their longer side is this."""
    drop_idle: bool = False
    """Leave out windows in which no arm moves and no gripper changes."""


class Spec(Layout):
    """A robot spec: which of a recording's columns and cameras mean what, and how they become a dataset."""

    frame: Space | None = None  # type: ignore[assignment]
    """By default, the paper's choice for the arms and cameras that are found."""
    fps: PositiveFloat | None = None
    """For a format that does not record it, or to choose between a stated rate and timestamps that disagree."""
    cameras: dict[Camera, Names]
    """The recording's name for each camera. A single arm's wrist camera is `left_wrist`, and a head camera `base`."""
    arms: Annotated[list[Arm], Field(max_length=2)] = []
    hands: Annotated[list[Hand], Field(max_length=2)] = []
    head: Head | None = None
    lens: Pinhole | None = None
    instruction: Instruction = Instruction()
    allow: list[Doubt] = []
    """Implausible findings that are in fact right."""
    recognise: str = ""
    """For a preset: a regular expression for its robot's type or column names, by which `inspect` knows it."""

    @property
    def in_joint_space(self) -> bool:
        """Whether states and actions are joint angles, and not tool poses."""
        if self.frame:
            return self.frame == "joint"
        return any(arm.joints and not arm.joints.link for arm in self.arms)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.arms) == bool(self.hands) or len(self.hands) == 1:
            raise ValueError("give one or two arms, or else two hands, left first")
        if (self.hands or self.frame == "head") and not self.head:
            raise ValueError("hands, and the head frame, need the head's pose")
        if self.in_joint_space and (self.head or self.lens or not all(arm.joints for arm in self.arms)):
            raise ValueError("in joint space, every arm needs its joints, and there is no head or lens")
        if self.lens and "base" not in self.cameras:
            raise ValueError("a lens is the base camera's, and there is none")
        if self.lens:
            has_both = self.lens.fixed and self.lens.pose
            has_none = not (self.lens.fixed or self.lens.pose or self.head)
            if has_both or has_none:
                raise ValueError("a lens needs one of `pose`, `fixed` and the head's pose")
        return self


def load_spec(source: PathLike, overrides: Iterable[str] = ()) -> Spec:
    """Loads a spec from a preset's name or a TOML file, and applies `key=value` overrides."""
    return Spec.parse(loading.override(loading.read_extended(source, PRESETS), overrides), str(source))


def _unit_vector(direction: Direction) -> Float[np.ndarray, " 3"]:
    axis = np.eye(3)["xyz".index(direction[-1])]
    return -axis if direction.startswith("-") else axis
