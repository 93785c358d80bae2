"""Images by ray casting."""

import functools

import mujoco
import numpy as np
from jaxtyping import Float, UInt8

LIGHT = np.array([-0.3, 0.2, 0.93])


def render(model: mujoco.MjModel, data: mujoco.MjData, name: str, size: int) -> UInt8[np.ndarray, "S S 3"]:
    camera, count = data.camera(name), size**2
    rays = _rays(float(model.camera(name).fovy[0]), size) @ camera.xmat.reshape(3, 3).T
    hits, distances, normals = np.empty(count, np.int32), np.empty(count), np.empty(3 * count)
    mujoco.mj_multiRay(model, data, camera.xpos, rays.ravel(), None, True, -1, hits, distances, normals, count, 10.0)
    shade = (140 + 115 * np.maximum(normals.reshape(-1, 3) @ LIGHT, 0)) * (hits >= 0)
    return (model.geom_rgba[hits, :3] * shade[:, None]).astype(np.uint8).reshape(size, size, 3)


@functools.cache
def _rays(field_deg: float, size: int) -> Float[np.ndarray, "pixels 3"]:
    """Through the pixels' centres. A camera looks along its −z, with y up."""
    across = ((np.arange(size) + 0.5) / size * 2 - 1) * np.tan(np.radians(field_deg / 2))
    right, up = np.meshgrid(across, -across)
    return np.stack([right, up, -np.ones_like(up)], axis=-1).reshape(-1, 3)
