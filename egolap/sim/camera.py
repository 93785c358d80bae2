"""Renders images by ray casting, which needs no OpenGL."""

import functools
from typing import NamedTuple

import mujoco
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from egolap.sim.looks import LOOKS, STANDARD, Look

AMBIENT, DIFFUSE = 140, 115  # together, the 255 of a white surface that faces the light
MAX_DISTANCE_M = 10.0


class View(NamedTuple):
    """A camera's image, and its segmentation."""

    image: UInt8[np.ndarray, "S S 3"]
    geoms: Int[np.ndarray, "S S"]  # the id of the geom that each pixel shows, or −1


def render(model: mujoco.MjModel, data: mujoco.MjData, name: str, size: int, look: Look = LOOKS[STANDARD]) -> View:
    """Casts one ray through each pixel of the camera `name`, and shades what it hits by Lambert's law."""
    camera = data.camera(name)
    rays = _pixel_rays(float(model.camera(name).fovy[0]), size) @ camera.xmat.reshape(3, 3).T
    count = size**2
    geoms = np.empty(count, np.int32)
    distances = np.empty(count)
    normals = np.empty(3 * count)
    mujoco.mj_multiRay(
        model, data, camera.xpos, rays.ravel(), None, True, -1, geoms, distances, normals, count, MAX_DISTANCE_M
    )

    facing = np.maximum(normals.reshape(-1, 3) @ np.array(look.light_direction), 0)
    brightness = look.light_strength * (AMBIENT + DIFFUSE * facing)
    brightness[geoms < 0] = 0
    colours = model.geom_rgba[:, :3].astype(float).take(geoms, axis=0)  # several times quicker than indexing
    image = (colours * brightness[:, None]).astype(np.uint8)
    return View(image.reshape(size, size, 3), geoms.reshape(size, size))


def bounding_box(mask: Bool[np.ndarray, "S S"]) -> Float[np.ndarray, "2 2"]:
    """Finds the top-left and bottom-right corners (y, x) around a mask's pixels, as fractions of the image."""
    rows, columns = mask.nonzero()
    return np.array([[rows.min(), columns.min()], [rows.max() + 1, columns.max() + 1]]) / len(mask)


@functools.cache
def _pixel_rays(field_deg: float, size: int) -> Float[np.ndarray, "pixels 3"]:
    """Computes the directions through the pixels' centres. A camera looks along its −z, with y up."""
    centres = (np.arange(size) + 0.5) / size * 2 - 1
    across = centres * np.tan(np.radians(field_deg / 2))
    right, up = np.meshgrid(across, -across)
    return np.stack([right, up, -np.ones_like(up)], axis=-1).reshape(-1, 3)
