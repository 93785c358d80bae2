"""Eq. 8 and 9, in float64."""

import numpy as np
from jaxtyping import Bool, Float
from scipy.spatial.transform import Rotation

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
    ours, theirs = (Rotation.from_euler("xyz", x[:, 3:6], degrees=True) for x in (motions, targets))
    translation = np.sum((motions[:, :3] - targets[:, :3]) ** 2, axis=-1) / scales.translation_cm**2
    angle_deg = np.where((motions == targets)[:, 3:6].all(-1), 0.0, np.degrees((theirs.inv() * ours).magnitude()))
    gripper = scales.gripper * (motions[:, 6] != targets[:, 6])
    return np.stack([translation, (angle_deg / scales.rotation_deg) ** 2, gripper], axis=-1)


def rewards(costs: Float[np.ndarray, " G"], valid: Bool[np.ndarray, " G"]) -> Float[np.ndarray, " G"]:
    """r = −C. An invalid completion ranks below every valid one in its group."""
    penalty = np.max(1 + costs, where=valid, initial=INVALID_COST)
    return 0.0 - np.where(valid, costs, penalty)


def advantages(rewards: Float[np.ndarray, " G"]) -> Float[np.ndarray, " G"]:
    """Eq. 9, with the population σ. Equal rewards give exact zeros, not rounding noise over a tiny σ."""
    if np.ptp(rewards) <= FLAT:
        return np.zeros_like(rewards)
    return np.clip((rewards - rewards.mean()) / max(rewards.std(), MIN_STD), -MAX_ADVANTAGE, MAX_ADVANTAGE)
