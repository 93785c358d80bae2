"""Summaries of a run's rollouts. They are read a span of steps at a time, never all at once."""

import collections
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from etils import epath
from jaxtyping import Float, Int

from egolap.rewards.equations import INVALID_COST
from egolap.runs.records import read_step

MAX_SPANS = 50
QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
COST_EDGES = np.concatenate([[0], 2.0 ** np.arange(-1, 10), [np.inf]])
COLUMNS = ("step", "dataset", "instruction", "valid", "invalid_reason", "reward", "arm_costs")
MAX_KEPT_NAMES = 200  # the commonest tasks of each span; a set may have a new instruction for every episode


@dataclass(frozen=True, kw_only=True)
class Span:
    """The rollouts of some consecutive steps, summarised."""

    last: int  # step
    count: int  # of completions
    quantiles: list[float] | None  # of the rewards of valid completions
    histograms: Int[np.ndarray, "steps bins"]  # of cost, for each step; the last bin counts invalid completions
    reasons: collections.Counter[str]
    arms: Float[np.ndarray, " A"]  # left and right, of the completions with two
    by: dict[str, dict[str, tuple[float, int]]]  # column, then value, to summed cost and count of valid completions


def summarise(files: Sequence[epath.Path]) -> list[Span]:
    """Summarise rollout files, one for each step, in at most `MAX_SPANS` spans."""
    size = max(1, math.ceil(len(files) / MAX_SPANS))
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(_span, (files[first : first + size] for first in range(0, len(files), size))))


def _span(files: Sequence[epath.Path]) -> Span:
    steps = [read_step(file, COLUMNS) for file in files]
    table = pa.concat_tables(steps)
    valid = table.filter(table["valid"])
    rewards = valid["reward"].to_numpy()
    reasons = {
        each["values"]: each["counts"] for each in pc.value_counts(table["invalid_reason"].drop_null()).to_pylist()
    }
    # Costs are unbounded, and one "move up 9000 cm" would otherwise decide a mean.
    pairs = valid["arm_costs"].filter(pc.equal(pc.list_value_length(valid["arm_costs"]), 2))
    arms = np.minimum(pc.list_flatten(pairs).to_numpy(), INVALID_COST).reshape(-1, 2)
    valid = valid.append_column("cost", pa.array(np.minimum(-rewards, INVALID_COST)))
    return Span(
        last=table["step"][-1].as_py(),
        count=len(table),
        quantiles=np.quantile(rewards, QUANTILES).tolist() if len(valid) else None,
        histograms=np.stack([_histogram(step) for step in steps]),
        reasons=collections.Counter(reasons),
        arms=arms.mean(0) if len(arms) else np.zeros(0),
        by={column: _costs_by(valid, column) for column in ("instruction", "dataset")},
    )


def _histogram(step: pa.Table) -> Int[np.ndarray, " bins"]:
    valid = step["valid"].to_numpy()
    costs = np.maximum(-step["reward"].to_numpy()[valid], 0)
    counts, _ = np.histogram(costs, COST_EDGES)
    return np.append(counts, (~valid).sum())


def _costs_by(valid: pa.Table, column: str) -> dict[str, tuple[float, int]]:
    sums = valid.group_by(column, use_threads=False).aggregate([("cost", "sum"), ("cost", "count")])
    rows = sums.sort_by([("cost_count", "descending")]).slice(0, MAX_KEPT_NAMES).to_pylist()
    return {row[column]: (row["cost_sum"], row["cost_count"]) for row in rows}


def mean_costs(spans: Sequence[Span], column: str) -> dict[str, tuple[float, int]]:
    """Mean cost and count for each value of `column`, commonest first."""
    sums: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
    for span in spans:
        for name, pair in span.by[column].items():
            sums[name] += pair
    ranked = sorted(sums.items(), key=lambda item: -item[1][1])
    return {name: (cost / count, int(count)) for name, (cost, count) in ranked}
