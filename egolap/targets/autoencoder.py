"""OAT's network (Liu et al., 2026): a chunk becomes a few quantised tokens, of which any beginning decodes."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from egolap.config.codecs import OatConfig
from egolap.config.model import ACTION_SIZE, CHUNK_STEPS
from egolap.model.layers import Weights, gated_mlp, linear, rms, scope, self_attention
from egolap.model.weights import Tensor, dense

Chunks = Float[Array, "B steps size"]
Digits = Float[Array, "B tokens scalars"]


def layout(config: OatConfig) -> dict[str, Tensor]:
    width, scalars, tensors = config.width, len(config.levels), dict[str, Tensor]()
    halves = {
        "encoder": (config.encoder_layers, ACTION_SIZE, scalars),
        "decoder": (config.decoder_layers, scalars, ACTION_SIZE),
    }
    for half, (layers, given, made) in halves.items():
        tensors |= dense(f"{half}.in", given, width) | dense(f"{half}.out", width, made, bias=True, gain=0.5)
        tensors[f"{half}.position"] = Tensor((CHUNK_STEPS + config.tokens, width), 0.5)
        for block in (f"{half}.{layer}" for layer in range(layers)):
            tensors |= dense(f"{block}.o", width, width, gain=0.5) | dense(f"{block}.down", 2 * width, width, gain=0.5)
            for name, columns in {"q": width, "k": width, "v": width, "gate": 2 * width, "up": 2 * width}.items():
                tensors |= dense(f"{block}.{name}", width, columns)
    return tensors


def quantise(latents: Digits, levels: list[int]) -> Digits:
    """Finite scalar quantisation: each scalar is squashed and rounded to a digit. Gradients skip the rounding."""
    bounded = (np.array(levels) - 1) * jax.nn.sigmoid(2 * latents)
    return jnp.round(bounded) + (bounded - jax.lax.stop_gradient(bounded))


def encode(config: OatConfig, weights: Weights, chunks: Chunks, key: PRNGKeyArray | None = None) -> Digits:
    """Tokens follow the chunk. Each sees all of it, and the tokens before itself."""
    places = np.arange(CHUNK_STEPS + config.tokens)
    mask = (places < CHUNK_STEPS) | (places <= places[:, None])
    states = _transform(config, scope(weights, "encoder"), config.encoder_layers, chunks, mask[None], key)
    return quantise(states, config.levels)


def decode(
    config: OatConfig, weights: Weights, digits: Digits, kept: Int[Array, " B"], key: PRNGKeyArray | None = None
) -> Chunks:
    """From the first `kept` tokens alone."""
    places = np.arange(config.tokens + CHUNK_STEPS)
    mask = (places < kept[:, None, None]) | (places >= config.tokens)
    centred = 2 * digits / (np.array(config.levels) - 1) - 1
    return _transform(config, scope(weights, "decoder"), config.decoder_layers, centred, mask, key)


def loss(config: OatConfig, weights: Weights, chunks: Chunks, key: PRNGKeyArray) -> Float[Array, ""]:
    """Keeping only 1, 2, 4… tokens orders them: the first must carry the most."""
    keys = jax.random.split(key, 3)
    counts = np.minimum(2 ** np.arange((config.tokens - 1).bit_length() + 1), config.tokens)
    kept = jax.random.choice(keys[0], counts, (len(chunks),))
    return jnp.mean((decode(config, weights, encode(config, weights, chunks, keys[1]), kept, keys[2]) - chunks) ** 2)


def _transform(
    config: OatConfig,
    weights: Weights,
    layers: int,
    given: Float[Array, "B given in"],
    mask: Bool[Array | np.ndarray, "#B #N N"],
    key: PRNGKeyArray | None,
) -> Float[Array, "B made out"]:
    """The given rows are followed by blank ones, which are read out. With a `key`, branches have dropout."""

    def drop(branch: Array, index: int) -> Array:
        if key is None or not config.dropout:
            return branch
        stays = jax.random.bernoulli(jax.random.fold_in(key, index), 1 - config.dropout, branch.shape)
        return branch * stays / (1 - config.dropout)

    count, position = given.shape[1], weights["position"]
    x = (jnp.pad(linear(weights, "in", given), [(0, 0), (0, len(position) - count), (0, 0)]) + position)[:, None]
    for layer in range(layers):
        block = scope(weights, str(layer))
        x += drop(self_attention(block, config.heads, rms(x), jnp.asarray(mask)[:, None]), 2 * layer)
        x += drop(gated_mlp(block, rms(x)), 2 * layer + 1)
    return linear(weights, "out", rms(x[:, 0, count:]))
