"""The record that every source of recordings yields."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from jaxtyping import Float, UInt8

from egolap.errors import UserError

Camera = Literal["base", "left_wrist", "right_wrist"]
CAMERAS: tuple[Camera, ...] = get_args(Camera)


@dataclass(frozen=True, kw_only=True)
class Episode:
    """Measured tool poses in the base frame, at a steady rate. With two arms, the left comes first."""

    index: int
    fps: float
    positions_m: Float[np.ndarray, "T A 3"]
    rotations: Float[np.ndarray, "T A 3 3"]
    grippers: Float[np.ndarray, "T A"]  # 1 is open
    images: Mapping[Camera, Iterable[UInt8[np.ndarray, "height width 3"]]]
    instructions: Sequence[str]  # one for each frame
    rationales: Sequence[str] = ()  # none, or one for each frame; blank where a frame has none

    def __post_init__(self) -> None:
        frames = len(self.positions_m)
        if frames < 2:
            raise UserError(f"episode {self.index} has {frames} frame(s), which show no motion; remove it")
        if len(self.instructions) != frames or len(self.rationales) not in (0, frames):
            raise UserError(f"episode {self.index} needs one instruction, and at most one rationale, for each frame")
        if not all(np.isfinite(values).all() for values in (self.positions_m, self.rotations, self.grippers)):
            raise UserError(f"episode {self.index} has NaN or infinite poses; repair or remove it")
