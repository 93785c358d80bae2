"""OAT's autoencoder (Liu et al., 2026): a chunk becomes a few quantised tokens, of which any prefix decodes."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from egolap.config.codecs import OatConfig
from egolap.config.model import ACTION_SIZE, CHUNK_STEPS
from egolap.model.layers import Weights, gated_mlp, linear, rms, scope, self_attention
from egolap.model.weights import ParameterSpec, dense

Chunks = Float[Array, "B steps size"]
Digits = Float[Array, "B tokens scalars"]


def parameter_specs(config: OatConfig) -> dict[str, ParameterSpec]:
    """Lists the shape and initial scale of each of the autoencoder's parameters."""
    width, scalars = config.width, len(config.levels)
    tensors: dict[str, ParameterSpec] = {}
    halves = {
        "encoder": (config.encoder_layers, ACTION_SIZE, scalars),
        "decoder": (config.decoder_layers, scalars, ACTION_SIZE),
    }
    for half, (layers, in_size, out_size) in halves.items():
        tensors |= dense(f"{half}.in", in_size, width)
        tensors |= dense(f"{half}.out", width, out_size, bias=True, gain=0.5)
        tensors[f"{half}.position"] = ParameterSpec((CHUNK_STEPS + config.tokens, width), 0.5)
        for layer in range(layers):
            block = f"{half}.{layer}"
            tensors |= dense(f"{block}.o", width, width, gain=0.5)
            tensors |= dense(f"{block}.down", 2 * width, width, gain=0.5)
            for name, columns in {"q": width, "k": width, "v": width, "gate": 2 * width, "up": 2 * width}.items():
                tensors |= dense(f"{block}.{name}", width, columns)
    return tensors


def quantise(latents: Digits, levels: list[int]) -> Digits:
    """Squashes each scalar and rounds it to a digit (finite scalar quantisation), with straight-through gradients."""
    bounded = (np.array(levels) - 1) * jax.nn.sigmoid(2 * latents)
    return jnp.round(bounded) + (bounded - jax.lax.stop_gradient(bounded))


def encode(config: OatConfig, weights: Weights, chunks: Chunks, key: PRNGKeyArray | None = None) -> Digits:
    """Encodes chunks as tokens of digits. Each token attends to the whole chunk, and causally to the other tokens."""
    positions = np.arange(CHUNK_STEPS + config.tokens)
    mask = (positions < CHUNK_STEPS) | (positions <= positions[:, None])
    states = _transform(config, scope(weights, "encoder"), config.encoder_layers, chunks, mask[None], key)
    return quantise(states, config.levels)


def decode(
    config: OatConfig, weights: Weights, digits: Digits, kept: Int[Array, " B"], key: PRNGKeyArray | None = None
) -> Chunks:
    """Reconstructs chunks from only the first `kept` tokens of each."""
    positions = np.arange(config.tokens + CHUNK_STEPS)
    mask = (positions < kept[:, None, None]) | (positions >= config.tokens)
    centred = 2 * digits / (np.array(config.levels) - 1) - 1
    return _transform(config, scope(weights, "decoder"), config.decoder_layers, centred, mask, key)


def loss(config: OatConfig, weights: Weights, chunks: Chunks, key: PRNGKeyArray) -> Float[Array, ""]:
    """Computes the mean squared reconstruction error under nested dropout.

        loss = mean((decode(encode(x)[:k]) - x)²),  with k drawn for each chunk from 1, 2, 4, …, `config.tokens`

    Decoding from a random prefix orders the tokens: the first must carry the most.
    """
    length_key, encoder_key, decoder_key = jax.random.split(key, 3)
    powers_of_two = 2 ** np.arange((config.tokens - 1).bit_length() + 1)
    prefix_lengths = np.minimum(powers_of_two, config.tokens)
    kept = jax.random.choice(length_key, prefix_lengths, (len(chunks),))
    digits = encode(config, weights, chunks, encoder_key)
    reconstructed = decode(config, weights, digits, kept, decoder_key)
    return jnp.mean((reconstructed - chunks) ** 2)


def _transform(
    config: OatConfig,
    weights: Weights,
    layers: int,
    inputs: Float[Array, "B inputs in"],
    mask: Bool[Array | np.ndarray, "#B #N N"],
    key: PRNGKeyArray | None,
) -> Float[Array, "B outputs out"]:
    """Runs a transformer over `inputs` and blank rows after them, and returns the blank rows' outputs.

    With a `key`, residual branches have dropout.
    """

    def dropout(branch: Array, index: int) -> Array:
        if key is None or not config.dropout:
            return branch
        keep = jax.random.bernoulli(jax.random.fold_in(key, index), 1 - config.dropout, branch.shape)
        return branch * keep / (1 - config.dropout)

    count, position = inputs.shape[1], weights["position"]
    padded = jnp.pad(linear(weights, "in", inputs), [(0, 0), (0, len(position) - count), (0, 0)])
    x = (padded + position)[:, None]
    for layer in range(layers):
        block = scope(weights, str(layer))
        x += dropout(self_attention(block, config.heads, rms(x), jnp.asarray(mask)[:, None]), 2 * layer)
        x += dropout(gated_mlp(block, rms(x)), 2 * layer + 1)
    return linear(weights, "out", rms(x[:, 0, count:]))
