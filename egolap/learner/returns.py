"""Returns and advantages over whole episodes, laid end to end. One step here is one decision."""

import numpy as np
from jaxtyping import Float

from egolap.trajectories import Transitions

PerDecision = Float[np.ndarray, " N"]


def td_errors(transitions: Transitions, values: PerDecision, next_values: PerDecision, discount: float) -> PerDecision:
    """Computes δ = r + γ V(s') − V(s). V(s') is zero after termination, but not after truncation."""
    return transitions.rewards + discount * np.where(transitions.terminated, 0, next_values) - values


def gae(transitions: Transitions, errors: PerDecision, discount: float, trace: float) -> PerDecision:
    """Computes A_t = Σ_k (γλ)^k δ_{t+k}, up to the end of the episode (Schulman et al., 2016, Eq. 16).

    V + A is the λ-return, and so with λ = 1 the discounted return.
    """
    advantages, following = [], 0.0
    for error, is_last in zip(errors[::-1].tolist(), transitions.last[::-1].tolist(), strict=True):
        following = error + (0 if is_last else discount * trace * following)
        advantages.append(following)
    return np.array(advantages[::-1], np.float32)


def explained_variance(returns: PerDecision, values: PerDecision) -> float:
    """Computes 1 − Var(G − V) / Var(G): 1 for a perfect critic, and 0 for a constant one."""
    return float(1 - np.var(returns - values) / np.var(returns)) if np.ptp(returns) else float("nan")
