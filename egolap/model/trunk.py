"""The Gemma trunk: a bidirectional prefix, and causal text that reads it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from egolap.config.model import TrunkConfig
from egolap.language.tokens import ECHO
from egolap.model.layers import KV, Rotation, Weights, attend, gated_mlp, linear, project, rms, rotation, scope
from egolap.model.matmul import matmul


class PrefixInputs(NamedTuple):
    """An observation as the trunk takes it. `mask` is false for absent cameras and for padding."""

    features: Shaped[np.ndarray | Array, "B I D"]
    prompt: Int[np.ndarray | Array, "B L"]
    mask: Bool[np.ndarray | Array, "B P"]


class Prefix(NamedTuple):
    layers: tuple[KV, ...]
    mask: Bool[Array, "B P"]
    last: Int[Array, " B"]  # the prompt's final token

    def before(self, first: Int[Array, " #B"]) -> "Prefix":
        """As text that opens with the token `first` sees it.

        With no marker, the prompt's last token predicts the first of the text. So the text opens with an `ECHO` of
        it, which takes the original's place and position, and comes to exactly the same keys and values.
        """
        final = jnp.cumsum(self.mask, axis=-1) == self.mask.sum(-1, keepdims=True)
        return self._replace(mask=self.mask & ~(final & (first == ECHO)[:, None]))

    def rotation(self, offsets: Int[Array, "#B #R N"], limit: int) -> Rotation:
        """Text and action tokens both count on from the prefix; masked tokens take up no position."""
        positions = self.mask.sum(-1)[:, None, None] + offsets
        return rotation(positions, self.mask.shape[1] + limit, self.layers[0].keys.shape[-1])


class Cache(NamedTuple):
    """Keys and values of the text that each row has decoded so far."""

    layers: tuple[KV, ...]
    filled: Bool[Array, " M"]


def encode_prefix(config: TrunkConfig, weights: Weights, inputs: PrefixInputs, remat: bool = False) -> Prefix:
    """This leaves the last layer's output unread, so the compiler keeps only that layer's keys and values."""
    return run_prefix(config, weights, inputs, remat)[1]


def run_prefix(
    config: TrunkConfig, weights: Weights, inputs: PrefixInputs, remat: bool = False
) -> tuple[Float[Array, "B P D"], Prefix]:
    """The final states of images and prompt, and what text needs of them."""
    features, prompt, mask = map(jnp.asarray, inputs)
    x = jnp.concatenate([features, _embed(weights, prompt)], axis=1)[:, None]
    turn = rotation(jnp.cumsum(mask, axis=-1)[:, None] - 1, mask.shape[1], config.head_size)
    block = jax.checkpoint(_prefix_block) if remat else _prefix_block
    layers = []
    for layer in range(config.layers):
        x, shared = block(scope(weights, f"trunk.{layer}"), x, turn, mask)
        layers.append(shared)
    last = prompt[jnp.arange(len(prompt)), mask[:, features.shape[1] :].sum(-1) - 1]
    return _norm(weights["trunk.norm"], x[:, 0]), Prefix(tuple(layers), mask, last)


class PrefixVjp(NamedTuple):
    prefix: Prefix
    pull_back: Any  # from the cotangents of the prefix's layers to the gradient; it holds the activations


def encode_for_gradient(
    config: TrunkConfig, remat: bool, trained: Weights, frozen: Weights, inputs: PrefixInputs
) -> PrefixVjp:
    def encode(trained: Weights) -> tuple[tuple[KV, ...], Prefix]:
        prefix = encode_prefix(config, frozen | trained, inputs, remat)
        return prefix.layers, prefix

    _, pull_back, prefix = jax.vjp(encode, trained, has_aux=True)
    return PrefixVjp(prefix, pull_back)


def run_text(
    weights: Weights,
    prefix: Prefix,
    tokens: Int[Array, "B R N"],
    offsets: Int[Array, "#B #R N"],
    mask: Bool[Array, "#B #R N N"],
    cache: Cache | None = None,
    remat: bool = False,
) -> tuple[Float[Array, "B R N D"], tuple[KV, ...]]:
    """Final states of rows of text, and their keys and values.

    A token sees the whole prefix, its row of the cache, and what `mask` allows of its own row.
    """
    tokens = jnp.where(tokens == ECHO, prefix.last[:, None, None], tokens)
    x, turn = _embed(weights, tokens), prefix.rotation(offsets, limit=len(cache.filled) if cache else mask.shape[-1])
    block = jax.checkpoint(_text_block) if remat else _text_block
    layers = []
    for layer, shared in enumerate(prefix.layers):
        past = None if cache is None else (cache.layers[layer], cache.filled)
        x, own = block(scope(weights, f"trunk.{layer}"), x, turn, mask, shared, prefix.mask, past)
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


def _prefix_block(
    block: Weights, x: Float[Array, "B 1 P D"], turn: Rotation, mask: Bool[Array, "B P"]
) -> tuple[Float[Array, "B 1 P D"], KV]:
    queries, (keys, values) = project(block, _norm(block["attention_norm"], x), turn)
    live = jnp.take_along_axis(keys[:, :, 0], mask.argmax(-1)[:, None, None, None], axis=2)
    shared = KV(jnp.where(mask[:, None, :, None], keys[:, :, 0], live), values[:, :, 0])  # see `attend`
    return _add_branches(block, x, attend(queries, None, None, shared, mask)), shared


def _text_block(
    block: Weights,
    x: Float[Array, "B R N D"],
    turn: Rotation,
    mask: Bool[Array, "#B #R N N"],
    shared: KV,
    shared_mask: Bool[Array, "B P"],
    past: tuple[KV, Bool[Array, " M"]] | None,
) -> tuple[Float[Array, "B R N D"], KV]:
    queries, own = project(block, _norm(block["attention_norm"], x), turn)
    return _add_branches(block, x, attend(queries, own, mask, shared, shared_mask, past)), own


def _add_branches(
    block: Weights, x: Float[Array, "B R N D"], mixed: Float[Array, "B R N HF"]
) -> Float[Array, "B R N D"]:
    x += linear(block, "o", mixed)
    return x + gated_mlp(block, _norm(block["mlp_norm"], x))
