"""Robot specs: which columns of a recording mean what. Embodiments differ by this data, never by name."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from jaxtyping import Float
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from egolap.config import loading
from egolap.config.base import Settings
from egolap.data.episode import Camera
from egolap.files import PathLike

PRESETS = Path(__file__).parent / "specs"
Direction = Literal["x", "y", "z", "-x", "-y", "-z"]


class Joints(Settings):
    column: str
    start: NonNegativeInt = 0
    """Where in the column the arm's joints begin. They follow in the URDF's order, from the base outward."""
    unit: Literal["rad", "deg"] = "rad"
    link: str
    """The URDF link whose pose is the tool's."""


class Gripper(Settings):
    column: str
    index: NonNegativeInt = 0
    closed: float
    """The recorded value of a closed gripper."""
    open: float

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if self.open == self.closed:
            raise ValueError("open and closed must differ")
        return self


class Arm(Settings):
    joints: Joints
    gripper: Gripper
    forward: Direction = "x"
    """The link's axis that is "forward" while the gripper points straight down."""
    down: Direction = "z"
    """The link's axis along which the gripper approaches."""

    @property
    def tool_axes(self) -> Float[np.ndarray, "3 3"]:
        """Columns: forward, left and up, in the link's frame."""
        forward, down = (np.eye(3)["xyz".index(d[-1])] * (-1 if "-" in d else 1) for d in (self.forward, self.down))
        return np.stack([forward, np.cross(forward, down), -down], axis=1)

    @model_validator(mode="after")
    def _perpendicular(self) -> Self:
        if self.forward[-1] == self.down[-1]:
            raise ValueError("forward and down must be different axes")
        return self


class Layout(Settings):
    """How episodes become a training set."""

    frame: Literal["base", "tool"]
    """The action frame. The paper uses `tool` for one arm with a wrist camera, and otherwise `base`."""
    holdout_every: Annotated[int, Field(ge=2)] = 10
    """Episodes whose index is a multiple of this are held out."""
    image_size: PositiveInt = 224
    """Larger images are shrunk until their longer side is this."""


class Spec(Layout):
    cameras: Annotated[dict[Camera, str], Field(min_length=1)]
    """The recording's name for each camera. A single arm's wrist camera is `left_wrist`."""
    arms: Annotated[list[Arm], Field(min_length=1, max_length=2)]


def load_spec(source: PathLike, overrides: Iterable[str] = ()) -> Spec:
    return Spec.parse(loading.override(loading.read_toml(loading.find(source, PRESETS)), overrides), str(source))
