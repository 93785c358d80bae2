"""Flow-SDE (Liu et al., 2025; πRL, Chen et al., 2025): the expert's sampler as a policy that has a likelihood.

One Euler step of each chunk is replaced by a step of an SDE with the same marginals. That step is Gaussian, so it has
a log-prob. The other steps count as part of the environment.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from egolap.config.model import ModelConfig
from egolap.model import expert
from egolap.model.expert import ActionChunk
from egolap.model.layers import Weights
from egolap.model.trunk import Prefix


class Gaussian(NamedTuple):
    mean: ActionChunk
    std: Float[Array, "B 1 1"]


class Explored(NamedTuple):
    """A chunk, and the one random choice that led to it: `sample`, around the `mean` that follows from `latent`."""

    chunk: ActionChunk
    latent: ActionChunk
    mean: ActionChunk
    sample: ActionChunk


def sde_step(x: ActionChunk, velocity: ActionChunk, time: Float[Array, " B"], steps: int, level: float) -> Gaussian:
    """Computes the distribution of the next latent, by Euler–Maruyama from τ = `time` to τ − δ, with δ = 1 / `steps`.

        σ = level √(τ / (1 − τ))
        x' ~ N(x − δ (v + σ² / (2τ) (x + (1 − τ) v)), σ² δ)

    At τ = 1, where σ would be infinite, 1 − τ is taken as δ.
    """
    time = time[:, None, None]
    variance = level**2 * time / jnp.maximum(1 - time, 1 / steps)
    predicted_noise = x + (1 - time) * velocity
    drift = velocity + variance / (2 * time) * predicted_noise
    return Gaussian(x - drift / steps, jnp.sqrt(variance / steps))


def logprob(gaussian: Gaussian, sample: ActionChunk, rows: int, columns: int) -> Float[Array, " B"]:
    """Computes the log-density of the first `rows` and `columns` of a sample, which are those that the robot uses."""
    return jax.scipy.stats.norm.logpdf(sample, *gaussian)[:, :rows, :columns].sum((1, 2))


def scored_step(
    config: ModelConfig,
    level: float,
    weights: Weights,
    prefix: Prefix,
    latent: ActionChunk,
    index: Int[Array, " B"],
    remat: bool = False,
) -> Gaussian:
    """Computes the distribution of the latent that follows `latent` in denoising step `index`."""
    steps = config.expert.denoising_steps
    time = 1 - index / steps
    return sde_step(latent, expert.velocity(config, weights, prefix, latent, time, remat), time, steps, level)


def sample_sde(
    config: ModelConfig,
    level: float,
    weights: Weights,
    prefix: Prefix,
    noise: ActionChunk,
    epsilon: ActionChunk,
    scored: Int[Array, " B"],
) -> Explored:
    """Integrates from `noise`. Each chunk's step `scored` is stochastic, with the standard normal `epsilon`."""
    steps = config.expert.denoising_steps

    def step(index: Int[Array, ""], state: Explored) -> Explored:
        x, time = state.chunk, jnp.full(len(noise), 1 - index / steps)
        velocity = expert.velocity(config, weights, prefix, x, time)
        mean, std = sde_step(x, velocity, time, steps, level)
        sample = mean + std * epsilon
        stochastic, plain = Explored(sample, x, mean, sample), state._replace(chunk=x - velocity / steps)
        return jax.tree.map(lambda a, b: jnp.where((scored == index)[:, None, None], a, b), stochastic, plain)

    return jax.lax.fori_loop(0, steps, step, Explored(noise, noise, noise, noise))


def sample_offset(
    config: ModelConfig, weights: Weights, prefix: Prefix, noise: ActionChunk, offset: Float[Array, "B 1 size"]
) -> Explored:
    """Adds one `offset` to every row of the served chunk. The motion stays smooth, and has few ways to differ."""
    mean = expert.integrate(config, weights, prefix, noise)
    return Explored(mean + offset, noise, mean, mean + offset)
