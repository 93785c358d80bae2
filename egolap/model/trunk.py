"""The language-model backbone: a prefix of images and prompt, and causal text that attends to it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from egolap.config.model import FEATURE, TrunkConfig
from egolap.language.tokens import REPEAT_LAST_PROMPT_TOKEN
from egolap.model.layers import (
    KV,
    RopeCosSin,
    Weights,
    attend,
    gated_mlp,
    linear,
    project_qkv,
    rms,
    rope_cos_sin,
    scope,
)
from egolap.model.matmul import matmul


class PrefixInputs(NamedTuple):
    """An observation's image embeddings and prompt tokens. `mask` is false for absent cameras and for padding.

    A chat `template` has tokens among the images. Their rows of `features` are empty, and the trunk embeds them.
    """

    features: Shaped[np.ndarray | Array, "B I D"]
    prompt: Int[np.ndarray | Array, "B L"]
    mask: Bool[np.ndarray | Array, "B P"]
    template: Int[np.ndarray | Array, "B I"] | None = None  # see `VisionConfig.template`


class Prefix(NamedTuple):
    """An observation's KV cache, which of its tokens are real, and the last token of its prompt."""

    layers: tuple[KV, ...]
    mask: Bool[Array, "B P"]
    last_token: Int[Array, " B"]

    def for_text(self, first: Int[Array, " #B"]) -> "Prefix":
        """Returns the prefix as it is seen by text that opens with the token `first`.

        With no marker, the prompt's last token predicts the first of the text. So the text opens with a repeat of that
        token. The original is masked here, and the repeat takes its position and gets the same keys and values.
        """
        is_last = jnp.cumsum(self.mask, axis=-1) == self.mask.sum(-1, keepdims=True)
        repeated = is_last & (first == REPEAT_LAST_PROMPT_TOKEN)[:, None]
        return self._replace(mask=self.mask & ~repeated)

    def rope_after(self, config: TrunkConfig, offsets: Int[Array, "#B #R N"], max_offset: int) -> RopeCosSin:
        """Returns RoPE for text or action tokens at `offsets` after the prefix. Masked tokens take up no position."""
        positions = self.mask.sum(-1)[:, None, None] + offsets
        return rope_cos_sin(positions, self.mask.shape[1] + max_offset, config.head_size, config.rope_base)


class Cache(NamedTuple):
    """The KV cache of the text that each row has decoded so far."""

    layers: tuple[KV, ...]
    filled: Bool[Array, " M"]


def encode_prefix(config: TrunkConfig, weights: Weights, inputs: PrefixInputs, remat: bool = False) -> Prefix:
    """Computes the prefix's KV cache. The final states go unread, so the compiler skips most of the last layer."""
    return run_prefix(config, weights, inputs, remat)[1]


def run_prefix(
    config: TrunkConfig, weights: Weights, inputs: PrefixInputs, remat: bool = False
) -> tuple[Float[Array, "B P D"], Prefix]:
    """Runs the trunk over images and prompt, and returns their final states and KV cache."""
    features, prompt, mask = map(jnp.asarray, (inputs.features, inputs.prompt, inputs.mask))
    if inputs.template is not None:
        template = jnp.asarray(inputs.template)
        features = jnp.where((template == FEATURE)[..., None], features, _embed(config, weights, template))
    x = jnp.concatenate([features, _embed(config, weights, prompt)], axis=1)[:, None]
    positions = jnp.cumsum(mask, axis=-1)[:, None] - 1
    cos_sin = rope_cos_sin(positions, mask.shape[1], config.head_size, config.rope_base)
    block = jax.checkpoint(_prefix_block, static_argnums=0) if remat else _prefix_block
    layers = []
    for layer in range(config.layers):
        x, shared = block(config, scope(weights, f"trunk.{layer}"), x, cos_sin, mask)
        layers.append(shared)
    rows = jnp.arange(len(prompt))
    prompt_lengths = mask[:, features.shape[1] :].sum(-1)
    last_token = prompt[rows, prompt_lengths - 1]
    return _rms_norm(config, weights["trunk.norm"], x[:, 0]), Prefix(tuple(layers), mask, last_token)


class PrefixVjp(NamedTuple):
    """An encoded prefix, with the backward pass of its encoding."""

    prefix: Prefix
    vjp: Any  # from the cotangents of the prefix's layers to the gradient; it holds the activations


def encode_for_gradient(
    config: TrunkConfig, remat: bool, trained: Weights, frozen: Weights, inputs: PrefixInputs
) -> PrefixVjp:
    """Encodes the prefix, and keeps what a later backward pass to the `trained` weights needs."""

    def encode(trained: Weights) -> tuple[tuple[KV, ...], Prefix]:
        prefix = encode_prefix(config, frozen | trained, inputs, remat)
        return prefix.layers, prefix

    _, vjp, prefix = jax.vjp(encode, trained, has_aux=True)
    return PrefixVjp(prefix, vjp)


