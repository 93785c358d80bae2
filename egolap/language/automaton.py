"""The grammar as a deterministic finite automaton over token ids, for constrained sampling.

It accepts what `grammar.write` can write, up to `MAX_MAGNITUDE`, followed by EOS. Such text alternates between
magnitudes (" 5") and the fixed words between them (" cm, move left"). No token spans the two, in fitted tokenizers,
PaliGemma's or SmolVLM's, so encoding each piece apart gives the very tokens that the model was trained on.
"""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from egolap.config.grpo import SamplingConfig
from egolap.errors import UserError
from egolap.language import grammar
from egolap.language.tokens import Tokenizer

MAX_MAGNITUDE = {"cm": 200, "degrees": 180}
DEAD, END = 0, 1  # the states after a token that the grammar forbids, and after the EOS
OTHER = 0  # the column of all the tokens that the grammar does not use
Option = tuple[tuple[int, ...], int]  # some tokens, and the state to which they lead


class Automaton(NamedTuple):
    """Says which tokens may come next. `step` and `allowed` work on JAX arrays too, if the tables are such."""

    columns: Int[Any, " ids"]  # each token's column of `transitions`; the last stands for all higher ids
    transitions: Int[Any, "states columns"]
    deadlines: Int[Any, " states"]  # the most tokens that may lead to a state, if the end is to come in time
    starts: Int[Any, " 2"]  # for one arm, and for two

    def start(self, arms: Sequence[int]) -> Int[np.ndarray, " B"]:
        """Returns the first state for each number of arms."""
        states = self.starts[np.array(arms) - 1]
        if (self.deadlines[states] < 0).any():
            raise UserError("sampling.max_tokens is too small for even the shortest action; raise it")
        return states

    def step(self, states: Int[Any, "..."], tokens: Int[Any, "..."]) -> Int[Any, "..."]:
        """Returns the states that follow `tokens`."""
        return self.transitions[states, self.columns.take(tokens, mode="clip")]

    def allowed(
        self, states: Int[Any, "*shape"], positions: Int[Any, "*#shape"], ids: Int[Any, " V"]
    ) -> Bool[Any, "*shape V"]:
        """Says which of `ids` may follow each state, as the token at `positions` of a completion."""
        by_column = positions[..., None] < self.deadlines[self.transitions[states]]
        return by_column[..., self.columns.take(ids, mode="clip")]

    def trace(self, tokens: Int[np.ndarray, "B G T"], lengths: Int[np.ndarray, "B G"]) -> Int[np.ndarray, "B G T"]:
        """Returns the state before each token of finished completions. One of length zero is left out.

        Only actions for two arms have labels, so a completion reaches the end from just one start: its own.
        """
        states = np.zeros((len(self.starts), *lengths.shape, tokens.shape[-1] + 1), np.int32)
        states[..., 0] = self.starts[:, None, None]
        for position in range(lengths.max()):
            states[..., position + 1] = self.step(states[..., position], tokens[..., position])
        one_arm, two_arms = (states == END).any(-1)
        if not (one_arm | two_arms | (lengths == 0)).all():
            raise ValueError("a completion was not sampled under the grammar")
        return np.where(one_arm[..., None], states[0], states[1])[..., :-1]


def build_automaton(tokenizer: Tokenizer, sampling: SamplingConfig) -> Automaton | None:
    """Builds the automaton for the completions that `sampling` describes, or returns None if they are unconstrained."""
    if not sampling.grammar:
        return None
    builder = _Builder(tokenizer, sampling.limit)
    starts = [builder.action(arms) for arms in (1, 2)]
    if sampling.mode == "reasoning":
        starts = [builder.rationale(sampling.reasoning_tokens, then=start) for start in starts]
    return builder.tables(starts)


