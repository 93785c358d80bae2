"""The GRPO objective, token by token."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from egolap.config.jobs import LossConfig

PerToken = Float[Array | np.ndarray, "*shape"]
MAX_LOG_RATIO = 20.0  # bounded before exp, since an infinity there turns into a NaN gradient
STATISTICS = ("loss", "kl", "clipped_tokens", "sampler_mismatch")


class Tokens(NamedTuple):
    """What is known of each completion token before the update."""

    shares: PerToken  # of the mean over a completion's tokens, then over completions; zero past the end
    advantages: PerToken
    sampler: PerToken  # log-probs, like the next two
    reference: PerToken
    old: PerToken  # the ratio's denominator


def surrogate(log_ratio: PerToken, advantages: PerToken, clip: float) -> PerToken:
    """PPO's clipped objective."""
    ratio = jnp.exp(_bounded(log_ratio))
    return jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - clip, 1 + clip) * advantages)


def k3(logprobs: PerToken, reference: PerToken) -> PerToken:
    """Schulman's non-negative estimate of KL(π ‖ π_ref)."""
    d = _bounded(reference - logprobs)
    return jnp.expm1(d) - d


def grpo_loss(
    config: LossConfig, logprobs: PerToken, tokens: Tokens, fresh: Array | bool
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """The loss, and `STATISTICS`. With `fresh` weights the old log-probs are the current ones, detached."""
    old = jnp.where(fresh, jax.lax.stop_gradient(logprobs), tokens.old)
    gain = surrogate(logprobs - old, tokens.advantages, config.clip)
    if config.mismatch_cap:
        gain *= jnp.minimum(jnp.exp(_bounded(old - tokens.sampler)), config.mismatch_cap)
    kl = k3(logprobs, tokens.reference)
    clipped = (jnp.exp(_bounded(logprobs - old)) - 1) * jnp.sign(tokens.advantages) > config.clip
    values = (config.kl_weight * kl - gain, kl, clipped, jnp.abs(logprobs - tokens.sampler))
    means = {name: jnp.sum(tokens.shares * value) for name, value in zip(STATISTICS, values, strict=True)}
    return means["loss"], means


def sampler_mismatch(logprobs: PerToken, tokens: Tokens) -> Float[Array, ""]:
    """The mean absolute difference between `logprobs` and the sampler's."""
    return jnp.sum(tokens.shares * jnp.abs(logprobs - tokens.sampler))


def _bounded(log_ratio: PerToken) -> PerToken:
    return jnp.clip(log_ratio, -MAX_LOG_RATIO, MAX_LOG_RATIO)
