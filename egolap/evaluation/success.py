"""Success and progress over simulated episodes, with 95% intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

Z = 1.959964
Interval = tuple[float, float]
SceneSeeds = Int[np.ndarray, " N"] | None
Episodes = Sequence[dict[str, Any]]


def design_effect(values: np.ndarray, scene_seeds: SceneSeeds) -> float:
    """Estimates how much larger a mean's variance is because episodes with one scene seed are correlated."""
    residuals = values - values.mean()
    if scene_seeds is None or not residuals.any():
        return 1.0
    _, scene = np.unique(scene_seeds, return_inverse=True)
    scene_sums = np.bincount(scene, residuals)
    return max(1.0, (scene_sums**2).sum() / (residuals**2).sum())


def wilson(successes: Bool[np.ndarray, " N"], scene_seeds: SceneSeeds = None) -> Interval:
    """Returns the Wilson score interval of a success rate, at the effective sample size."""
    n = len(successes) / design_effect(successes, scene_seeds)
    p = successes.mean()
    centre = p + Z**2 / (2 * n)
    half = Z * np.sqrt(p * (1 - p) / n + Z**2 / (4 * n**2))
    return around(centre / (1 + Z**2 / n), half / (1 + Z**2 / n), 0)


def mean_interval(values: Float[np.ndarray, " N"], scene_seeds: SceneSeeds = None) -> Interval:
    """Returns the normal interval of a mean within [0, 1], at the effective sample size."""
    n = len(values) / design_effect(values, scene_seeds)
    return around(values.mean(), Z * values.std(ddof=1) / n**0.5 if len(values) > 1 else 1, 0)


def paired(ours: Bool[np.ndarray, " N"], theirs: Bool[np.ndarray, " N"], scene_seeds: SceneSeeds = None) -> Interval:
    """Returns the interval of the difference in success on the same scenes.

    Half an episode is added to each of the four outcomes (Agresti and Min, 2005).
    """
    won = (ours & ~theirs).sum() + 0.5
    lost = (theirs & ~ours).sum() + 0.5
    n = len(ours) + 2
    spread = (won + lost - (won - lost) ** 2 / n) * design_effect(ours.astype(float) - theirs, scene_seeds)
    return around((won - lost) / n, Z * np.sqrt(spread) / n, -1)


def rate(episodes: Episodes) -> float:
    """Returns the fraction of episodes that succeed."""
    return sum(each["success"] for each in episodes) / len(episodes)


def displaces(ours: Episodes, best: Episodes, start: bool) -> bool:
    """Whether these episodes are as good as the best so far; or, if that is the `start`, better beyond noise."""
    overall = summarise(ours, best)[-1]
    return overall["difference_interval"][0] > 0 if start else overall["difference"] >= 0


def summarise(episodes: Episodes, baseline: Episodes | None = None) -> list[dict[str, Any]]:
    """Returns a row for each task, and then one for all. `baseline` has the same scenes in the same order."""
    names, *columns = (np.array([each[key] for each in episodes]) for key in ("task", "success", "progress", "seed"))
    rows = []
    masks = {name: names == name for name in names.tolist()}
    masks["all"] = np.ones(len(names), bool)
    for name, chosen in masks.items():
        success, progress, scene_seeds = (column[chosen] for column in columns)
        row = {"task": name, "episodes": len(success)}
        row |= {"success": float(success.mean()), "success_interval": wilson(success, scene_seeds)}
        row |= {"progress": float(progress.mean()), "progress_interval": mean_interval(progress, scene_seeds)}
        if baseline:
            before = np.array([each["success"] for each in baseline])[chosen]
            row |= {"baseline": float(before.mean()), "difference": float(success.mean() - before.mean())}
            row["difference_interval"] = paired(success, before, scene_seeds)
        rows.append(row)
    return rows


def around(centre: float, half: float, lowest: float) -> Interval:
    """Returns the interval `centre` ± `half`, within `lowest` and 1."""
    return float(max(lowest, centre - half)), float(min(1, centre + half))
