"""The language-model head, for given tokens. A large vocabulary is taken in blocks, in the backward pass too."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from egolap.model import trunk
from egolap.model.layers import MASKED, Weights

BLOCK_ROWS = 32_768
Allowed = Callable[[Int[Array, " V"]], Bool[Array, "B N V"]]  # which of some token ids may follow each state


def logprobs(
    weights: Weights,
    states: Float[Array, "B N D"],
    nodes: Int[Array, "B *shape"],
    tokens: Int[Array, "B *shape"],
    temperature: float = 1.0,
    allowed: Allowed | None = None,
) -> Float[Array, "B *shape"]:
    """Computes log softmax(E h / temperature)[token], where E is the output head and h is `states[node]`.

    If `allowed` is given, each state's softmax is over the tokens that it allows.
    """
    table = trunk.head_table(weights)
    block_count = math.ceil(len(table) / BLOCK_ROWS)
    block_size = math.ceil(len(table) / block_count)
    padding = block_count * block_size - len(table)

    def score_block(block: tuple[Float[Array, "rows D"], Array | int]) -> tuple[Array, Array]:
        """Returns the logits of the tokens that are in this block, and each state's log-sum-exp over the block."""
        embeddings, first_id = block
        logits = trunk.logits(embeddings, states) / temperature
        if padding:
            logits += jnp.where(first_id + jnp.arange(block_size) < len(table), 0.0, MASKED)
        if allowed is not None:
            logits = jnp.where(allowed(first_id + jnp.arange(block_size)), logits, MASKED)
        columns = jnp.clip(tokens - first_id, 0, block_size - 1)
        token_logits = jax.vmap(lambda each, node, column: each[node, column])(logits, nodes, columns)
        in_block = (first_id <= tokens) & (tokens < first_id + block_size)
        return jnp.where(in_block, token_logits, 0.0), jax.nn.logsumexp(logits, axis=-1)

    if block_count == 1:
        token_logits, normalisers = score_block((table, 0))
    else:
        blocks = jnp.pad(table, [(0, padding), (0, 0)]).reshape(block_count, block_size, -1)
        first_ids = block_size * jnp.arange(block_count)
        token_logits, normalisers = jax.lax.map(jax.checkpoint(score_block), (blocks, first_ids))
        token_logits = token_logits.sum(0)
        normalisers = jax.nn.logsumexp(normalisers, axis=0)
    return token_logits - jax.vmap(lambda each, node: each[node])(normalisers, nodes)
