"""The flow-matching action expert. It reads the prefix, and never the text."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from egolap.config.model import ExpertConfig, ModelConfig
from egolap.model.layers import KV, Rotation, Weights, attend, gated_mlp, linear, project, rms, scope
from egolap.model.trunk import Prefix

Chunk = Float[Array, "B steps size"]
EULER_STEPS = 10
TIME_PERIODS = (4e-3, 4.0)


def velocity(
    config: ModelConfig, weights: Weights, prefix: Prefix, noisy: Chunk, time: Float[Array, " B"], remat: bool = False
) -> Chunk:
    """v_φ of Eq. 6."""
    weights = scope(weights, "expert")
    dtype = weights["in.kernel"].dtype
    condition = _time_features(time, config.expert.width).astype(dtype)[:, None, None]
    condition = jax.nn.swish(linear(weights, "time_out", jax.nn.swish(linear(weights, "time_in", condition))))
    x = linear(weights, "in", noisy.astype(dtype))[:, None]
    turn = prefix.rotation(jnp.arange(noisy.shape[1])[None, None], noisy.shape[1])
    block = jax.checkpoint(_block) if remat else _block
    for layer, shared in enumerate(prefix.layers):
        x = block(scope(weights, str(layer)), x, condition, turn, shared, prefix.mask)
    return linear(weights, "out", _ada_rms(weights, "norm", x, condition)[0])[:, 0].astype(jnp.float32)


def draw_flow(config: ExpertConfig, rng: np.random.Generator) -> tuple[Float[np.ndarray, "steps size"], np.float32]:
    """One sample's noise, and τ = 0.001 + 0.999 Beta(1.5, 1)."""
    return rng.standard_normal(config.chunk, np.float32), np.float32(0.001 + 0.999 * rng.beta(1.5, 1))


def flow_loss(
    config: ModelConfig,
    weights: Weights,
    prefix: Prefix,
    actions: Chunk,
    noise: Chunk,
    time: Float[Array, " B"],
    remat: bool = False,
) -> Float[Array, " B"]:
    """Eq. 5 and 6."""
    noisy = (1 - time[:, None, None]) * actions + time[:, None, None] * noise
    return jnp.mean((velocity(config, weights, prefix, noisy, time, remat) - (noise - actions)) ** 2, axis=(1, 2))


def integrate(config: ModelConfig, weights: Weights, prefix: Prefix, noise: Chunk) -> Chunk:
    """Normalised actions, by ten Euler steps from noise at τ = 1 to τ = 0."""

    def step(index: Int[Array, ""], x: Chunk) -> Chunk:
        return x - velocity(config, weights, prefix, x, jnp.full(len(x), 1 - index / EULER_STEPS)) / EULER_STEPS

    return jax.lax.fori_loop(0, EULER_STEPS, step, noise)


def _time_features(time: Float[Array, " B"], width: int) -> Float[Array, "B D"]:
    angles = 2 * jnp.pi * time[:, None] / jnp.geomspace(*TIME_PERIODS, width // 2)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def _ada_rms(
    weights: Weights, name: str, x: Float[Array, "B 1 N D"], condition: Float[Array, "B 1 1 D"]
) -> tuple[Float[Array, "B 1 N D"], Float[Array, "B 1 1 D"]]:
    scale, shift, gate = jnp.split(linear(weights, name, condition), 3, axis=-1)
    return (rms(x) * (1 + scale) + shift).astype(x.dtype), gate


def _block(
    block: Weights,
    x: Float[Array, "B 1 N D"],
    condition: Float[Array, "B 1 1 D"],
    turn: Rotation,
    shared: KV,
    shared_mask: Bool[Array, "B P"],
) -> Float[Array, "B 1 N D"]:
    h, gate = _ada_rms(block, "attention_norm", x, condition)
    x += gate * linear(block, "o", attend(*project(block, h, turn), None, shared, shared_mask))
    h, gate = _ada_rms(block, "mlp_norm", x, condition)
    return x + gate * gated_mlp(block, h)
