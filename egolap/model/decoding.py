"""Sampling many completions against one prefix, with a key-value cache."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from egolap.config.model import TrunkConfig
from egolap.language.tokens import EOS, PAD
from egolap.model import trunk
from egolap.model.layers import KV, Weights

GREEDY = -1.0  # in place of a uniform number: take the likeliest token
BLOCK = 128


class Completions(NamedTuple):
    """Zero after each completion's `lengths`, which count its EOS."""

    tokens: Int[Array, "B G T"]
    logprobs: Float[Array, "B G T"]
    lengths: Int[Array, "B G"]
    finished: Bool[Array, "B G"]


def decode(
    config: TrunkConfig,
    weights: Weights,
    prefix: trunk.Prefix,
    marker: Int[Array, " M"],
    uniforms: Float[Array, "B G T"],
    temperature: float,
    stop: int = EOS,
) -> Completions:
    """Continue `marker`. The randomness is all in `uniforms`: one number for each token that may be drawn."""
    (b, g, limit), prefix = uniforms.shape, prefix.before(marker[:1])
    given, slots = len(marker), jnp.arange(len(marker) + limit - 1)

    def feed(layers: tuple[KV, ...], tokens: Int[Array, "B R N"], slot: Int[Array, ""]) -> tuple[Array, tuple[KV, ...]]:
        offsets = (slot + jnp.arange(tokens.shape[-1]))[None, None]
        cache = trunk.Cache(layers, slot)
        states, layers = trunk.run_text(weights, prefix, tokens, offsets, slots <= offsets[..., None], cache)
        return trunk.logits(weights, states[:, :, -1]) / temperature, layers

    def record(out: Completions, logits: Float[Array, "B G V"], t: Int[Array, ""]) -> Completions:
        tokens, logprobs = draw(logits, uniforms[:, :, t])
        return Completions(
            out.tokens.at[:, :, t].set(jnp.where(out.finished, PAD, tokens)),
            out.logprobs.at[:, :, t].set(jnp.where(out.finished, 0.0, logprobs)),
            out.lengths + ~out.finished,
            out.finished | (tokens == stop),
        )

    def step(carry: tuple[Completions, tuple[KV, ...], Array]) -> tuple[Completions, tuple[KV, ...], Array]:
        out, layers, t = carry
        logits, layers = feed(layers, out.tokens[:, :, t - 1, None], given + t - 1)
        return record(out, logits, t), layers, t + 1

    # The marker is the same for the whole group, so it runs as one row.
    empty = jnp.zeros((b, config.kv_heads, 1, len(slots), config.head_size), weights["trunk.embedding"].dtype)
    logits, layers = feed((KV(empty, empty),) * config.layers, jnp.broadcast_to(marker, (b, 1, given)), jnp.int32(0))
    zeros = jnp.zeros((b, g, limit), jnp.int32)
    out = Completions(zeros, zeros.astype(jnp.float32), zeros[..., 0], zeros[..., 0].astype(bool))
    start = (
        record(out, logits.repeat(g, axis=1), jnp.int32(0)),
        jax.tree.map(lambda x: x.repeat(g, axis=2), layers),
        jnp.int32(1),
    )
    return jax.lax.while_loop(lambda carry: (carry[2] < limit) & ~carry[0].finished.all(), step, start)[0]


def draw(
    logits: Float[Array, "*rows V"], uniforms: Float[Array, "*rows"]
) -> tuple[Int[Array, "*rows"], Float[Array, "*rows"]]:
    """Tokens and their log-probs, by inverse CDF: first over blocks of the vocabulary, then within one.

    That takes one random number a token, where Gumbel noise takes V, and keeps float32 running sums short.
    """
    shifted = logits - logits.max(-1, keepdims=True)
    padding = [(0, 0)] * uniforms.ndim + [(0, -logits.shape[-1] % BLOCK)]
    blocks = jnp.pad(jnp.exp(shifted), padding).reshape(*uniforms.shape, -1, BLOCK)
    sums = blocks.sum(-1)
    block, rest = _locate(sums, uniforms * sums.sum(-1))
    within, _ = _locate(jnp.take_along_axis(blocks, block[..., None, None], axis=-2)[..., 0, :], rest)
    greedy = uniforms == GREEDY
    tokens = block * BLOCK + within
    tokens = jax.lax.cond(greedy.any(), lambda: jnp.where(greedy, logits.argmax(-1), tokens), lambda: tokens)
    return tokens, jnp.take_along_axis(shifted, tokens[..., None], axis=-1)[..., 0] - jnp.log(sums.sum(-1))


def _locate(
    masses: Float[Array, "*rows M"], point: Float[Array, "*rows"]
) -> tuple[Int[Array, "*rows"], Float[Array, "*rows"]]:
    """The bin that holds `point`, and how far into it the point lies. Rounding never picks an empty bin."""
    starts = jnp.cumsum(masses, axis=-1) - masses
    bins = jnp.arange(masses.shape[-1])
    index = jnp.where((masses > 0) & (starts <= point[..., None]), bins, 0).max(-1)
    return index, jnp.maximum(point - jnp.take_along_axis(starts, index[..., None], axis=-1)[..., 0], 0)
