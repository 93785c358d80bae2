"""A foveated image: views that are centred on the tool, from a sharp and narrow one to a coarse and wide one.

Like a wrist camera, they show things relative to the tool. So what is learnt at one place holds at every other.
"""

from collections.abc import Sequence

import einops
import numpy as np
import simplejpeg
from jaxtyping import Float, UInt8

from egolap.config.model import FoveaConfig
from egolap.data.images import Picture

NEAREST = 1e-6  # in depth, so that a tool behind the camera is off the image, and not mirrored into it


def project(config: FoveaConfig, position: Float[np.ndarray, " 3"]) -> Float[np.ndarray, " 2"]:
    """Finds a point in the image, in fractions across and down. One outside it is moved to the nearest edge."""
    *across_and_down, depth = np.array(config.projection) @ [*position, 1]
    return (np.array(across_and_down) / max(depth, NEAREST)).clip(0, 1)


def foveate(
    config: FoveaConfig, picture: Picture, position: Float[np.ndarray, " 3"], size: int
) -> UInt8[np.ndarray, "S S 3"]:
    """Tiles the four views in reading order. What lies beyond the image's edges is black."""
    image = simplejpeg.decode_jpeg(picture) if isinstance(picture, bytes) else picture
    height, width, _ = image.shape
    across, down = project(config, position)
    rows = _resampling(down, config.widths, height, size // 2)
    columns = _resampling(across, config.widths, width, size // 2)
    # A product for each view and colour is too small for BLAS to start threads, which would spin beside JAX's.
    planes = np.ascontiguousarray(image.transpose(2, 0, 1), np.float32)
    views = (rows[:, None] @ planes @ columns[:, None].mT).round().astype(np.uint8)
    return einops.rearrange(views, "(down across) colour y x -> (down y) (across x) colour", down=2)


def _resampling(centre: float, widths: Sequence[float], pixels: int, count: int) -> Float[np.ndarray, "V count pixels"]:
    """The matrices that resample one axis of an image for each view, with an antialiasing triangle filter."""
    strides = np.array(widths, np.float32)[:, None, None] * pixels / count
    middles = float(centre) * pixels + strides * np.arange(0.5 - count / 2, count / 2, dtype=np.float32)[:, None]
    reach = np.maximum(strides, 1)
    weights = np.maximum(0, reach - np.abs(np.arange(0.5, pixels, dtype=np.float32) - middles))
    return weights / np.maximum(weights.sum(-1, keepdims=True), reach**2)  # less than 1 in all past an edge
