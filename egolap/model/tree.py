"""A group's completions as a token tree, packed into chunks of one static shape.

Sorted completions fill rows as tries: a shared beginning is one set of nodes, and identical completions are the same
nodes. Rows keep the attention among text tokens small; only a path that spans two rows is computed twice.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from egolap.config.model import TrunkConfig
from egolap.model import head, trunk
from egolap.model.layers import Weights

ROW_TOKENS = 96


class Chunk(NamedTuple):
    """Nodes are in depth-first order, so a node's descendants are the nodes from itself up to its `ends`."""

    tokens: Int[np.ndarray | Array, "B *chunks R N"]
    depths: Int[np.ndarray | Array, "B *chunks R N"]
    ends: Int[np.ndarray | Array, "B *chunks R N"]
    nodes: Int[np.ndarray | Array, "B *chunks G T"]  # the node that predicts each token; -1 if in another chunk


class Tree(NamedTuple):
    """Chunks that together predict each token once. There is room for the worst case; only those in use are run."""

    chunks: Chunk  # stacked on axis 1
    used: Int[np.ndarray | Array, " B"]
    tokens: Int[np.ndarray | Array, "B G T"]

    def chunk(self, index: Int[Array, ""]) -> Chunk:
        return jax.tree.map(lambda part: part[:, index], self.chunks)


def pack(
    marker: Sequence[int],
    tokens: Int[np.ndarray, "B G T"],
    lengths: Int[np.ndarray, "B G"],
    chunk_tokens: int,
    merge: bool = True,
) -> Tree:
    """Without `merge`, each completion has a row to itself."""
    size, group, limit = tokens.shape
    longest = len(marker) + limit - 1
    rows, width = chunk_shape(longest, chunk_tokens) if merge else (max(1, chunk_tokens // longest), longest)
    room = math.ceil(group / (rows * (width // longest)))
    fed, depths, ends = np.zeros((3, size, room, rows, width), np.int32)
    nodes, used = np.full((size, room, group, limit), -1, np.int32), np.zeros(size, np.int32)
    for b in range(size):
        for g, row, path, slots in _place(marker, tokens[b].tolist(), lengths[b].tolist(), width, merge):
            chunk, row = divmod(row, rows)
            fed[b, chunk, row, slots], depths[b, chunk, row, slots] = path, np.arange(len(path))
            ends[b, chunk, row, slots] = slots[-1] + 1  # later paths through a node end later
            nodes[b, chunk, g, : lengths[b, g]] = row * width + slots[len(marker) - 1 :]
            used[b] = max(used[b], chunk + 1)
    return Tree(Chunk(fed, depths, ends, nodes), used, tokens)


def chunk_shape(longest: int, chunk_tokens: int) -> tuple[int, int]:
    """Rows in a chunk, and tokens in a row: a whole number of the longest paths, so that these leave no gaps."""
    width = longest * max(1, min(ROW_TOKENS, chunk_tokens) // longest)
    return max(1, chunk_tokens // width), width


def _place(
    marker: Sequence[int], tokens: list[list[int]], lengths: list[int], width: int, merge: bool
) -> Iterator[tuple[int, int, list[int], np.ndarray]]:
    """For each completion: its index, its row, the tokens fed for it, and their slots in the row."""
    paths = sorted(([*marker, *tokens[g][: length - 1]], g) for g, length in enumerate(lengths) if length)
    row, used = 0, [0]
    previous: list[int] = []
    slots: list[int] = []
    for path, g in paths:
        shared = next((i for i, (a, b) in enumerate(zip(previous, path, strict=False)) if a != b), len(previous))
        if used[row] + len(path) - shared > width or (used[row] and not merge):
            # The first row with room, so that ragged lengths leave few gaps.
            row, shared = next((r for r, n in enumerate(used) if merge and n + len(path) <= width), len(used)), 0
            used += [0] * (row == len(used))
        slots = slots[:shared] + list(range(used[row], used[row] + len(path) - shared))
        previous, used[row] = path, used[row] + len(path) - shared
        yield g, row, path, np.array(slots)


def score_chunk(
    config: TrunkConfig,
    weights: Weights,
    prefix: trunk.Prefix,
    chunk: Chunk,
    tokens: Int[np.ndarray | Array, "B G T"],
    temperature: float,
    remat: bool = False,
) -> Float[Array, "B G T"]:
    """Log-probs of the completion tokens that this chunk predicts, and zero for the others."""
    fed, depths, ends, nodes = map(jnp.asarray, chunk)
    slots = jnp.arange(fed.shape[-1])
    ancestors = (slots <= slots[:, None]) & (slots[:, None] < ends[:, :, None])
    states, _ = trunk.run_text(weights, prefix.before(fed[:, 0, 0]), fed, depths, ancestors, remat=remat)
    states = states.reshape(len(states), -1, config.width)
    return jnp.where(
        nodes >= 0, head.logprobs(weights, states, jnp.maximum(nodes, 0), jnp.asarray(tokens), temperature), 0.0
    )


def score(
    config: TrunkConfig, weights: Weights, prefix: trunk.Prefix, tree: Tree, temperature: float
) -> Float[Array, "B G T"]:
    """Log-probs of all completion tokens, and zero past each completion's end."""

    def add(index: Int[Array, ""], logprobs: Float[Array, "B G T"]) -> Float[Array, "B G T"]:
        return logprobs + score_chunk(config, weights, prefix, tree.chunk(index), tree.tokens, temperature)

    return jax.lax.fori_loop(0, tree.used.max(), add, jnp.zeros(tree.tokens.shape))
