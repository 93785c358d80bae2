"""Samples many completions of one prefix, with a KV cache.

Completions that are duplicates so far run as one row, that of their representative, and finished ones do not run.
Shapes must be static, so each step takes the smallest of a few row counts that holds the rows which are left.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from egolap.config.model import PAD, TrunkConfig
from egolap.language.automaton import Automaton
from egolap.model import trunk
from egolap.model.layers import KV, MASKED, Weights

GREEDY = -1.0  # in place of a uniform number: take the likeliest token
NEVER = -1  # as a stop token
VOCABULARY_BLOCK = 128
ROW_FRACTIONS = (1 / 8, 5 / 16, 1 / 2, 3 / 4)  # of the group
MIN_ROWS = 6  # a step with fewer saves less time than it takes to compile
Layers = tuple[KV, ...]
Sampled = tuple[Int[Array, "B G"], Float[Array, "B G"]]  # one token of each completion, and its log-prob


class Decoded(NamedTuple):
    """Sampled completions. `lengths` count the EOS, and tokens and log-probs are zero after it."""

    tokens: Int[Array, "B G T"]
    logprobs: Float[Array, "B G T"]
    lengths: Int[Array, "B G"]
    finished: Bool[Array, "B G"]


class _LoopState(NamedTuple):
    out: Decoded
    cache: Layers  # with transposed keys
    representatives: Int[Array, "B G"]  # for each completion, the first one that has the same tokens so far
    t: Int[Array, ""]
    grammar_states: Int[Array, "B G"]  # the automaton's, if there is one


def decode(
    config: TrunkConfig,
    weights: Weights,
    prefix: trunk.Prefix,
    marker: Int[Array, " M"],
    uniforms: Float[Array, "B G T"],
    temperature: float,
    ignore_eos: bool = False,
    merge: bool = True,
    automaton: Automaton | None = None,
    starts: Int[Array, " B"] | None = None,
) -> Decoded:
    """Samples G completions of up to T tokens for each observation.

    Args:
        config: the trunk's dimensions.
        weights: the model's weights.
        prefix: the encoded observations.
        marker: the forced tokens that every completion follows.
        uniforms: all the randomness: a number in [0, 1), or `GREEDY`, for each token that may be sampled.
        temperature: divides the logits, for the returned log-probs too.
        ignore_eos: whether completions go on to the limit, as for a benchmark.
        merge: whether duplicates run as one row. If not, as for a baseline, every step runs the whole group.
        automaton: if given, each token is drawn from those that it allows, and log-probs are renormalised over them.
        starts: the automaton's first state for each observation, which must come with it.
    """
    batch, group, max_tokens = uniforms.shape
    prefix = prefix.for_text(marker[:1])
    cache_length = len(marker) + max_tokens - 1
    stop = NEVER if ignore_eos else config.eos
    row_counts = _row_counts(group) if merge else [group]
    automaton = jax.tree.map(jnp.asarray, automaton)

    def forward(tokens: Int[Array, "B R N"], slot: Array | int, past: trunk.Cache | None) -> tuple[Array, Layers]:
        """Returns the logits that follow `tokens`, and their keys and values."""
        offsets = (slot + jnp.arange(tokens.shape[-1]))[None, None]
        causal = jnp.tri(tokens.shape[-1], dtype=bool)[None, None]
        states, new_kv = trunk.run_text(config, weights, prefix, tokens, offsets, causal, past)
        return trunk.logits(trunk.head_table(weights), states[:, :, -1]) / temperature, new_kv

    def sample_next(row_count: int, state: _LoopState, active: Bool[Array, "B G"]) -> tuple[Sampled, Layers]:
        """Returns each completion's next token, and the keys and values of its last, from `row_count` rows."""
        slot = len(marker) + state.t - 1
        last, cache, grammar_states = state.out.tokens[:, :, state.t - 1], state.cache, state.grammar_states
        rows = jnp.broadcast_to(jnp.arange(group), (batch, group))  # the row that serves each completion
        if row_count < group:
            running = jnp.argsort(~active, stable=True)[:, :row_count]
            row_of_active = jnp.cumsum(active, axis=1) - 1
            rows = jnp.clip(_gather(row_of_active, state.representatives), 0, row_count - 1)
            last, cache = _gather(last, running), _gather_rows(cache, running)
            grammar_states = _gather(grammar_states, running)
        inputs = last[..., None]
        past = trunk.Cache(_transpose_keys(cache), filled=jnp.arange(cache_length) < slot)
        logits, new_kv = forward(inputs, slot, past)
        logits = _constrain(logits, automaton, grammar_states, state.t)
        return jax.vmap(draw)(logits, rows, uniforms[:, :, state.t]), _gather_rows(new_kv, rows)

    def step(state: _LoopState) -> _LoopState:
        active = (state.representatives == jnp.arange(group)) & ~state.out.finished
        smallest_that_fits = jnp.sum(jnp.array(row_counts) < active.sum(1).max())
        branches = [functools.partial(sample_next, row_count) for row_count in row_counts]
        sampled, new_kv = jax.lax.switch(smallest_that_fits, branches, state, active)
        cache = _write_cache(state.cache, new_kv, len(marker) + state.t - 1)
        return _append(state._replace(cache=cache), sampled, stop, automaton)

    def unfinished(state: _LoopState) -> Bool[Array, ""]:
        return (state.t < max_tokens) & ~state.out.finished.all()

    # The marker is the same for the whole group, so it runs as one row.
    logits, new_kv = forward(jnp.broadcast_to(marker, (batch, 1, len(marker))), 0, None)
    empty = jnp.zeros((batch, config.kv_heads, 1, cache_length, config.head_size), weights["trunk.embedding"].dtype)
    cache = _write_cache(_transpose_keys((KV(empty, empty),) * config.layers), new_kv, 0)
    padding = jnp.zeros((batch, group, max_tokens), jnp.int32)
    zeros = jnp.zeros((batch, group), jnp.int32)
    out = Decoded(tokens=padding, logprobs=padding.astype(jnp.float32), lengths=zeros, finished=zeros.astype(bool))
    grammar_states = zeros if starts is None else zeros + starts[:, None]
    logits = _constrain(logits, automaton, grammar_states[:, :1], jnp.int32(0))
    sampled = jax.vmap(draw)(logits, zeros, uniforms[:, :, 0])
    state = _LoopState(
        out, _gather_rows(cache, zeros), representatives=zeros, t=jnp.int32(0), grammar_states=grammar_states
    )
    return jax.lax.while_loop(unfinished, step, _append(state, sampled, stop, automaton)).out


