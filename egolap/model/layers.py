"""The pieces that the vision encoder, trunk and expert share."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from egolap.model import fused
from egolap.model.matmul import matmul

Weights = dict[str, Array]
Rotation = Float[Array, "B #R N 2 half"]  # cosines and sines

EPSILON = 1e-6
ROPE_BASE = 10_000.0
MASKED = -1e30  # finite, so that a padding row with nothing to see gives no NaN


class KV(NamedTuple):
    keys: Float[Array, "B K *rows N F"]
    values: Float[Array, "B K *rows N F"]


def scope(weights: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The weights under `name`, with that part of their names removed."""
    return {key.removeprefix(f"{name}."): value for key, value in weights.items() if key.startswith(f"{name}.")}


def linear(weights: Weights, name: str, x: Float[Array, "*shape in"]) -> Float[Array, "*shape out"]:
    rows = x.reshape(-1, x.shape[-1])
    y = matmul(rows, weights[f"{name}.kernel"]).astype(x.dtype)
    if f"{name}.lora_a" in weights:
        y += rows @ weights[f"{name}.lora_a"] @ weights[f"{name}.lora_b"]
    if f"{name}.bias" in weights:
        y += weights[f"{name}.bias"]
    return _split_by_batch(y).reshape(*x.shape[:-1], -1)


def _split_by_batch(x: Array) -> Array:
    """On a mesh, makes the compiler gather weights and leave activations where they are."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.lax.with_sharding_constraint(x, jax.P(mesh.axis_names)) if mesh.size > 1 else x


def rms(x: Float[Array, "*shape D"]) -> Float[Array, "*shape D"]:
    """Unit root mean square, in float32."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + EPSILON)


def gated_mlp(block: Weights, x: Float[Array, "*shape D"]) -> Float[Array, "*shape D"]:
    return linear(block, "down", jax.nn.gelu(linear(block, "gate", x)) * linear(block, "up", x))


def rotation(positions: Int[Array, "B #R N"], limit: int, head_size: int) -> Rotation:
    """RoPE for positions below `limit`. From a table, or the compiler takes sines again for every head and layer."""
    angles = np.outer(np.arange(limit), ROPE_BASE ** -np.linspace(0, 1, head_size // 2, endpoint=False))
    table = jnp.asarray(np.stack([np.cos(angles), np.sin(angles)], axis=1), jnp.float32)
    return table[positions]


def rope(x: Float[Array, "B R N heads F"], turn: Rotation) -> Float[Array, "B R N heads F"]:
    """Rotates the first half of each head against the second."""
    (first, second), (cos, sin) = jnp.split(x, 2, axis=-1), jnp.split(turn, 2, axis=-2)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def project(block: Weights, x: Float[Array, "B R N D"], turn: Rotation) -> tuple[Float[Array, "B R N H F"], KV]:
    """Queries, keys and values, with positions applied."""
    queries, keys, values = (linear(block, name, x).reshape(*x.shape[:-1], -1, 2 * turn.shape[-1]) for name in "qkv")
    return rope(queries, turn), KV(jnp.moveaxis(rope(keys, turn), 3, 1), jnp.moveaxis(values, 3, 1))


def self_attention(
    block: Weights, heads: int, x: Float[Array, "B R N D"], mask: Bool[Array, "#B #R #N N"] | None = None
) -> Float[Array, "B R N D"]:
    """Within each row, without rotary positions."""
    queries, keys, values = (linear(block, name, x).reshape(*x.shape[:-1], heads, -1) for name in "qkv")
    return linear(block, "o", attend(queries, KV(jnp.moveaxis(keys, 3, 1), jnp.moveaxis(values, 3, 1)), mask))


def attend(
    queries: Float[Array, "B R N H F"],
    own: KV | None,
    own_mask: Bool[Array, "#B #R #N N"] | None,
    shared: KV | None = None,
    shared_mask: Bool[Array, "B P"] | None = None,
    past: tuple[KV, Bool[Array, " M"]] | None = None,
) -> Float[Array, "B R N H*F"]:
    """One softmax over a row's own keys, those of its past that are marked, and the keys that all rows share.

    Rows, tokens and query heads fold into one matmul against the shared keys, which are never copied. A masked
    shared key must repeat a live one, which lets the largest score be found without a pass to apply the mask.
    """
    b, r, n, h, f = queries.shape
    if fused.ENABLED.value and past is None:  # decoding stores few scores anyway
        return fused.attend(queries, own, own_mask, shared, shared_mask)
    k = next(kv for kv in (own, shared) if kv).keys.shape[1]
    folded, parts = jnp.moveaxis((queries * f**-0.5).reshape(b, r, n, k, h // k, f), 3, 1), []
    if own is not None:
        parts.append((own, None if own_mask is None else own_mask[:, None, :, :, None], folded.reshape(b, k, r, -1, f)))
    if past is not None:
        parts.append((*past, folded.reshape(b, k, r, -1, f)))
    if shared is not None:
        mask = None if shared_mask is None else shared_mask[:, None, None, None, None]
        parts.append((shared, mask, folded.reshape(b, k, -1, f)))

    logits, peaks = [], []
    for kv, mask, rows in parts:
        scores = matmul(rows, kv.keys.mT).reshape(*folded.shape[:-1], -1)
        # An added mask, unlike a selected one, costs nothing in the backward pass.
        logits.append(scores if mask is None else scores + jnp.where(mask, 0.0, MASKED))
        peaks.append((scores if kv is shared else logits[-1]).max(-1, keepdims=True))
    peak = jax.lax.stop_gradient(functools.reduce(jnp.maximum, peaks))
    total, mixed = jnp.zeros(()), jnp.zeros(())
    for (kv, _, rows), scores in zip(parts, logits, strict=True):
        shares = jnp.exp(scores - peak)
        total += shares.sum(-1, keepdims=True)
        shares = shares.astype(queries.dtype).reshape(*rows.shape[:-1], -1)
        mixed += matmul(shares, kv.values).reshape(folded.shape)
    return jnp.moveaxis(mixed / total, 1, 3).reshape(b, r, n, h * f).astype(queries.dtype)
