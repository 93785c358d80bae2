"""From the text of groups to their rewards and advantages."""

import dataclasses
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from egolap.config.grpo import RewardConfig
from egolap.errors import JobError, UserError
from egolap.language import grammar
from egolap.language.grammar import Invalid
from egolap.rewards import equations
from egolap.rollouts import Scores, Target


@dataclass(frozen=True, kw_only=True)
class TextGroup:
    """One observation's target and completions, as text."""

    target: Target
    texts: list[str]
    actions: Sequence[str]  # the part of each text that is scored, or the `Invalid` that rules it out


@dataclass(frozen=True, kw_only=True)
class ParsedGroup:
    """A group as a user's cost function gets it. The function returns one cost for each text; lower is better."""

    texts: list[str]
    invalid: list[str | None]
    motions: Float[np.ndarray, "G A 7"]  # cm, degrees, and 1 for an open gripper; NaN where invalid
    target: Float[np.ndarray, "A 7"]


class Scorer:
    """Parses completions, and computes their costs, rewards and advantages."""

    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        self._function = load_function(config.function) if config.function else None

    def score(self, groups: Sequence[TextGroup]) -> list[Scores]:
        """Scores each group against its own target."""
        parsed = [_parse(group) for group in groups]
        # Every arm of every completion goes through one vectorised call.
        motions = np.concatenate([group.motions.reshape(-1, 7) for group in parsed])
        targets = np.concatenate([np.tile(group.target, (len(group.texts), 1)) for group in parsed])
        terms = equations.cost_terms(np.nan_to_num(motions), targets, self._config)
        terms[np.isnan(motions[:, 0])] = np.nan
        ends = np.cumsum([len(group.texts) * len(group.target) for group in parsed])
        return [self._score_group(group, part) for group, part in zip(parsed, np.split(terms, ends[:-1]), strict=True)]

    def _score_group(self, group: ParsedGroup, terms: Float[np.ndarray, "N 3"]) -> Scores:
        terms = terms.reshape(len(group.texts), -1, 3)
        # A function that replaces the cost judges invalid completions too.
        scored = np.array([self._config.replace or reason is None for reason in group.invalid])
        custom = self._custom_costs(group, scored)
        costs = custom if self._config.replace else custom + terms.sum((1, 2))
        rewards = equations.rewards(costs, scored)
        return Scores(
            texts=group.texts,
            invalid=group.invalid,
            motions=group.motions,
            terms=terms,
            custom=custom,
            rewards=rewards,
            advantages=equations.advantages(rewards),
        )

    def _custom_costs(self, group: ParsedGroup, scored: np.ndarray) -> Float[np.ndarray, " G"]:
        if self._function is None:
            return np.zeros(len(scored))
        name = f"rewards.function {self._config.function}"
        try:
            costs = np.asarray(self._function(dataclasses.replace(group, motions=group.motions.copy())), np.float64)
        except Exception as error:
            raise JobError(f"{name} raised {error!r}") from error
        if costs.shape != scored.shape:
            raise JobError(f"{name} returned shape {costs.shape} for {len(scored)} completions")
        if not np.isfinite(costs[scored]).all():
            raise JobError(f"{name} returned NaN or infinity")
        return costs


def load_function(name: str) -> Callable[[ParsedGroup], ArrayLike]:
    """Imports a user's cost function, named as `module:function`."""
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise UserError(f"rewards.function: cannot load {name} ({error!r}); is it on PYTHONPATH?") from error


def _parse(group: TextGroup) -> ParsedGroup:
    motions, (target_reason, *reasons) = grammar.parse_all([group.target.action, *group.actions], group.target.grippers)
    if target_reason:
        raise UserError(f"the target {group.target.action[:200]!r} is not a language action ({target_reason})")
    invalid: list[str | None] = []
    for action, reason in zip(group.actions, reasons, strict=True):
        if isinstance(action, Invalid):  # ruled out before parsing, which it fails too
            reason = action
        invalid.append(reason.value if reason else None)
    return ParsedGroup(texts=group.texts, invalid=invalid, motions=motions[1:], target=motions[0])