class _Builder:
    """Makes states from the end of a completion backwards, so that each can take its deadline from its successors."""

    def __init__(self, tokenizer: Tokenizer, limit: int) -> None:
        self._encode, self._conventions, self._eos = tokenizer.encode, tokenizer.conventions, tokenizer.eos
        self._edges: list[dict[int, int]] = [{}, {}]  # for each state, where each token leads
        self._otherwise = [DEAD, DEAD]  # and where any other token does
        self._deadlines = [0, limit]
        self._state = functools.cache(self._new_state)
        self._magnitude = functools.cache(self._new_magnitude)

    def action(self, arms: int) -> int:
        """Returns the state before an action."""
        label = f" {grammar.ARM_LABELS[0]}" if arms == 2 else ""
        return self._state(frozenset(self._words(label, 0, arm_follows=arms == 2, opens=True)))

    def rationale(self, max_tokens: int, then: int) -> int:
        """Returns the state before free text, which ends with the action marker within `max_tokens` tokens.

        Its states count how many of the marker's tokens have just been said.
        """
        marker = self._encode(f" {self._conventions.action_marker}")
        first = len(self._edges)
        states = [*range(first, first + len(marker)), then]
        deadline = min(max(max_tokens, len(marker)), self._deadlines[then])  # of the marker's last token
        for said, token in enumerate(marker):
            edges = {self._eos: DEAD, marker[0]: states[1], token: states[said + 1]}
            self._add(edges, deadline - len(marker) + said, otherwise=first)
        return first

    def tables(self, starts: list[int]) -> Automaton:
        """Returns the states as tables, with a column for each token that they name and one for all others."""
        used = sorted(set().union(*self._edges))
        columns = np.full(used[-1] + 2, OTHER, np.int32)
        columns[used] = 1 + np.arange(len(used))
        transitions = np.repeat(np.array(self._otherwise, np.int32)[:, None], 1 + len(used), axis=1)
        for state, edges in enumerate(self._edges):
            transitions[state, columns[list(edges)]] = list(edges.values())
        return Automaton(columns, transitions, np.array(self._deadlines, np.int32), np.array(starts, np.int32))

    def _words(self, before: str, first_axis: int, arm_follows: bool, opens: bool = False) -> Iterator[Option]:
        """Yields each way to go on from the text `before` to the next magnitude, or to the end."""

        def encode(phrase: str) -> tuple[int, ...]:
            text = f"{before} {phrase}"
            # Only a marker puts a space before the action; see `Tokenizer.target`.
            return tuple(self._encode(text.lstrip() if opens and not self._conventions.action_marker else text))

        for index, axis in enumerate(grammar.AXES[first_axis:], first_axis):
            for direction in (axis.positive, axis.negative):
                yield encode(direction), self._magnitude(index, arm_follows)
        for phrase in grammar.GRIPPER_PHRASES:
            if phrase == grammar.MAINTAIN and not self._conventions.maintain_gripper:
                continue
            if arm_follows:
                yield from self._words(f"{before} {phrase}. {grammar.ARM_LABELS[1]}", 0, arm_follows=False, opens=opens)
            else:
                yield (*encode(phrase), self._eos), END

    def _new_magnitude(self, index: int, arm_follows: bool) -> int:
        """Returns the state before the magnitude of `grammar.AXES[index]`."""
        axis = grammar.AXES[index]
        after = self._state(frozenset(self._words(f" {axis.unit},", index + 1, arm_follows)))
        step = grammar.grid_step(axis, self._conventions)
        counts = range(1, round(MAX_MAGNITUDE[axis.unit] / step) + 1)
        magnitudes = [grammar.write_magnitude(count * step) for count in counts]
        return self._state(frozenset((tuple(self._encode(f" {text}")), after) for text in magnitudes))

    def _new_state(self, options: frozenset[Option]) -> int:
        """Returns a state from which any of `options` may follow. This is the subset construction."""
        rests = collections.defaultdict(set)
        for tokens, then in options:
            if tokens:
                rests[tokens[0]].add((tokens[1:], then))
            else:  # this option is complete, as " 1" is where " 12" goes on
                for token, state in self._edges[then].items():
                    rests[token].add(((), state))
        edges = {token: self._state(frozenset(rests[token])) for token in sorted(rests)}
        if edges in self._edges[END:]:  # an equal state exists already
            return self._edges.index(edges, END)
        return self._add(edges, deadline=max(self._deadlines[state] for state in edges.values()) - 1)

    def _add(self, edges: dict[int, int], deadline: int, otherwise: int = DEAD) -> int:
        self._edges.append(edges)
        self._otherwise.append(otherwise)
        self._deadlines.append(deadline)
        return len(self._edges) - 1
