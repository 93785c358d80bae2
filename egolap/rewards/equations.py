"""The reward and the advantage (Eq. 8 and 9), in float64."""

import numpy as np
from jaxtyping import Bool, Float
from scipy.spatial.transform import Rotation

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
    angle_deg = geodesic_deg(motions[:, 3:6], targets[:, 3:6])
    gripper = scales.gripper * (motions[:, 6] != targets[:, 6])
    return np.stack([translation, (angle_deg / scales.rotation_deg) ** 2, gripper], axis=-1)


def geodesic_deg(first_deg: Float[np.ndarray, "N 3"], second_deg: Float[np.ndarray, "N 3"]) -> Float[np.ndarray, " N"]:
    """Computes the angle of R₁ᵀR₂, for rotations given as extrinsic XYZ angles. Equal angles give exactly zero."""
    # With a leading axis, SciPy takes its vectorised code, which is several times as fast as its loop over rows.
    first = Rotation.from_euler("xyz", first_deg[None], degrees=True)
    second = Rotation.from_euler("xyz", second_deg[None], degrees=True)
    return np.degrees((first.inv() * second).magnitude()[0])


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
