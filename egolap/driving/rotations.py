"""Writes rotations in a spec's forms: the inverse of `data.interpret.rotations`."""

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from egolap.language import frames


def to_form(
    rotations: Float[np.ndarray, "T 3 3"], form: str, near: Float[np.ndarray, " size"]
) -> Float[np.ndarray, "T values"]:
    """Converts a path of rotations to `form`, with angles in radians. Of a 4 × 4 transform, it gives the 3 × 3 part.

    Most forms can write one rotation in several ways. These values go on from `near` without a jump, since a gripper
    that points down is often at a half turn, just where they would wrap.
    """
    if form == "6d":
        return frames.six_d(rotations)
    if form in ("3x3", "4x4"):
        return rotations.reshape(-1, 9)
    if form == "euler":
        return np.unwrap(np.vstack([near, frames.euler(rotations)]), axis=0)[1:]
    rows = [near]
    for rotation in Rotation.from_matrix(rotations):
        if form == "rotvec":
            vector = rotation.as_rotvec()
            ways = [vector, vector * (1 - 2 * np.pi / max(float(np.linalg.norm(vector)), 1e-9))]
        else:
            quaternion = rotation.as_quat(scalar_first=form == "wxyz")
            ways = [quaternion, -quaternion]
        rows.append(ways[np.linalg.norm(np.array(ways) - rows[-1], axis=1).argmin()])
    return np.array(rows[1:])
