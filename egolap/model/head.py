"""Log-probs of given tokens. A large vocabulary is taken a block at a time, in the backward pass too."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from egolap.model import trunk
from egolap.model.layers import MASKED, Weights

BLOCK_ROWS = 32_768


def logprobs(
    weights: Weights,
    states: Float[Array, "B N D"],
    nodes: Int[Array, "B *shape"],
    tokens: Int[Array, "B *shape"],
    temperature: float = 1.0,
) -> Float[Array, "B *shape"]:
    """Each token's, as the state at its node predicts it."""
    table = weights["trunk.embedding"]
    count = -(-len(table) // BLOCK_ROWS)
    size, padding = -(-len(table) // count), -len(table) % count

    def block(part: tuple[Float[Array, "rows D"], Array | int]) -> tuple[Array, Array]:
        rows, first = part
        logits = trunk.logits({"trunk.embedding": rows}, states) / temperature
        if padding:
            logits += jnp.where(first + jnp.arange(size) < len(table), 0.0, MASKED)
        picked = jax.vmap(lambda x, at, ids: x[at, ids])(logits, nodes, jnp.clip(tokens - first, 0, size - 1))
        return jnp.where((first <= tokens) & (tokens < first + size), picked, 0.0), jax.nn.logsumexp(logits, axis=-1)

    if count == 1:
        picked, totals = block((table, 0))
    else:
        blocks = jnp.pad(table, [(0, padding), (0, 0)]).reshape(count, size, -1)
        picked, totals = jax.lax.map(jax.checkpoint(block), (blocks, size * jnp.arange(count)))
        picked, totals = picked.sum(0), jax.nn.logsumexp(totals, axis=0)
    return picked - jax.vmap(lambda x, at: x[at])(totals, nodes)
