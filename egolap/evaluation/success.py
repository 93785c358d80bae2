"""Success and progress over simulated episodes, with 95% intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

Z = 1.959964
Interval = tuple[float, float]
Episodes = Sequence[dict[str, Any]]


def wilson(successes: Bool[np.ndarray, " N"]) -> Interval:
    n, share = len(successes), successes.mean()
    centre, half = share + Z**2 / (2 * n), Z * np.sqrt(share * (1 - share) / n + Z**2 / (4 * n**2))
    return _around(centre / (1 + Z**2 / n), half / (1 + Z**2 / n), 0)


def mean_interval(values: Float[np.ndarray, " N"]) -> Interval:
    return _around(values.mean(), Z * values.std(ddof=1) / len(values) ** 0.5 if len(values) > 1 else 1, 0)


def paired(ours: Bool[np.ndarray, " N"], theirs: Bool[np.ndarray, " N"]) -> Interval:
    """Of the difference in success on the same layouts. Half an episode is added to each outcome (Agresti and Min)."""
    won, lost, n = (ours & ~theirs).sum() + 0.5, (theirs & ~ours).sum() + 0.5, len(ours) + 2
    return _around((won - lost) / n, Z * np.sqrt(won + lost - (won - lost) ** 2 / n) / n, -1)


def summarise(episodes: Episodes, baseline: Episodes | None = None) -> list[dict[str, Any]]:
    """A row for each task, and then one for all. `baseline` has the same layouts in the same order."""
    names, rows = np.array([each["task"] for each in episodes]), []
    success, progress = (np.array([each[key] for each in episodes]) for key in ("success", "progress"))
    for name, chosen in ({name: names == name for name in names.tolist()} | {"all": names == names}).items():
        row = {"task": name, "episodes": int(chosen.sum())}
        row |= {"success": float(success[chosen].mean()), "success_interval": wilson(success[chosen])}
        row |= {"progress": float(progress[chosen].mean()), "progress_interval": mean_interval(progress[chosen])}
        if baseline:
            before = np.array([each["success"] for each in baseline])[chosen]
            row |= {"baseline": float(before.mean()), "difference": float(success[chosen].mean() - before.mean())}
            row["difference_interval"] = paired(success[chosen], before)
        rows.append(row)
    return rows


def _around(centre: float, half: float, lowest: float) -> Interval:
    return float(max(lowest, centre - half)), float(min(1, centre + half))
