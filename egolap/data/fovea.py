"""A foveated image: views that are centred on the tool, from a sharp and narrow one to a coarse and wide one.

Like a wrist camera, they show things relative to the tool. So what is learnt at one place holds at every other.
"""

import math

import numpy as np
import simplejpeg
from jaxtyping import Float, UInt8
from PIL import Image

from egolap.config.model import FoveaConfig
from egolap.data.images import Picture

NEAREST = 1e-6  # in depth, so that a tool behind the camera is off the image, and not mirrored into it


def project(config: FoveaConfig, position: Float[np.ndarray, " 3"]) -> Float[np.ndarray, " 2"]:
    """Finds a point in the image, in fractions across and down. One outside it is moved to the nearest edge."""
    *across_and_down, depth = np.array(config.projection) @ np.append(position, 1)
    return (np.array(across_and_down) / max(depth, NEAREST)).clip(0, 1)


def foveate(
    config: FoveaConfig, picture: Picture, position: Float[np.ndarray, " 3"], size: int
) -> UInt8[np.ndarray, "S S 3"]:
    """Tiles the four views in reading order. What lies beyond the image's edges is black."""
    image = Image.fromarray(simplejpeg.decode_jpeg(picture) if isinstance(picture, bytes) else picture)
    margin = math.ceil(max(image.size) / 2)
    padded = image.crop((-margin, -margin, image.width + margin, image.height + margin))
    centre = margin + project(config, position) * image.size
    views = []
    for width in config.widths:
        half = np.multiply(width / 2, image.size)
        box = (*(centre - half).tolist(), *(centre + half).tolist())  # in fractions of a pixel
        views.append(np.asarray(padded.resize((size // 2, size // 2), Image.Resampling.BILINEAR, box)))
    return np.vstack([np.hstack(views[:2]), np.hstack(views[2:])])
