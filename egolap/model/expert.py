"""The flow-matching action expert. It attends to the prefix, and never to the text."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from egolap.config.model import ExpertConfig, ModelConfig
from egolap.model.layers import KV, RopeCosSin, Weights, attend, gated_mlp, linear, project_qkv, rms, scope
from egolap.model.trunk import Prefix

ActionChunk = Float[Array, "B steps size"]
EULER_STEPS = 10
TIME_PERIODS = (4e-3, 4.0)


def velocity(
    config: ModelConfig,
    weights: Weights,
    prefix: Prefix,
    noisy: ActionChunk,
    time: Float[Array, " B"],
    remat: bool = False,
) -> ActionChunk:
    """Predicts the flow's velocity v_φ(x_τ, τ | prefix) of Eq. 6, for `noisy` actions x_τ at `time` τ."""
    weights = scope(weights, "expert")
    dtype = weights["in.kernel"].dtype
    condition = _time_features(time, config.expert.width).astype(dtype)[:, None, None]
    condition = jax.nn.swish(linear(weights, "time_in", condition))
    condition = jax.nn.swish(linear(weights, "time_out", condition))
    x = linear(weights, "in", noisy.astype(dtype))[:, None]
    steps = noisy.shape[1]
    cos_sin = prefix.rope_after(jnp.arange(steps)[None, None], steps)
    block = jax.checkpoint(_block) if remat else _block
    for layer, shared in enumerate(prefix.layers):
        x = block(scope(weights, str(layer)), x, condition, cos_sin, shared, prefix.mask)
    x, _ = _ada_rms(weights, "norm", x, condition)
    return linear(weights, "out", x)[:, 0].astype(jnp.float32)


def draw_flow(config: ExpertConfig, rng: np.random.Generator) -> tuple[Float[np.ndarray, "steps size"], np.float32]:
    """Draws one training sample's noise ε ~ N(0, I) and time τ ~ 0.001 + 0.999 Beta(1.5, 1)."""
    noise = rng.standard_normal(config.chunk, np.float32)
    time = np.float32(0.001 + 0.999 * rng.beta(1.5, 1))
    return noise, time


def flow_loss(
    config: ModelConfig,
    weights: Weights,
    prefix: Prefix,
    actions: ActionChunk,
    noise: ActionChunk,
    time: Float[Array, " B"],
    remat: bool = False,
) -> Float[Array, " B"]:
    """Computes each sample's flow-matching loss (Eq. 5 and 6; Lipman et al., 2023).

        x_τ = (1 − τ) a + τ ε
        L = mean((v_φ(x_τ, τ | prefix) − (ε − a))²)

    a is the normalised `actions`, ε the `noise` and τ the `time`. The mean is over a chunk's steps and columns.
    """
    noisy = (1 - time[:, None, None]) * actions + time[:, None, None] * noise
    predicted = velocity(config, weights, prefix, noisy, time, remat)
    target = noise - actions
    return jnp.mean((predicted - target) ** 2, axis=(1, 2))


def integrate(config: ModelConfig, weights: Weights, prefix: Prefix, noise: ActionChunk) -> ActionChunk:
    """Samples normalised actions by ten Euler steps, x ← x − v_φ(x, τ) / 10, from `noise` at τ = 1 to τ = 0."""

    def step(index: Int[Array, ""], x: ActionChunk) -> ActionChunk:
        time = jnp.full(len(x), 1 - index / EULER_STEPS)
        return x - velocity(config, weights, prefix, x, time) / EULER_STEPS

    return jax.lax.fori_loop(0, EULER_STEPS, step, noise)


def _time_features(time: Float[Array, " B"], width: int) -> Float[Array, "B D"]:
    """Embeds τ as sines and cosines whose periods are spaced geometrically."""
    angles = 2 * jnp.pi * time[:, None] / jnp.geomspace(*TIME_PERIODS, width // 2)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def _ada_rms(
    weights: Weights, name: str, x: Float[Array, "B 1 N D"], condition: Float[Array, "B 1 1 D"]
) -> tuple[Float[Array, "B 1 N D"], Float[Array, "B 1 1 D"]]:
    """Applies adaptive RMSNorm, rms(x) (1 + scale) + shift, and returns the residual branch's gate too."""
    scale, shift, gate = jnp.split(linear(weights, name, condition), 3, axis=-1)
    return (rms(x) * (1 + scale) + shift).astype(x.dtype), gate


def _block(
    block: Weights,
    x: Float[Array, "B 1 N D"],
    condition: Float[Array, "B 1 1 D"],
    cos_sin: RopeCosSin,
    shared: KV,
    shared_mask: Bool[Array, "B P"],
) -> Float[Array, "B 1 N D"]:
    h, gate = _ada_rms(block, "attention_norm", x, condition)
    queries, own = project_qkv(block, h, cos_sin)
    x += gate * linear(block, "o", attend(queries, own, None, shared, shared_mask))
    h, gate = _ada_rms(block, "mlp_norm", x, condition)
    return x + gate * gated_mlp(block, h)
