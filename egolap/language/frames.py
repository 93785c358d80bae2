"""Poses and egocentric frames. Axes are x forward, y left, z up; Euler angles are extrinsic XYZ."""

import numpy as np
from jaxtyping import Float

Position = Float[np.ndarray, "... 3"]
Matrix = Float[np.ndarray, "... 3 3"]


def into_frame(
    frame_position: Position, frame_rotation: Matrix, position: Position, rotation: Matrix
) -> tuple[Position, Matrix]:
    """Expresses a pose (p, R) in the frame (p_f, R_f): R_fᵀ(p − p_f) and R_fᵀR (Eq. 3)."""
    inverse = frame_rotation.mT
    return (inverse @ (position - frame_position)[..., None])[..., 0], inverse @ rotation


def displacement(
    start_position: Position, start_rotation: Matrix, position: Position, rotation: Matrix
) -> Float[np.ndarray, "... 6"]:
    """Computes the motion between two poses (§3.3): p₁ − p₀, then the Euler angles of R₀ᵀR₁, about the tool's axes."""
    return np.concatenate([position - start_position, euler(start_rotation.mT @ rotation)], axis=-1)


def euler(rotation: Matrix) -> Float[np.ndarray, "... 3"]:
    """Finds roll, pitch and yaw with R = Rz(yaw) Ry(pitch) Rx(roll). At a pitch of ±90°, yaw is taken as zero."""
    cos_pitch = np.hypot(rotation[..., 0, 0], rotation[..., 1, 0])
    yaw = np.arctan2(rotation[..., 1, 0], rotation[..., 0, 0])
    yaw = np.where(cos_pitch > 1e-7, yaw, 0)
    # Row 1 of Rz(yaw)ᵀR is (0, cos roll, −sin roll), at any pitch.
    row = np.cos(yaw)[..., None] * rotation[..., 1, 1:] - np.sin(yaw)[..., None] * rotation[..., 0, 1:]
    roll = np.arctan2(-row[..., 1], row[..., 0])
    pitch = np.arctan2(-rotation[..., 2, 0], cos_pitch)
    return np.stack([roll, pitch, yaw], axis=-1)


def from_euler(angles: Float[np.ndarray, "... 3"]) -> Matrix:
    """Builds R = Rz(yaw) Ry(pitch) Rx(roll). On a chunk's few rows, this is several times as quick as SciPy."""
    (cx, cy, cz), (sx, sy, sz) = np.cos(angles.T), np.sin(angles.T)
    columns = [
        [cy * cz, cy * sz, -sy],
        [sx * sy * cz - cx * sz, sx * sy * sz + cx * cz, sx * cy],
        [cx * sy * cz + sx * sz, cx * sy * sz - sx * cz, cx * cy],
    ]
    return np.array(columns).T


def six_d(rotation: Matrix) -> Float[np.ndarray, "... 6"]:
    """Converts to the 6-D form of Zhou et al. (2019): the matrix's first column, then its second."""
    return np.concatenate([rotation[..., 0], rotation[..., 1]], axis=-1)


def from_six_d(columns: Float[np.ndarray, "... 6"]) -> Matrix:
    """Rebuilds a rotation matrix from its first two columns, which must be orthonormal."""
    first, second = columns[..., :3], columns[..., 3:]
    following, preceding = [1, 2, 0], [2, 0, 1]  # for the cross product; `np.cross` is slow on one pose
    third = first[..., following] * second[..., preceding] - first[..., preceding] * second[..., following]
    return np.stack([first, second, third], axis=-1)
