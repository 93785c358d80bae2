"""A benchmark's results in the form in which they are published: by group, and as the mean of the groups."""

from typing import Any

import numpy as np
import scipy.stats
from jaxtyping import Float

from egolap.benchmarks import catalogue
from egolap.benchmarks.benchmark import Benchmark
from egolap.evaluation import success
from egolap.evaluation.success import Episodes, Interval

MEAN = "mean of groups"


def summarise(episodes: Episodes, baseline: Episodes | None = None) -> list[dict[str, Any]]:
    """Returns a row for each group whose tasks all ran, and if all did, one for the mean of the groups.

    The rows come again for a benchmark's shorter horizon. `baseline` has the same scenes in the same order.
    """
    rows, ran = [], {each["task"] for each in episodes}
    for benchmark in catalogue.BENCHMARKS.values():
        groups = {group: catalogue.expand(benchmark, f"{benchmark.name}:{group}") for group in benchmark.groups}
        whole = {group: names for group, names in groups.items() if ran.issuperset(names)}
        if not whole:
            continue
        rows += _rows(benchmark, whole, episodes, baseline)
        if steps := benchmark.shorter_horizon:
            shorter = _rows(benchmark, whole, within(episodes, steps), baseline and within(baseline, steps))
            rows += [row | {"task": f"{row['task']}, within {steps} steps"} for row in shorter]
    return rows


def within(episodes: Episodes, steps: int) -> Episodes:
    """What the episodes would have been under a shorter time limit, since each ends at its first success."""
    return [each if each["steps"] <= steps else each | {"success": False, "progress": 0.0} for each in episodes]


def _rows(
    benchmark: Benchmark, groups: dict[str, list[str]], episodes: Episodes, baseline: Episodes | None
) -> list[dict[str, Any]]:
    def of(some: Episodes, group: str) -> Episodes:
        return [each for each in some if each["task"] in groups[group]]

    rows = [
        success.summarise(of(episodes, group), baseline and of(baseline, group))[-1] | {"task": group}
        for group in groups
    ]
    if len(groups) < len(benchmark.groups):
        return rows

    def by_layout(some: Episodes, key: str) -> Float[np.ndarray, " layouts"]:
        """The mean of the groups on each layout's seed. These are independent, as episodes with one seed are not."""
        tables = [np.reshape([each[key] for each in of(some, group)], (len(groups[group]), -1)) for group in groups]
        return np.mean([table.mean(0) for table in tables], axis=0)

    mean: dict[str, Any] = {"task": MEAN, "episodes": sum(row["episodes"] for row in rows)}
    for key in ("success", "progress"):
        mean[key], mean[f"{key}_interval"] = _mean_and_interval(by_layout(episodes, key), 0)
    if baseline:
        before = by_layout(baseline, "success")
        mean["baseline"] = float(before.mean())
        mean["difference"], mean["difference_interval"] = _mean_and_interval(
            by_layout(episodes, "success") - before, -1
        )
    return [*rows, mean]


def _mean_and_interval(values: Float[np.ndarray, " N"], lowest: float) -> tuple[float, Interval]:
    """Student's 95% interval, within `lowest` and 1."""
    half = scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values) if len(values) > 1 else np.inf
    return float(values.mean()), success.around(values.mean(), half, lowest)