def _row_counts(group: int) -> list[int]:
    """Returns the numbers of rows for which a step is compiled, in rising order."""
    partial = [int(group * fraction) for fraction in ROW_FRACTIONS if group * fraction >= MIN_ROWS]
    return [*partial, group]


def _constrain(
    logits: Float[Array, "B R V"], automaton: Automaton | None, states: Int[Array, "B R"], position: Int[Array, ""]
) -> Float[Array, "B R V"]:
    """Masks the logits of the tokens that the automaton, if there is one, does not allow."""
    if automaton is None:
        return logits
    return jnp.where(automaton.allowed(states, position, jnp.arange(logits.shape[-1])), logits, MASKED)


def _append(state: _LoopState, sampled: Sampled, stop: int, automaton: Automaton | None) -> _LoopState:
    """Adds a token to each unfinished completion, and finds which completions are still duplicates."""
    out, representatives = state.out, state.representatives
    tokens = jnp.where(out.finished, PAD, sampled[0])
    logprobs = jnp.where(out.finished, 0.0, sampled[1])
    same_history = representatives[:, :, None] == representatives[:, None]
    duplicates = same_history & (tokens[:, :, None] == tokens[:, None])
    out = Decoded(
        tokens=out.tokens.at[:, :, state.t].set(tokens),
        logprobs=out.logprobs.at[:, :, state.t].set(logprobs),
        lengths=out.lengths + ~out.finished,
        finished=out.finished | (tokens == stop),
    )
    grammar_states = state.grammar_states if automaton is None else automaton.step(state.grammar_states, tokens)
    return _LoopState(out, state.cache, duplicates.argmax(-1), state.t + 1, grammar_states)


