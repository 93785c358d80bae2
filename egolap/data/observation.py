"""What a robot sees at one moment: as recorded or sent, and as a batch of arrays for the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from egolap.data.episode import Camera


@dataclass(frozen=True)
class Observation:
    """One moment, in physical units. Datasets, environments and clients all give this."""

    instruction: str
    images: Mapping[Camera, Any]
    """For each camera that is there, a uint8 array of shape (height, width, 3), or a JPEG file's bytes."""
    state: Float[np.ndarray, " state"]
    """For each arm: position in metres, the first two columns of its rotation, and the gripper (1 is open)."""
    embodiment: str | None = None
    """Which robot it is, if a checkpoint knows several."""


class ObservationBatch(NamedTuple):
    """Observations as the model takes them. The masks are false for absent cameras and for padding."""

    pixels: Shaped[Any, "B C S S 3"]  # uint8, or floats from 0 to 255 once augmented
    camera_mask: Bool[np.ndarray, "B C"]
    prompt: Int[np.ndarray, "B L"]
    prompt_mask: Bool[np.ndarray, "B L"]
    state: Float[np.ndarray, "B state"] | None = None  # normalised; only for a model with a state token
    instruction: Int[np.ndarray, "B L"] | None = None  # its tokens alone; only for a model with keypoints
    encoded: Shaped[np.ndarray, "B I D"] | None = None  # the frozen encoder's output, if it was stored
