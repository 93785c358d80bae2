"""Scores a group's completions as a prefix tree of tokens, packed into chunks of one static shape.

Sorted completions fill rows as tries: a common beginning is one set of nodes, and identical completions are the same
nodes. Rows keep the attention among text tokens small; only a path that spans two rows is computed twice.
"""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from egolap.config.model import TrunkConfig
from egolap.language.automaton import Automaton
from egolap.model import head, trunk
from egolap.model.layers import Weights

ROW_TOKENS = 96
Path = tuple[list[int], int]  # the input tokens of a completion, and its index in the group


class GrammarNodes(NamedTuple):
    """For each node, the automaton's state, and the position in the completion of the token that the node predicts."""

    states: Int[np.ndarray | Array, "B chunks nodes"]
    positions: Int[np.ndarray | Array, "B chunks nodes"]


class TokenBlock(NamedTuple):
    """The rows of nodes that go through the model in one pass.

    Nodes are in depth-first order, so a node's descendants are the nodes from itself up to its `ends`.
    """

    tokens: Int[np.ndarray | Array, "B *chunks R N"]
    depths: Int[np.ndarray | Array, "B *chunks R N"]
    ends: Int[np.ndarray | Array, "B *chunks R N"]
    nodes: Int[np.ndarray | Array, "B *chunks G T"]  # the node that predicts each token; -1 if in another chunk


class Tree(NamedTuple):
    """Chunks that together predict each token once. There are enough for the worst case; only the used ones run."""

    chunks: TokenBlock  # stacked on axis 1
    used: Int[np.ndarray | Array, " B"]
    tokens: Int[np.ndarray | Array, "B G T"]
    grammar: GrammarNodes | None = None

    def chunk(self, index: Int[Array, ""]) -> TokenBlock:
        """Returns one chunk of each observation."""
        return jax.tree.map(lambda part: part[:, index], self.chunks)

    def allowed(self, index: Int[Array, ""], automaton: Automaton | None) -> head.Allowed | None:
        """Returns which tokens may follow each node of one chunk, under the automaton that it was packed with."""
        if self.grammar is None:
            return None
        states, positions = (part[:, index] for part in self.grammar)
        return functools.partial(Automaton.allowed, jax.tree.map(jnp.asarray, automaton), states, positions)


