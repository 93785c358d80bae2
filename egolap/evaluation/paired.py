"""Differences between arms that were measured on the same observations."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy.special
from jaxtyping import Float, Int

RESAMPLES = 4000
LEVEL = 0.95
FEWEST_BLOCKS = 8


@dataclass(frozen=True, kw_only=True)
class Difference:
    """A difference of means, with its 95% interval and what that implies."""

    difference: float
    interval: tuple[float, float]
    verdict: Literal["better", "worse", "within noise"]


def paired_difference(
    arm: Float[np.ndarray, "runs N"],
    baseline: Float[np.ndarray, "others N"],
    episodes: Int[np.ndarray, " N"],
    same_seeds: bool,
    higher_is_better: bool = False,
) -> Difference:
    """Bootstraps the mean of `arm` minus that of `baseline`, over episodes (the same for both) and over runs.

    Samples of an episode overlap, so they are not independent. With `same_seeds`, run i of both is drawn together.
    A bootstrap over so few things is too narrow, so each part is widened as Student's t would widen it.
    Samples that are NaN, since the measure does not apply to them, are left out.
    """
    applies = ~np.isnan(arm[0])
    arm, baseline, episodes = arm[:, applies], baseline[:, applies], episodes[applies]
    rng = np.random.default_rng(0)
    _, member = np.unique(episodes, return_inverse=True)
    sizes = np.bincount(member)
    ours, theirs = (np.stack([np.bincount(member, run) for run in runs]) for runs in (arm, baseline))
    by_episode, by_run = _weights(rng, len(sizes)), _weights(rng, len(ours))
    sums = by_run @ ours - (by_run if same_seeds else _weights(rng, len(theirs))) @ theirs
    difference = float(arm.mean() - baseline.mean())
    # Linearised about the estimate, since widened weights can be negative and a ratio of them unstable.
    draws = difference + (by_episode * (sums - difference * sizes)).sum(1) / sizes.mean()
    low, high = np.quantile(draws, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]).tolist()
    if low <= 0 <= high:
        return Difference(difference=difference, interval=(low, high), verdict="within noise")
    won = (low > 0) == higher_is_better
    return Difference(difference=difference, interval=(low, high), verdict="better" if won else "worse")


def has_interval(values: Float[np.ndarray, " N"], episodes: Int[np.ndarray, " N"]) -> bool:
    """Returns whether a measure applies to more than one episode, as a bootstrap needs."""
    return len(set(episodes[~np.isnan(values)])) > 1


def blocks_of(episodes: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
    """Assigns samples to bootstrap blocks: their episodes, or equal stretches if the episodes are too few."""
    if len(set(episodes)) >= FEWEST_BLOCKS:
        return episodes
    return np.arange(len(episodes)) * FEWEST_BLOCKS // len(episodes)


def _weights(rng: np.random.Generator, count: int) -> Float[np.ndarray, "resamples count"]:
    """Bootstrap weights that sum to one, spread about equal weights by the expanded-interval factor."""
    drawn = rng.multinomial(count, np.full(count, 1 / count), RESAMPLES) / count
    if count == 1:
        return drawn
    tail = (1 + LEVEL) / 2
    student, normal = scipy.special.stdtrit(count - 1, tail), scipy.special.ndtri(tail)  # their quantiles
    factor = (count / (count - 1)) ** 0.5 * student / normal
    return 1 / count + factor * (drawn - 1 / count)
