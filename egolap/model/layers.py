"""The layers that the vision encoder, trunk and expert share."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from egolap.config.model import Activation
from egolap.model import fused
from egolap.model.matmul import matmul

Weights = dict[str, Array]
RopeCosSin = Float[Array, "B #R N 2 half"]

ACTIVATIONS = {"gelu": jax.nn.gelu, "silu": jax.nn.silu}
MASKED = -1e30  # finite, so that a padding row with nothing to see gives no NaN


class KV(NamedTuple):
    """One layer's attention keys and values."""

    keys: Float[Array, "B K *rows N F"]
    values: Float[Array, "B K *rows N F"]


def scope(weights: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Selects the weights under `name`, and removes that part of their names."""
    start = f"{name}."
    return {key.removeprefix(start): value for key, value in weights.items() if key.startswith(start)}


def linear(weights: Weights, name: str, x: Float[Array, "*shape in"]) -> Float[Array, "*shape out"]:
    """Applies the dense layer `name`: xW + xAB + b. The LoRA pair (Hu et al., 2021) and the bias are optional."""
    rows = x.reshape(-1, x.shape[-1])
    y = matmul(rows, weights[f"{name}.kernel"]).astype(x.dtype)
    if f"{name}.lora_a" in weights:
        low_rank = matmul(rows, weights[f"{name}.lora_a"]).astype(x.dtype)
        y += matmul(low_rank, weights[f"{name}.lora_b"]).astype(x.dtype)
    if f"{name}.bias" in weights:
        y += weights[f"{name}.bias"]
    return _shard_by_batch(y).reshape(*x.shape[:-1], -1)


def _shard_by_batch(x: Array) -> Array:
    """Shards `x` along its first axis, so that on a mesh the compiler gathers weights and not activations."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size > 1:
        return jax.lax.with_sharding_constraint(x, jax.P(mesh.axis_names))
    return x


def rms(x: Float[Array, "*shape D"], epsilon: float = 1e-6) -> Float[Array, "*shape D"]:
    """Scales to unit root mean square, in float32: x / √(mean(x²) + ε) (Zhang and Sennrich, 2019)."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)


def gated_mlp(block: Weights, x: Float[Array, "*shape D"], activation: Activation = "gelu") -> Float[Array, "*shape D"]:
    """Applies the gated feed-forward layer: down(activation(gate(x)) · up(x)) (Shazeer, 2020)."""
    gate = ACTIVATIONS[activation](linear(block, "gate", x))
    return linear(block, "down", gate * linear(block, "up", x))


def rope_cos_sin(positions: Int[Array, "B #R N"], max_length: int, head_size: int, base: float) -> RopeCosSin:
    """Looks up the cosines and sines of position · base^(−2i/F), for positions below `max_length`.

    They come from a constant table, or the compiler would compute them again for every head and layer.
    """
    frequencies = base ** -np.linspace(0, 1, head_size // 2, endpoint=False)
    angles = np.outer(np.arange(max_length), frequencies)
    table = jnp.asarray(np.stack([np.cos(angles), np.sin(angles)], axis=1), jnp.float32)
    return table[positions]


def apply_rope(x: Float[Array, "B R N heads F"], cos_sin: RopeCosSin) -> Float[Array, "B R N heads F"]:
    """Applies rotary position embeddings (Su et al., 2021), pairing each head's first half with its second."""
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.split(cos_sin, 2, axis=-2)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def project_qkv(
    block: Weights, x: Float[Array, "B R N D"], cos_sin: RopeCosSin
) -> tuple[Float[Array, "B R N H F"], KV]:
    """Projects to queries, keys and values, with RoPE on the queries and keys."""
    head_size = 2 * cos_sin.shape[-1]
    queries, keys, values = (linear(block, name, x).reshape(*x.shape[:-1], -1, head_size) for name in "qkv")
    queries = apply_rope(queries, cos_sin)
    keys = apply_rope(keys, cos_sin)
    return queries, _heads_first(keys, values)


def self_attention(
    block: Weights, heads: int, x: Float[Array, "B R N D"], mask: Bool[Array, "#B #R #N N"] | None = None
) -> Float[Array, "B R N D"]:
    """Applies multi-head self-attention within each row, without RoPE."""
    queries, keys, values = (linear(block, name, x).reshape(*x.shape[:-1], heads, -1) for name in "qkv")
    return linear(block, "o", attend(queries, _heads_first(keys, values), mask))


def _heads_first(keys: Float[Array, "B R N K F"], values: Float[Array, "B R N K F"]) -> KV:
    return KV(jnp.moveaxis(keys, 3, 1), jnp.moveaxis(values, 3, 1))


class _Segment(NamedTuple):
    """Some of the keys that one softmax spans, with the queries reshaped for a matmul against them."""

    kv: KV
    mask: Array | None
    queries: Array


def attend(
    queries: Float[Array, "B R N H F"],
    own: KV | None,
    own_mask: Bool[Array, "#B #R #N N"] | None,
    shared: KV | None = None,
    shared_mask: Bool[Array, "B P"] | None = None,
    past: tuple[KV, Bool[Array, " M"]] | None = None,
) -> Float[Array, "B R N H*F"]:
    """Computes grouped-query attention, softmax(QKᵀ / √F) V, with one softmax over up to three segments of keys.

    Args:
        queries: R rows of N tokens for each observation.
        own: the keys and values of each row's own tokens.
        own_mask: which of its row's tokens each token sees.
        shared: the prefix's keys and values. All rows attend to them in one matmul, so they are never copied.
        shared_mask: which of those are real. A masked key must be a copy of a real one, so that the largest score can
            be found without a pass to apply the mask.
        past: each row's KV cache, and which of its slots are filled.
    """
    b, r, n, h, f = queries.shape
    if fused.ENABLED.value and past is None:  # decoding stores few scores anyway
        return fused.attend(queries, own, own_mask, shared, shared_mask)
    some_keys = own or shared
    assert some_keys is not None
    k = some_keys.keys.shape[1]
    grouped = jnp.moveaxis((queries * f**-0.5).reshape(b, r, n, k, h // k, f), 3, 1)  # B K R N H/K F

    segments = []
    if own is not None:
        mask = None if own_mask is None else own_mask[:, None, :, :, None]
        segments.append(_Segment(own, mask, grouped.reshape(b, k, r, -1, f)))
    if past is not None:
        cache, filled = past
        segments.append(_Segment(cache, filled, grouped.reshape(b, k, r, -1, f)))
    if shared is not None:
        mask = None if shared_mask is None else shared_mask[:, None, None, None, None]
        segments.append(_Segment(shared, mask, grouped.reshape(b, k, -1, f)))

    logits, maxima = [], []
    for segment in segments:
        scores = matmul(segment.queries, segment.kv.keys.mT).reshape(*grouped.shape[:-1], -1)
        # An added mask, unlike a selected one, costs nothing in the backward pass.
        masked = scores if segment.mask is None else scores + jnp.where(segment.mask, 0.0, MASKED)
        logits.append(masked)
        maxima.append((scores if segment.kv is shared else masked).max(-1, keepdims=True))
    maximum = jax.lax.stop_gradient(functools.reduce(jnp.maximum, maxima))

    denominator, output = jnp.zeros(()), jnp.zeros(())
    for segment, scores in zip(segments, logits, strict=True):
        numerators = jnp.exp(scores - maximum).astype(queries.dtype)
        denominator += numerators.sum(-1, keepdims=True, dtype=jnp.float32)
        numerators = numerators.reshape(*segment.queries.shape[:-1], -1)
        output += matmul(numerators, segment.kv.values).reshape(grouped.shape)
    return jnp.moveaxis(output / denominator, 1, 3).reshape(b, r, n, h * f).astype(queries.dtype)