def pack(
    marker: Sequence[int],
    tokens: Int[np.ndarray, "B G T"],
    lengths: Int[np.ndarray, "B G"],
    chunk_tokens: int,
    merge: bool = True,
    automaton: Automaton | None = None,
) -> Tree:
    """Packs each group of completions into a tree.

    Args:
        marker: the forced tokens that every completion follows.
        tokens: the completions.
        lengths: their lengths. One of length zero is left out.
        chunk_tokens: about how many nodes a chunk holds.
        merge: whether common beginnings are deduplicated. If not, as for a baseline, each completion has its own row.
        automaton: the grammar that the completions were sampled under, if any. Score the tree with the same one.
    """
    batch, group, max_tokens = tokens.shape
    longest = len(marker) + max_tokens - 1  # the last token is predicted, but is no input
    place = _place_in_tries if merge else _place_in_own_rows
    width = _row_width(longest, chunk_tokens) if merge else longest
    rows = max(1, chunk_tokens // width)
    max_chunks = math.ceil(group / (rows * (width // longest)))

    inputs, depths, ends = np.zeros((3, batch, max_chunks, rows, width), np.int32)
    nodes = np.full((batch, max_chunks, group, max_tokens), -1, np.int32)
    used = np.zeros(batch, np.int32)
    for b in range(batch):
        paths = _sorted_paths(marker, tokens[b].tolist(), lengths[b].tolist())
        for (path, g), (row, slots) in zip(paths, place(paths, width), strict=True):
            chunk, row = divmod(row, rows)
            inputs[b, chunk, row, slots] = path
            depths[b, chunk, row, slots] = np.arange(len(path))
            ends[b, chunk, row, slots] = np.maximum(ends[b, chunk, row, slots], slots[-1] + 1)
            nodes[b, chunk, g, : lengths[b, g]] = row * width + slots[len(marker) - 1 :]
            used[b] = max(int(used[b]), chunk + 1)
    chunks = TokenBlock(inputs, depths, ends, nodes)
    grammar = None if automaton is None else _grammar_nodes(chunks, automaton.trace(tokens, lengths))
    return Tree(chunks, used, tokens, grammar)


def _grammar_nodes(chunks: TokenBlock, token_states: Int[np.ndarray, "B G T"]) -> GrammarNodes:
    """Gives each node the state before the tokens that it predicts. These have one history, and so one state."""
    b, chunk, g, t = np.nonzero(chunks.nodes >= 0)
    node = chunks.nodes[b, chunk, g, t]
    batch, count, rows, width = chunks.tokens.shape
    states, positions = np.zeros((2, batch, count, rows * width), np.int32)
    states[b, chunk, node] = token_states[b, g, t]
    positions[b, chunk, node] = t
    return GrammarNodes(states, positions)


def _row_width(longest: int, chunk_tokens: int) -> int:
    """Returns the nodes in a row: a whole number of the longest paths, so that these leave no gaps."""
    return longest * max(1, min(ROW_TOKENS, chunk_tokens) // longest)


def _sorted_paths(marker: Sequence[int], tokens: list[list[int]], lengths: list[int]) -> list[Path]:
    """Orders paths so that common beginnings are neighbours, and deep branches come first, which packs rows tightly."""
    paths = [([*marker, *tokens[g][: length - 1]], g) for g, length in enumerate(lengths) if length]
    depths: collections.Counter[int] = collections.Counter()  # of the branch under each first token
    for _, g in paths:
        depths[tokens[g][0]] = max(depths[tokens[g][0]], lengths[g])
    return sorted(paths, key=lambda path: (-depths[tokens[path[1]][0]], path))


def _place_in_tries(paths: list[Path], width: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each path's row and its slots there. A path reuses the slots that it has in common with the last one."""
    row, filled = 0, [0]
    previous: list[int] = []
    slots: list[int] = []
    for path, _ in paths:
        common = _common_length(previous, path)
        if filled[row] + len(path) - common > width:
            row, common = _first_fit(filled, width - len(path)), 0
            if row == len(filled):
                filled.append(0)
        added = len(path) - common
        slots = slots[:common] + list(range(filled[row], filled[row] + added))
        filled[row] += added
        previous = path
        yield row, np.array(slots)


def _place_in_own_rows(paths: list[Path], width: int) -> Iterator[tuple[int, np.ndarray]]:
    for row, (path, _) in enumerate(paths):
        yield row, np.arange(len(path))


def _common_length(earlier: list[int], later: list[int]) -> int:
    for index, (one, other) in enumerate(zip(earlier, later, strict=False)):
        if one != other:
            return index
    return min(len(earlier), len(later))


def _first_fit(filled: list[int], most: int) -> int:
    """Returns the first row that holds at most `most` nodes, or else a new one. Ragged lengths then leave few gaps."""
    for row, count in enumerate(filled):
        if count <= most:
            return row
    return len(filled)


def score_chunk(
    config: TrunkConfig,
    weights: Weights,
    prefix: trunk.Prefix,
    chunk: TokenBlock,
    tokens: Int[np.ndarray | Array, "B G T"],
    temperature: float,
    remat: bool = False,
    allowed: head.Allowed | None = None,
) -> Float[Array, "B G T"]:
    """Computes the log-probs of the completion tokens that this chunk predicts, and zero for the others."""
    inputs, depths, ends, nodes = map(jnp.asarray, chunk)
    slots = jnp.arange(inputs.shape[-1])
    # Node i attends to node j if j is i or one of its ancestors: j ≤ i < ends[j].
    ancestors = (slots <= slots[:, None]) & (slots[:, None] < ends[:, :, None])
    states, _ = trunk.run_text(
        config, weights, prefix.for_text(inputs[:, 0, 0]), inputs, depths, ancestors, remat=remat
    )
    states = states.reshape(len(states), -1, config.width)
    in_chunk = nodes >= 0
    logprobs = head.logprobs(weights, states, jnp.maximum(nodes, 0), jnp.asarray(tokens), temperature, allowed)
    return jnp.where(in_chunk, logprobs, 0.0)


def score(
    config: TrunkConfig,
    weights: Weights,
    prefix: trunk.Prefix,
    tree: Tree,
    temperature: float,
    automaton: Automaton | None = None,
) -> Float[Array, "B G T"]:
    """Computes the log-probs of all completion tokens, and zero past each completion's end."""

    def add(index: Int[Array, ""], logprobs: Float[Array, "B G T"]) -> Float[Array, "B G T"]:
        chunk, allowed = tree.chunk(index), tree.allowed(index, automaton)
        return logprobs + score_chunk(config, weights, prefix, chunk, tree.tokens, temperature, allowed=allowed)

    return jax.lax.fori_loop(0, tree.used.max(), add, jnp.zeros(tree.tokens.shape))
