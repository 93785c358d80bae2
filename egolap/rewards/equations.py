"""Eq. 8 and 9, in float64."""

import numpy as np
from jaxtyping import Bool, Float

from egolap.config.jobs import RewardConfig

TERMS = ("translation", "rotation", "gripper")
INVALID_COST = 1001.0
FLAT = 1e-9
MIN_STD = 1e-4
MAX_ADVANTAGE = 4.0


def cost_terms(
    motions: Float[np.ndarray, "N 7"], targets: Float[np.ndarray, "N 7"], scales: RewardConfig
) -> Float[np.ndarray, "N 3"]:
    """Eq. 8 for one arm a row, term by term."""
    translation = np.sum((motions[:, :3] - targets[:, :3]) ** 2, axis=-1) / scales.translation_cm**2
    angle_deg = np.degrees(geodesic(*(quaternions(np.radians(x[:, 3:6])) for x in (motions, targets))))
    gripper = scales.gripper * (motions[:, 6] != targets[:, 6])
    return np.stack([translation, (angle_deg / scales.rotation_deg) ** 2, gripper], axis=-1)


def quaternions(angles: Float[np.ndarray, "N 3"]) -> Float[np.ndarray, "4 N"]:
    """Of Rz(yaw) Ry(pitch) Rx(roll)."""
    (cr, cp, cy), (sr, sp, sy) = np.cos(angles.T / 2), np.sin(angles.T / 2)
    return np.stack(
        [
            cr * cp * cy + sr * sp * sy,
            sr * cp * cy - cr * sp * sy,
            cr * sp * cy + sr * cp * sy,
            cr * cp * sy - sr * sp * cy,
        ]
    )


def geodesic(p: Float[np.ndarray, "4 N"], q: Float[np.ndarray, "4 N"]) -> Float[np.ndarray, " N"]:
    """The angle between two rotations. From the chords to q and −q it is exact near zero, where an arccos is not."""
    chords = np.linalg.norm([p - q, p + q], axis=1)
    return 4 * np.arctan2(chords.min(0), chords.max(0))


def rewards(costs: Float[np.ndarray, " G"], valid: Bool[np.ndarray, " G"]) -> Float[np.ndarray, " G"]:
    """r = −C. An invalid completion ranks below every valid one in its group."""
    penalty = np.max(1 + costs, where=valid, initial=INVALID_COST)
    return 0.0 - np.where(valid, costs, penalty)


def advantages(rewards: Float[np.ndarray, " G"]) -> Float[np.ndarray, " G"]:
    """Eq. 9, with the population σ. Equal rewards give exact zeros, not rounding noise over a tiny σ."""
    if np.ptp(rewards) <= FLAT:
        return np.zeros_like(rewards)
    return np.clip((rewards - rewards.mean()) / max(rewards.std(), MIN_STD), -MAX_ADVANTAGE, MAX_ADVANTAGE)
