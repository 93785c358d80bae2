"""The pieces that the vision encoder, trunk and expert share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Weights = dict[str, Array]

EPSILON = 1e-6
ROPE_BASE = 10_000.0
MASKED = -1e30  # finite, so that a padding row with nothing to see gives no NaN


class KV(NamedTuple):
    keys: Float[Array, "B K *rows N F"]
    values: Float[Array, "B K *rows N F"]


def scope(weights: Weights, name: str) -> Weights:
    """The weights under `name`, with that part of their names removed."""
    return {key.removeprefix(f"{name}."): value for key, value in weights.items() if key.startswith(f"{name}.")}


def matmul(x: Float[Array, "*batch M K"], y: Float[Array, "*batch K N"]) -> Float[Array, "*batch M N"]:
    """With a float32 result, whatever the operands' precision."""
    return jnp.matmul(x, y, preferred_element_type=jnp.float32)


def linear(weights: Weights, name: str, x: Float[Array, "*shape in"]) -> Float[Array, "*shape out"]:
    rows = x.reshape(-1, x.shape[-1])
    y = rows @ weights[f"{name}.kernel"]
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


def rope(x: Float[Array, "B R N heads F"], positions: Int[Array, "B #R N"]) -> Float[Array, "B R N heads F"]:
    """Rotates the first half of each head against the second."""
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * ROPE_BASE ** (-jnp.arange(half) / half)
    sin, cos, first, second = jnp.sin(angles), jnp.cos(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def project(
    block: Weights, x: Float[Array, "B R N D"], positions: Int[Array, "B #R N"], head_size: int
) -> tuple[Float[Array, "B R N H F"], KV]:
    """Queries, keys and values, with positions applied."""
    queries, keys, values = (linear(block, name, x).reshape(*x.shape[:-1], -1, head_size) for name in "qkv")
    return rope(queries, positions), KV(jnp.moveaxis(rope(keys, positions), 3, 1), jnp.moveaxis(values, 3, 1))


def attend(
    queries: Float[Array, "B R N H F"],
    own: KV,
    own_mask: Bool[Array, "#B #R #N M"] | None,
    shared: KV | None = None,
    shared_mask: Bool[Array, "B P"] | None = None,
) -> Float[Array, "B R N H*F"]:
    """One softmax over a row's own keys and the keys that all rows share.

    Rows, tokens and query heads fold into one matmul against the shared keys, which are never copied.
    """
    b, r, n, h, f = queries.shape
    k = own.keys.shape[1]
    folded = jnp.moveaxis((queries * f**-0.5).reshape(b, r, n, k, h // k, f), 3, 1)
    parts = [(own, None if own_mask is None else own_mask[:, None, :, :, None], folded.reshape(b, k, r, -1, f))]
    if shared is not None:
        mask = None if shared_mask is None else shared_mask[:, None, None, None, None]
        parts.append((shared, mask, folded.reshape(b, k, -1, f)))

    logits = []
    for kv, mask, rows in parts:
        scores = matmul(rows, kv.keys.mT).reshape(*folded.shape[:-1], -1)
        # An added mask, unlike a selected one, costs nothing in the backward pass.
        logits.append(scores if mask is None else scores + jnp.where(mask, 0.0, MASKED))
    peak = jax.lax.stop_gradient(jnp.stack([scores.max(-1, keepdims=True) for scores in logits]).max(0))
    total, mixed = jnp.zeros(()), jnp.zeros(())
    for (kv, _, rows), scores in zip(parts, logits, strict=True):
        shares = jnp.exp(scores - peak)
        total += shares.sum(-1, keepdims=True)
        shares = shares.astype(queries.dtype).reshape(*rows.shape[:-1], -1)
        mixed += matmul(shares, kv.values).reshape(folded.shape)
    return jnp.moveaxis(mixed / total, 1, 3).reshape(b, r, n, h * f).astype(queries.dtype)
