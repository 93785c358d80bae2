"""The reward and the advantage (Eq. 8 and 9), in float64."""

import numpy as np
from jaxtyping import Bool, Float

from egolap.config.grpo import RewardConfig

TERMS = ("translation", "rotation", "gripper")
INVALID_COST = 1001.0
EQUAL_WITHIN = 1e-9
MIN_STD = 1e-4
MAX_ADVANTAGE = 4.0


def cost_terms(
    motions: Float[np.ndarray, "N 7"], targets: Float[np.ndarray, "N 7"], scales: RewardConfig
) -> Float[np.ndarray, "N 3"]:
    """Computes the three terms of the cost (Eq. 8), for one arm a row.

        C = ‖p − p*‖² / s_p² + (θ(R, R*) / s_R)² + s_g [g ≠ g*]

    p, R and g are translation, rotation and gripper, a star marks the target's, θ is the geodesic angle, and s_p, s_R
    and s_g are the `scales`.
    """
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
    """Turns a group's costs into rewards, r = −C.

    An invalid completion costs max(INVALID_COST, 1 + the worst valid cost), so it ranks below every valid one.
    """
    penalty = np.max(1 + costs, where=valid, initial=INVALID_COST)
    return 0.0 - np.where(valid, costs, penalty)  # a plain minus would give -0.0


def advantages(rewards: Float[np.ndarray, " G"]) -> Float[np.ndarray, " G"]:
    """Standardises a group's rewards (Eq. 9; GRPO, Shao et al., 2024).

        A = clip((r − mean(r)) / max(σ, MIN_STD), ±MAX_ADVANTAGE)

    σ is the population standard deviation. Equal rewards give exact zeros, not rounding noise over a tiny σ.
    """
    if np.ptp(rewards) <= EQUAL_WITHIN:
        return np.zeros_like(rewards)
    standardised = (rewards - rewards.mean()) / max(rewards.std(), MIN_STD)
    return np.clip(standardised, -MAX_ADVANTAGE, MAX_ADVANTAGE)
