"""The GRPO objective, token by token."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from egolap.config.grpo import LossConfig

PerToken = Float[Array | np.ndarray, "*shape"]
MAX_LOG_RATIO = 20.0  # bounded before exp, since an infinity there turns into a NaN gradient
STATISTICS = ("loss", "kl", "clipped_tokens", "sampler_mismatch")


class TokenBatch(NamedTuple):
    """What is known of each completion token before the update."""

    loss_weights: PerToken  # for a mean over each completion's tokens, then over completions; zero past the end
    advantages: PerToken
    sampler_logprobs: PerToken  # log π_sampler, as the sampler reported them
    reference_logprobs: PerToken  # log π_ref, of the frozen starting policy
    old_logprobs: PerToken  # log π_old, the denominator of PPO's ratio


def surrogate(log_ratio: PerToken, advantages: PerToken, clip: float) -> PerToken:
    """Computes PPO's clipped objective, min(ρA, clip(ρ, 1 − ε, 1 + ε) A) (Schulman et al., 2017, Eq. 7)."""
    ratio = _exp_bounded(log_ratio)
    return jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - clip, 1 + clip) * advantages)


def k3(logprobs: PerToken, reference_logprobs: PerToken) -> PerToken:
    """Estimates KL(π ‖ π_ref) as r − 1 − log r, with r = π_ref / π (Schulman, "Approximating KL Divergence", 2020)."""
    log_ratio = _bounded(reference_logprobs - logprobs)
    return jnp.expm1(log_ratio) - log_ratio


def grpo_loss(
    config: LossConfig, logprobs: PerToken, tokens: TokenBatch, on_policy: Array | bool
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """Computes the GRPO loss (Shao et al., 2024, Eq. 3 and 4), with optional truncated importance sampling.

        L = Σ w (β k3(π, π_ref) − c min(ρA, clip(ρ, 1 − ε, 1 + ε) A))
        ρ = π / π_old
        c = min(π_old / π_sampler, C), or 1 if C is 0

    The sum is over tokens, with their loss weights w and advantages A. The weight c corrects for a sampler whose
    probabilities differ from the learner's (Ionides, 2008; Yao et al., 2025), and carries no gradient.

    Args:
        config: β is its `kl_weight`, ε its `clip` and C its `mismatch_cap`.
        logprobs: log π, under the weights that are being differentiated.
        tokens: everything else about the tokens.
        on_policy: whether π_old is π itself, detached. Then ρ is exactly 1, and `old_logprobs` is not used.

    Returns:
        The loss, and the weighted means that `STATISTICS` names.
    """
    old_logprobs = jnp.where(on_policy, jax.lax.stop_gradient(logprobs), tokens.old_logprobs)
    objective = surrogate(logprobs - old_logprobs, tokens.advantages, config.clip)
    if config.mismatch_cap:
        importance_weights = _exp_bounded(old_logprobs - tokens.sampler_logprobs)
        objective *= jnp.minimum(importance_weights, config.mismatch_cap)
    kl = k3(logprobs, tokens.reference_logprobs)

    ratio = _exp_bounded(logprobs - old_logprobs)
    clipped = (ratio - 1) * jnp.sign(tokens.advantages) > config.clip
    per_token = {
        "loss": config.kl_weight * kl - objective,
        "kl": kl,
        "clipped_tokens": clipped,
        "sampler_mismatch": jnp.abs(logprobs - tokens.sampler_logprobs),
    }
    means = {name: jnp.sum(tokens.loss_weights * per_token[name]) for name in STATISTICS}
    return means["loss"], means


def sampler_mismatch(logprobs: PerToken, tokens: TokenBatch) -> Float[Array, ""]:
    """Measures the gap between the learner's log-probs and the sampler's: Σ w |log π − log π_sampler|."""
    return jnp.sum(tokens.loss_weights * jnp.abs(logprobs - tokens.sampler_logprobs))


def _exp_bounded(log_ratio: PerToken) -> PerToken:
    return jnp.exp(_bounded(log_ratio))


def _bounded(log_ratio: PerToken) -> PerToken:
    return jnp.clip(log_ratio, -MAX_LOG_RATIO, MAX_LOG_RATIO)
