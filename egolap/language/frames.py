"""Poses and egocentric frames. Axes are x forward, y left, z up; Euler angles are extrinsic XYZ."""

import numpy as np
from jaxtyping import Float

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
    """The angles of Rz(yaw) Ry(pitch) Rx(roll). At a pitch of ±90° they are not unique, and yaw is taken as zero."""
    level = np.hypot(rotation[..., 0, 0], rotation[..., 1, 0])
    yaw = np.where(level > 1e-7, np.arctan2(rotation[..., 1, 0], rotation[..., 0, 0]), 0)
    # Row 1 of Rz(yaw)ᵀR is (0, cos roll, −sin roll), at any pitch.
    row = np.cos(yaw)[..., None] * rotation[..., 1, 1:] - np.sin(yaw)[..., None] * rotation[..., 0, 1:]
    return np.stack([np.arctan2(-row[..., 1], row[..., 0]), np.arctan2(-rotation[..., 2, 0], level), yaw], axis=-1)


def six_d(rotation: Matrix) -> Float[np.ndarray, "... 6"]:
    """The first column, then the second."""
    return np.concatenate([rotation[..., 0], rotation[..., 1]], axis=-1)


def from_six_d(columns: Float[np.ndarray, "... 6"]) -> Matrix:
    first, second = columns[..., :3], columns[..., 3:]
    return np.stack([first, second, np.cross(first, second)], axis=-1)
