"""Success and progress over simulated episodes, with 95% intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

Z = 1.959964
Interval = tuple[float, float]
Layouts = Int[np.ndarray, " N"] | None
Episodes = Sequence[dict[str, Any]]


def design_effect(values: np.ndarray, layouts: Layouts) -> float:
    """How much larger a mean's variance is, because the tasks of one seed have much the same layout."""
    residuals = values - values.mean()
    if layouts is None or not residuals.any():
        return 1.0
    return max(
        1.0, (np.bincount(np.unique(layouts, return_inverse=True)[1], residuals) ** 2).sum() / (residuals**2).sum()
    )


def wilson(successes: Bool[np.ndarray, " N"], layouts: Layouts = None) -> Interval:
    n, share = len(successes) / design_effect(successes, layouts), successes.mean()
    centre, half = share + Z**2 / (2 * n), Z * np.sqrt(share * (1 - share) / n + Z**2 / (4 * n**2))
    return _around(centre / (1 + Z**2 / n), half / (1 + Z**2 / n), 0)


def mean_interval(values: Float[np.ndarray, " N"], layouts: Layouts = None) -> Interval:
    n = len(values) / design_effect(values, layouts)
    return _around(values.mean(), Z * values.std(ddof=1) / n**0.5 if len(values) > 1 else 1, 0)


def paired(ours: Bool[np.ndarray, " N"], theirs: Bool[np.ndarray, " N"], layouts: Layouts = None) -> Interval:
    """Of the difference in success on the same layouts. Half an episode is added to each outcome (Agresti and Min)."""
    won, lost, n = (ours & ~theirs).sum() + 0.5, (theirs & ~ours).sum() + 0.5, len(ours) + 2
    spread = (won + lost - (won - lost) ** 2 / n) * design_effect(1.0 * ours - theirs, layouts)
    return _around((won - lost) / n, Z * np.sqrt(spread) / n, -1)


def rate(episodes: Episodes) -> float:
    """The share of episodes that succeed."""
    return sum(each["success"] for each in episodes) / len(episodes)


def displaces(ours: Episodes, best: Episodes, start: bool) -> bool:
    """Whether these episodes are as good as the best so far; or, if that is the `start`, better beyond noise."""
    whole = summarise(ours, best)[-1]
    return whole["difference_interval"][0] > 0 if start else whole["difference"] >= 0


def summarise(episodes: Episodes, baseline: Episodes | None = None) -> list[dict[str, Any]]:
    """A row for each task, and then one for all. `baseline` has the same layouts in the same order."""
    names, *columns = (np.array([each[key] for each in episodes]) for key in ("task", "success", "progress", "seed"))
    rows = []
    for name, chosen in ({name: names == name for name in names.tolist()} | {"all": names == names}).items():
        success, progress, layouts = (column[chosen] for column in columns)
        row = {"task": name, "episodes": len(success)}
        row |= {"success": float(success.mean()), "success_interval": wilson(success, layouts)}
        row |= {"progress": float(progress.mean()), "progress_interval": mean_interval(progress, layouts)}
        if baseline:
            before = np.array([each["success"] for each in baseline])[chosen]
            row |= {"baseline": float(before.mean()), "difference": float(success.mean() - before.mean())}
            row["difference_interval"] = paired(success, before, layouts)
        rows.append(row)
    return rows


def _around(centre: float, half: float, lowest: float) -> Interval:
    return float(max(lowest, centre - half)), float(min(1, centre + half))
