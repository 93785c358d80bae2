"""The Gemma trunk: a bidirectional prefix, and causal text that reads it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from egolap.config.model import TrunkConfig
from egolap.model.layers import KV, Weights, attend, gated_mlp, linear, matmul, project, rms, scope


class Inputs(NamedTuple):
    """An observation as the trunk takes it. `mask` is false for absent cameras and for padding."""

    features: Float[Array, "B I D"]
    prompt: Int[Array, "B L"]
    mask: Bool[Array, "B P"]


def join(
    features: Float[Array, "B I D"], cameras: Bool[Array, "B C"], prompt: Int[Array, "B L"], live: Bool[Array, "B L"]
) -> Inputs:
    mask = jnp.concatenate([cameras.repeat(features.shape[1] // cameras.shape[1], axis=1), live], axis=1)
    return Inputs(features, prompt, mask)


class Prefix(NamedTuple):
    layers: tuple[KV, ...]
    mask: Bool[Array, "B P"]

    def positions(self, offsets: Int[Array, "#B #R N"]) -> Int[Array, "B #R N"]:
        """Text and action tokens both count on from the prefix; masked tokens take up no position."""
        return self.mask.sum(-1)[:, None, None] + offsets


class Cache(NamedTuple):
    """Keys and values of the text decoded so far, and the slot at which the next are written."""

    layers: tuple[KV, ...]
    slot: Int[Array, ""]


def encode_prefix(config: TrunkConfig, weights: Weights, inputs: Inputs, remat: bool = False) -> Prefix:
    """Nothing reads the last layer's output, so the compiler keeps only that layer's keys and values."""
    x = jnp.concatenate([inputs.features, _embed(weights, inputs.prompt)], axis=1)[:, None]
    positions = (jnp.cumsum(inputs.mask, axis=-1) - 1)[:, None]
    block = jax.checkpoint(_block, static_argnums=0) if remat else _block
    layers = []
    for layer in range(config.layers):
        x, own = block(config.head_size, scope(weights, f"trunk.{layer}"), x, positions, inputs.mask[:, None, None])
        layers.append(KV(own.keys[:, :, 0], own.values[:, :, 0]))
    return Prefix(tuple(layers), inputs.mask)


def run_text(
    config: TrunkConfig,
    weights: Weights,
    prefix: Prefix,
    tokens: Int[Array, "B R N"],
    offsets: Int[Array, "#B #R N"],
    mask: Bool[Array, "#B #R N M"],
    cache: Cache | None = None,
    remat: bool = False,
) -> tuple[Float[Array, "B R N D"], tuple[KV, ...]]:
    """Final states of rows of text, and their keys and values.

    A token sees the whole prefix, and what `mask` allows of its own row (or of the cache, if there is one).
    """
    x, positions = _embed(weights, tokens), prefix.positions(offsets)
    block = jax.checkpoint(_block, static_argnums=0) if remat else _block
    layers = []
    for layer, shared in enumerate(prefix.layers):
        past = None if cache is None else (cache.layers[layer], cache.slot)
        x, own = block(
            config.head_size, scope(weights, f"trunk.{layer}"), x, positions, mask, shared, prefix.mask, past
        )
        layers.append(own)
    return _norm(weights["trunk.norm"], x), tuple(layers)


def logits(weights: Weights, states: Float[Array, "*shape D"]) -> Float[Array, "*shape V"]:
    """The head is the embedding table."""
    rows = states.reshape(-1, states.shape[-1])
    scores = matmul(rows, weights["trunk.embedding"].T)
    return scores.reshape(*states.shape[:-1], -1)


def _embed(weights: Weights, tokens: Int[Array, "*shape"]) -> Float[Array, "*shape D"]:
    table = weights["trunk.embedding"]
    return (table[tokens].astype(jnp.float32) * table.shape[1] ** 0.5).astype(table.dtype)


def _norm(scale: Float[Array, " D"], x: Float[Array, "*shape D"]) -> Float[Array, "*shape D"]:
    return (rms(x) * (1 + scale.astype(jnp.float32))).astype(x.dtype)


def _block(
    head_size: int,
    block: Weights,
    x: Float[Array, "B R N D"],
    positions: Int[Array, "B #R N"],
    mask: Bool[Array, "#B #R #N M"],
    shared: KV | None = None,
    shared_mask: Bool[Array, "B P"] | None = None,
    past: tuple[KV, Int[Array, ""]] | None = None,
) -> tuple[Float[Array, "B R N D"], KV]:
    queries, own = project(block, _norm(block["attention_norm"], x), positions, head_size)
    if past is not None:
        own = jax.tree.map(lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, past[1], 3), past[0], own)
    x += linear(block, "o", attend(queries, own, mask, shared, shared_mask))
    return x + gated_mlp(block, _norm(block["mlp_norm"], x)), own