def run_text(
    config: TrunkConfig,
    weights: Weights,
    prefix: Prefix,
    tokens: Int[Array, "B R N"],
    offsets: Int[Array, "#B #R N"],
    mask: Bool[Array, "#B #R N N"],
    cache: Cache | None = None,
    remat: bool = False,
) -> tuple[Float[Array, "B R N D"], tuple[KV, ...]]:
    """Runs the trunk over rows of text, and returns their final states and their keys and values.

    A token sees the whole prefix, its row of the cache, and what `mask` allows of its own row. `offsets` are positions,
    counted from the end of the prefix.
    """
    tokens = jnp.where(tokens == REPEAT_LAST_PROMPT_TOKEN, prefix.last_token[:, None, None], tokens)
    x = _embed(config, weights, tokens)
    cos_sin = prefix.rope_after(config, offsets, max_offset=len(cache.filled) if cache else mask.shape[-1])
    block = jax.checkpoint(_text_block, static_argnums=0) if remat else _text_block
    layers = []
    for layer, shared in enumerate(prefix.layers):
        past = None if cache is None else (cache.layers[layer], cache.filled)
        x, own = block(config, scope(weights, f"trunk.{layer}"), x, cos_sin, mask, shared, prefix.mask, past)
        layers.append(own)
    return _rms_norm(config, weights["trunk.norm"], x), tuple(layers)


def head_table(weights: Weights) -> Float[Array, "V D"]:
    """Returns the output head, which is the embedding table unless the model has another."""
    return weights.get("trunk.head", weights["trunk.embedding"])


def logits(table: Float[Array, "V D"], states: Float[Array, "*shape D"]) -> Float[Array, "*shape V"]:
    """Projects final states onto the rows of the output head."""
    scores = matmul(states.reshape(-1, states.shape[-1]), table, transposed=True)
    return scores.reshape(*states.shape[:-1], -1)


def _embed(config: TrunkConfig, weights: Weights, tokens: Int[Array, "*shape"]) -> Float[Array, "*shape D"]:
    table = weights["trunk.embedding"]
    scale = config.width**0.5 if config.scale_embeddings else 1.0
    return (table[tokens].astype(jnp.float32) * scale).astype(table.dtype)


def _rms_norm(config: TrunkConfig, scale: Float[Array, " D"], x: Float[Array, "*shape D"]) -> Float[Array, "*shape D"]:
    return (rms(x, config.norm_epsilon) * (config.norm_offset + scale.astype(jnp.float32))).astype(x.dtype)


def _prefix_block(
    config: TrunkConfig, block: Weights, x: Float[Array, "B 1 P D"], cos_sin: RopeCosSin, mask: Bool[Array, "B P"]
) -> tuple[Float[Array, "B 1 P D"], KV]:
    queries, (keys, values) = project_qkv(block, _rms_norm(config, block["attention_norm"], x), cos_sin)
    # `attend` needs each masked key to be a copy of a real one.
    real_key = jnp.take_along_axis(keys[:, :, 0], mask.argmax(-1)[:, None, None, None], axis=2)
    shared = KV(jnp.where(mask[:, None, :, None], keys[:, :, 0], real_key), values[:, :, 0])
    if config.causal_prefix:
        earlier = jnp.tri(mask.shape[1], dtype=bool) & mask[:, None, None]
        attended = attend(queries, KV(keys, values), earlier)
    else:
        attended = attend(queries, None, None, shared, mask)
    return _finish_block(config, block, x, attended), shared


def _text_block(
    config: TrunkConfig,
    block: Weights,
    x: Float[Array, "B R N D"],
    cos_sin: RopeCosSin,
    mask: Bool[Array, "#B #R N N"],
    shared: KV,
    shared_mask: Bool[Array, "B P"],
    past: tuple[KV, Bool[Array, " M"]] | None,
) -> tuple[Float[Array, "B R N D"], KV]:
    queries, own = project_qkv(block, _rms_norm(config, block["attention_norm"], x), cos_sin)
    return _finish_block(config, block, x, attend(queries, own, mask, shared, shared_mask, past)), own


def _finish_block(
    config: TrunkConfig, block: Weights, x: Float[Array, "B R N D"], attended: Float[Array, "B R N HF"]
) -> Float[Array, "B R N D"]:
    """Adds the attention's output, and then the feed-forward layer's, to the residual stream."""
    x += linear(block, "o", attended)
    return x + gated_mlp(block, _rms_norm(config, block["mlp_norm"], x), config.activation)
