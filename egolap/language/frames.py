"""Poses and egocentric frames. Axes are x forward, y left, z up; Euler angles are extrinsic XYZ."""

import warnings

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

Position = Float[np.ndarray, "... 3"]
Matrix = Float[np.ndarray, "... 3 3"]


def into_frame(
    frame_position: Position, frame_rotation: Matrix, position: Position, rotation: Matrix
) -> tuple[Position, Matrix]:
    """Eq. 3: a pose as seen from a frame."""
    inverse = frame_rotation.mT
    return (inverse @ (position - frame_position)[..., None])[..., 0], inverse @ rotation


def displacement(
    start_position: Position, start_rotation: Matrix, position: Position, rotation: Matrix
) -> Float[np.ndarray, "... 6"]:
    """§3.3: Δp in the frame's axes, then ΔR = R₀ᵀR₁ as Euler angles about the tool's own axes."""
    return np.concatenate([position - start_position, euler(start_rotation.mT @ rotation)], axis=-1)


def euler(rotation: Matrix) -> Float[np.ndarray, "... 3"]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Gimbal lock")  # the angles are still right, only not unique
        return Rotation.from_matrix(rotation.reshape(-1, 3, 3)).as_euler("xyz").reshape(rotation.shape[:-1])


def six_d(rotation: Matrix) -> Float[np.ndarray, "... 6"]:
    """The first column, then the second."""
    return np.concatenate([rotation[..., 0], rotation[..., 1]], axis=-1)
