"""Images by ray casting."""

import functools
from typing import NamedTuple

import mujoco
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from egolap.sim.looks import LOOKS, STANDARD, Look


class View(NamedTuple):
    image: UInt8[np.ndarray, "S S 3"]
    geoms: Int[np.ndarray, "S S"]  # the one that each pixel shows, or −1


def render(model: mujoco.MjModel, data: mujoco.MjData, name: str, size: int, look: Look = LOOKS[STANDARD]) -> View:
    camera, count = data.camera(name), size**2
    rays = _rays(float(model.camera(name).fovy[0]), size) @ camera.xmat.reshape(3, 3).T
    hits, distances, normals = np.empty(count, np.int32), np.empty(count), np.empty(3 * count)
    mujoco.mj_multiRay(model, data, camera.xpos, rays.ravel(), None, True, -1, hits, distances, normals, count, 10.0)
    facing = np.maximum(normals.reshape(-1, 3) @ np.array(look.light_direction), 0)
    shade = look.light_strength * (140 + 115 * facing) * (hits >= 0)
    image = (model.geom_rgba[hits, :3] * shade[:, None]).astype(np.uint8)
    return View(image.reshape(size, size, 3), hits.reshape(size, size))


def box(shown: Bool[np.ndarray, "S S"]) -> Float[np.ndarray, "2 2"]:
    """The corners (y, x) around some pixels, as shares of the image."""
    pixels = np.argwhere(shown)
    return np.stack([pixels.min(0), pixels.max(0) + 1]) / len(shown)


@functools.cache
def _rays(field_deg: float, size: int) -> Float[np.ndarray, "pixels 3"]:
    """Through the pixels' centres. A camera looks along its −z, with y up."""
    across = ((np.arange(size) + 0.5) / size * 2 - 1) * np.tan(np.radians(field_deg / 2))
    right, up = np.meshgrid(across, -across)
    return np.stack([right, up, -np.ones_like(up)], axis=-1).reshape(-1, 3)