def _transpose_keys(layers: Layers) -> Layers:
    """Converts to or from the cache's form. It holds keys as their matmul reads them, or each step would copy them."""
    return tuple(KV(keys.mT, values) for keys, values in layers)


def _write_cache(cache: Layers, new_kv: Layers, slot: Array | int) -> Layers:
    """Writes keys and values at `slot`. Call it after the step has read the cache, or XLA copies the result."""
    layers = []
    for old, new in zip(cache, _transpose_keys(new_kv), strict=True):
        keys = jax.lax.dynamic_update_slice_in_dim(old.keys, new.keys, slot, axis=4)
        values = jax.lax.dynamic_update_slice_in_dim(old.values, new.values, slot, axis=3)
        layers.append(KV(keys, values))
    return tuple(layers)


def _gather(values: Array, indices: Int[Array, "B R"]) -> Array:
    return jnp.take_along_axis(values, indices, axis=1, mode="promise_in_bounds")


def _gather_rows(cache: Layers, rows: Int[Array, "B R"]) -> Layers:
    take_rows = jax.vmap(lambda heads, indices: heads[:, indices])
    return jax.tree.map(lambda array: take_rows(array, rows), cache)


def draw(
    logits: Float[Array, "R V"], rows: Int[Array, " G"], uniforms: Float[Array, " G"]
) -> tuple[Int[Array, " G"], Float[Array, " G"]]:
    """Samples a token from softmax(logits[row]) for each of `rows`, and returns it with its log-prob.

    It inverts the CDF in two stages: over blocks of the vocabulary, and then within one. That takes one random number
    a token, where Gumbel noise takes V, and keeps float32 running sums short.
    """
    blocks = jnp.pad(logits, [(0, 0), (0, -logits.shape[-1] % VOCABULARY_BLOCK)], constant_values=-jnp.inf)
    blocks = blocks.reshape(len(logits), -1, VOCABULARY_BLOCK)
    block_maxima = blocks.max(-1)
    greedy = uniforms == GREEDY
    maximum = block_maxima.max(-1, keepdims=True)

    masses = jnp.exp(blocks - maximum[..., None]).sum(-1)[rows]
    block, remainder = _invert_cdf(masses, uniforms * masses.sum(-1))
    block = jnp.where(greedy, block_maxima.argmax(-1)[rows], block)

    shifted = blocks[rows, block] - maximum[rows]
    likeliest = shifted.argmax(-1)
    offset, _ = _invert_cdf(jnp.exp(shifted), remainder)
    offset = jnp.where(greedy, likeliest, offset)
    tokens = block * VOCABULARY_BLOCK + offset
    return tokens, _gather(shifted, offset[:, None])[:, 0] - jnp.log(masses.sum(-1))


def _invert_cdf(masses: Float[Array, "G M"], point: Float[Array, " G"]) -> tuple[Int[Array, " G"], Float[Array, " G"]]:
    """Finds the bin that holds `point`, and how far into it the point lies. Rounding never picks an empty bin."""
    starts = jnp.cumsum(masses, axis=-1) - masses
    reached = (masses > 0) & (starts <= point[:, None])
    index = jnp.where(reached, jnp.arange(masses.shape[-1]), 0).max(-1)
    return index, jnp.maximum(point - _gather(starts, index[:, None])[:, 0], 0)
