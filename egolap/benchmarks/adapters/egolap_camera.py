"""A MuJoCo camera for small images, which a CPU renders in a few milliseconds."""

import copy
from typing import Any

import numpy as np
from egolap_offscreen import context, mujoco

FINE_MESH = 1000  # triangles
CELL_M = 0.02  # about two pixels


class PlainCamera:
    """Renders without shadows, reflections or antialiasing, and with fine meshes simplified. Physics is untouched."""

    def __init__(self, model: Any, name: str, size: int) -> None:
        self._model, self._size = model, size
        self._camera, self._options = mujoco.MjvCamera(), mujoco.MjvOption()
        self._camera.type, self._camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, model.camera(name).id
        self._scene = mujoco.MjvScene(model, model.ngeom + model.nsite)
        for effect in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self._scene.flags[effect] = False

        plain = copy.copy(model)
        for mesh in np.flatnonzero(plain.mesh_facenum > FINE_MESH).tolist():
            _simplify(plain, mesh)
        quality = plain.vis.quality
        quality.shadowsize = quality.offsamples = 0
        quality.numslices, quality.numstacks, quality.numquads = 10, 4, 1
        plain.vis.global_.offwidth = plain.vis.global_.offheight = size
        context(size)
        self._context = mujoco.MjrContext(plain, mujoco.mjtFontScale.mjFONTSCALE_50)

    def render(self, data: Any) -> np.ndarray:
        """Returns the view as (size, size, 3) bytes, with the bottom row first, as OpenGL has it."""
        image, viewport = np.empty((self._size, self._size, 3), np.uint8), mujoco.MjrRect(0, 0, self._size, self._size)
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self._model, data, self._options, None, self._camera, everything, self._scene)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        mujoco.mjr_render(viewport, self._scene, self._context)
        mujoco.mjr_readPixels(image, None, viewport, self._context)
        return image


def _simplify(model: Any, mesh: int) -> None:
    """Merges the vertices in each cell of a grid, and drops the triangles that collapse."""
    vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
    cells = np.round(vertices / CELL_M).astype(int) @ [1, 1 << 16, 1 << 32]
    _, first, cell, counts = np.unique(cells, return_index=True, return_inverse=True, return_counts=True)
    vertices[first] = np.stack([np.bincount(cell, axis) / counts for axis in vertices.T], axis=1)

    rows = model.mesh_faceadr[mesh] + np.arange(model.mesh_facenum[mesh])
    faces = model.mesh_face[rows] = first[cell][model.mesh_face[rows]]
    kept = rows[(faces != np.roll(faces, 1, axis=1)).all(1)]
    for array in (model.mesh_face, model.mesh_facenormal, model.mesh_facetexcoord):
        array[rows[: len(kept)]] = array[kept]
    model.mesh_facenum[mesh] = len(kept)
