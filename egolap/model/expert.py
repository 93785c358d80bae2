"""The flow-matching action expert. It attends to the prefix, and never to the text."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from egolap.config.model import ExpertConfig, ModelConfig
from egolap.model.layers import KV, RopeCosSin, Weights, attend, gated_mlp, linear, project_qkv, rms, scope
from egolap.model.trunk import Prefix
from egolap.rng import Stream, generator

ActionChunk = Float[Array, "B steps size"]
Chunks = Float[Array, "B *draws steps size"]
TIME_PERIODS = (4e-3, 4.0)


def velocity(
    config: ModelConfig,
    weights: Weights,
    prefix: Prefix,
    noisy: Chunks,
    time: Float[Array, "B *draws"],
    remat: bool = False,
) -> Chunks:
    """Predicts the flow's velocity v_φ(x_τ, τ | prefix) of Eq. 6, for `noisy` actions x_τ at `time` τ.

    Several draws for one observation are rows that share its prefix.
    """
    weights = scope(weights, "expert")
    dtype = weights["in.kernel"].dtype
    batch, steps, size = len(noisy), *noisy.shape[-2:]
    condition = _time_features(time.ravel(), config.expert.width).astype(dtype)
    condition = condition.reshape(batch, -1, 1, config.expert.width)
    condition = jax.nn.swish(linear(weights, "time_in", condition))
    condition = jax.nn.swish(linear(weights, "time_out", condition))
    x = linear(weights, "in", noisy.astype(dtype).reshape(batch, -1, steps, size))
    cos_sin = prefix.rope_after(config.trunk, jnp.arange(steps)[None, None], steps)
    block = jax.checkpoint(_block) if remat else _block
    for layer, shared in enumerate(prefix.layers):
        x = block(scope(weights, str(layer)), x, condition, cos_sin, shared, prefix.mask)
    x, _ = _ada_rms(weights, "norm", x, condition)
    return linear(weights, "out", x).reshape(noisy.shape).astype(jnp.float32)


def evaluation_noise(config: ExpertConfig, index: int) -> Float[np.ndarray, "steps size"]:
    """Draws the noise from which a held-out observation's chunk is served. It is the same in every run."""
    return config.noise * generator(0, Stream.SERVED_CHUNKS, 0, index).standard_normal(config.chunk, np.float32)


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
    noise: Chunks,
    time: Float[Array, "B *draws"],
    remat: bool = False,
) -> Float[Array, " B"]:
    """Computes each sample's flow-matching loss (Eq. 5 and 6; Lipman et al., 2023).

        x_τ = (1 − τ) a + τ ε
        L = mean((v_φ(x_τ, τ | prefix) − (ε − a))²)

    a is the normalised `actions`, ε the `noise` and τ the `time`. The mean is over draws, steps and columns.
    """
    noise = noise.reshape(len(actions), -1, *actions.shape[1:])
    time = time.reshape(len(actions), -1)
    noisy = (1 - time[..., None, None]) * actions[:, None] + time[..., None, None] * noise
    predicted = velocity(config, weights, prefix, noisy, time, remat)
    target = noise - actions[:, None]
    return jnp.mean((predicted - target) ** 2, axis=(1, 2, 3))


def integrate(
    config: ModelConfig, weights: Weights, prefix: Prefix, noise: ActionChunk, remat: bool = False
) -> ActionChunk:
    """Samples normalised actions by K Euler steps, x ← x − v_φ(x, τ) / K, from `noise` at τ = 1 to τ = 0."""
    steps = config.expert.denoising_steps

    def step(index: Int[Array, ""], x: ActionChunk) -> ActionChunk:
        time = jnp.full(len(x), 1 - index / steps)
        return x - velocity(config, weights, prefix, x, time, remat) / steps

    return jax.lax.fori_loop(0, steps, step, noise)


def _time_features(time: Float[Array, " B"], width: int) -> Float[Array, "B D"]:
    """Embeds τ as sines and cosines whose periods are spaced geometrically."""
    angles = 2 * jnp.pi * time[:, None] / jnp.geomspace(*TIME_PERIODS, width // 2)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def _ada_rms(
    weights: Weights, name: str, x: Float[Array, "B R N D"], condition: Float[Array, "B R 1 D"]
) -> tuple[Float[Array, "B R N D"], Float[Array, "B R 1 D"]]:
    """Applies adaptive RMSNorm, rms(x) (1 + scale) + shift, and returns the residual branch's gate too."""
    scale, shift, gate = jnp.split(linear(weights, name, condition), 3, axis=-1)
    return (rms(x) * (1 + scale) + shift).astype(x.dtype), gate


def _block(
    block: Weights,
    x: Float[Array, "B R N D"],
    condition: Float[Array, "B R 1 D"],
    cos_sin: RopeCosSin,
    shared: KV,
    shared_mask: Bool[Array, "B P"],
) -> Float[Array, "B R N D"]:
    h, gate = _ada_rms(block, "attention_norm", x, condition)
    queries, own = project_qkv(block, h, cos_sin)
    x += gate * linear(block, "o", attend(queries, own, None, shared, shared_mask))
    h, gate = _ada_rms(block, "mlp_norm", x, condition)
    return x + gate * gated_mlp(block, h)
