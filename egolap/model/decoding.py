"""Sampling many completions against one prefix, with a key-value cache.

Completions that are the same so far run as one row, and finished ones do not run. Shapes must be static, so each step
takes the narrowest of a few widths that holds the rows which are left.
"""

import functools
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
WIDTHS = (1 / 8, 5 / 16, 5 / 8)  # of the group
NARROWEST = 6  # rows; a width below this saves less than it takes to compile
Layers = tuple[KV, ...]
Drawn = tuple[Int[Array, "B G"], Float[Array, "B G"]]


class Decoded(NamedTuple):
    """Zero after each completion's `lengths`, which count its EOS."""

    tokens: Int[Array, "B G T"]
    logprobs: Float[Array, "B G T"]
    lengths: Int[Array, "B G"]
    finished: Bool[Array, "B G"]


class State(NamedTuple):
    out: Decoded
    cache: Layers  # flipped
    twins: Int[Array, "B G"]  # the first completion that has the same tokens
    t: Int[Array, ""]


def decode(
    config: TrunkConfig,
    weights: Weights,
    prefix: trunk.Prefix,
    marker: Int[Array, " M"],
    uniforms: Float[Array, "B G T"],
    temperature: float,
    stop: int = EOS,
    merge: bool = True,
) -> Decoded:
    """Continue `marker`. The randomness is all in `uniforms`: one number for each token that may be drawn."""
    (b, g, limit), prefix = uniforms.shape, prefix.before(marker[:1])
    given, slots = len(marker), len(marker) + limit - 1
    widths = [*(int(g * share) for share in WIDTHS if merge and g * share >= NARROWEST), g]

    def feed(tokens: Int[Array, "B R N"], slot: Array | int, past: trunk.Cache | None) -> tuple[Array, Layers]:
        offsets, causal = (slot + jnp.arange(n := tokens.shape[-1]))[None, None], jnp.tri(n, dtype=bool)[None, None]
        states, newest = trunk.run_text(weights, prefix, tokens, offsets, causal, past)
        return trunk.logits(weights, states[:, :, -1]) / temperature, newest

    def run(width: int, state: State, leads: Bool[Array, "B G"]) -> tuple[Drawn, Layers]:
        """The next tokens, and the keys and values of the last ones."""
        slot, last, cache = given + state.t - 1, state.out.tokens[:, :, state.t - 1], state.cache
        rows = jnp.broadcast_to(jnp.arange(g), (b, g))
        if width < g:
            chosen = jnp.argsort(~leads, stable=True)[:, :width]
            rows = jnp.clip(_pick(jnp.cumsum(leads, axis=1) - 1, state.twins), 0, width - 1)
            last, cache = _pick(last, chosen), _pick_rows(cache, chosen)
        logits, newest = feed(last[..., None], slot, trunk.Cache(_flip(cache), jnp.arange(slots) < slot))
        return jax.vmap(draw)(logits, rows, uniforms[:, :, state.t]), _pick_rows(newest, rows)

    def step(state: State) -> State:
        leads = (state.twins == jnp.arange(g)) & ~state.out.finished
        narrowest = jnp.sum(jnp.array(widths) < leads.sum(1).max())
        drawn, newest = jax.lax.switch(narrowest, [functools.partial(run, width) for width in widths], state, leads)
        return _advance(state._replace(cache=_write(state.cache, newest, given + state.t - 1)), drawn, stop)

    # The marker is the same for the whole group, so it runs as one row.
    logits, newest = feed(jnp.broadcast_to(marker, (b, 1, given)), 0, None)
    empty = jnp.zeros((b, config.kv_heads, 1, slots, config.head_size), weights["trunk.embedding"].dtype)
    cache = _write(_flip((KV(empty, empty),) * config.layers), newest, 0)
    zeros, first = jnp.zeros((b, g, limit), jnp.int32), jnp.zeros((b, g), jnp.int32)
    out = Decoded(zeros, zeros.astype(jnp.float32), first, first.astype(bool))
    drawn = jax.vmap(draw)(logits, first, uniforms[:, :, 0])
    start = _advance(State(out, _pick_rows(cache, first), first, jnp.int32(0)), drawn, stop)
    return jax.lax.while_loop(lambda state: (state.t < limit) & ~state.out.finished.all(), step, start).out


def _advance(state: State, drawn: Drawn, stop: int) -> State:
    out, t = state.out, state.t
    tokens, logprobs = (jnp.where(out.finished, blank, x) for blank, x in zip((PAD, 0.0), drawn, strict=True))
    same = (state.twins[:, :, None] == state.twins[:, None]) & (tokens[:, :, None] == tokens[:, None])
    out = Decoded(
        out.tokens.at[:, :, t].set(tokens),
        out.logprobs.at[:, :, t].set(logprobs),
        out.lengths + ~out.finished,
        out.finished | (tokens == stop),
    )
    return State(out, state.cache, same.argmax(-1), t + 1)


def _flip(layers: Layers) -> Layers:
    """Keys are stored transposed, as their matmul reads them; else each step would copy them all."""
    return tuple(KV(keys.mT, values) for keys, values in layers)


def _write(cache: Layers, new: Layers, slot: Array | int) -> Layers:
    """After the step has read the cache, and not before: with two readers of the result, XLA would copy it."""
    write = jax.lax.dynamic_update_slice_in_dim
    return tuple(
        KV(write(old.keys, keys, slot, 4), write(old.values, values, slot, 3))
        for old, (keys, values) in zip(cache, _flip(new), strict=True)
    )


def _pick(values: Array, rows: Int[Array, "B R"]) -> Array:
    return jnp.take_along_axis(values, rows, axis=1, mode="promise_in_bounds")


def _pick_rows(cache: Layers, rows: Int[Array, "B R"]) -> Layers:
    return jax.tree.map(lambda x: jax.vmap(lambda each, at: each[:, at])(x, rows), cache)


def draw(
    logits: Float[Array, "R V"], rows: Int[Array, " G"], uniforms: Float[Array, " G"]
) -> tuple[Int[Array, " G"], Float[Array, " G"]]:
    """A token from each of `rows`, and its log-prob, by inverse CDF: over blocks of the vocabulary, then within one.

    That takes one random number a token, where Gumbel noise takes V, and keeps float32 running sums short.
    """
    blocks = jnp.pad(logits, [(0, 0), (0, -logits.shape[-1] % BLOCK)], constant_values=-jnp.inf)
    blocks = blocks.reshape(len(logits), -1, BLOCK)
    peaks, greedy = blocks.max(-1), uniforms == GREEDY
    peak = peaks.max(-1, keepdims=True)
    sums = jnp.exp(blocks - peak[..., None]).sum(-1)[rows]
    block, rest = _locate(sums, uniforms * sums.sum(-1))
    block = jnp.where(greedy, peaks.argmax(-1)[rows], block)
    shifted = blocks[rows, block] - peak[rows]
    within = jnp.where(greedy, shifted.argmax(-1), _locate(jnp.exp(shifted), rest)[0])
    return block * BLOCK + within, _pick(shifted, within[:, None])[:, 0] - jnp.log(sums.sum(-1))


def _locate(masses: Float[Array, "G M"], point: Float[Array, " G"]) -> tuple[Int[Array, " G"], Float[Array, " G"]]:
    """The bin that holds `point`, and how far into it the point lies. Rounding never picks an empty bin."""
    starts = jnp.cumsum(masses, axis=-1) - masses
    index = jnp.where((masses > 0) & (starts <= point[:, None]), jnp.arange(masses.shape[-1]), 0).max(-1)
    return index, jnp.maximum(point - _pick(starts, index[:, None])[:, 0], 0)
