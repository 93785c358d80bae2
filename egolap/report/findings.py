"""Plain statements drawn from a run's log, each with what to try."""

import collections
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

from egolap.config.jobs import GrpoConfig
from egolap.report.rollouts import Span
from egolap.runs.folder import Row

RECENT = 0.2  # the share of a run's steps that counts as its start, or as now


class Finding(NamedTuple):
    level: Literal["good", "note", "problem"]
    fact: str
    advice: str = ""


def column(rows: Sequence[Row], key: str) -> list[float]:
    return [row[key] for row in rows if row.get(key) is not None]


def ends(items: Sequence) -> tuple[Sequence, Sequence]:
    count = max(1, round(RECENT * len(items)))
    return items[:count], items[-count:]


def recent(rows: Sequence[Row], key: str) -> float:
    values = column(ends(rows)[1], key)
    return fmean(values) if values else float("nan")


def of_grpo(config: GrpoConfig, rows: Sequence[Row], spans: Sequence[Span]) -> Iterator[Finding]:
    if len(held := column(rows, "heldout_sampled_cost")) > 1:
        yield _trend(
            "Held-out sampled cost", held[0], held[-1], "Lower `optimizer.learning_rate`, or raise `loss.kl_weight`."
        )
    elif len(rows) > 1:
        early, late = (-fmean(column(part, "reward")) for part in ends(rows))
        yield _trend("Training cost", early, late, "Set `validation.every` to see past the noise of single batches.")
    if (invalid := recent(rows, "invalid_rate")) > 0.01:
        reasons = sum((span.reasons for span in ends(spans)[1]), collections.Counter[str]())
        reason = max(reasons, key=reasons.__getitem__, default="unknown")
        room = "reasoning_tokens" if config.sampling.mode == "reasoning" else "max_tokens"
        advice = f"Raise `sampling.{room}`." if reason == "unfinished" else "Pre-train for longer."
        yield Finding("problem", f"{invalid:.1%} of recent completions are invalid, most often: {reason}.", advice)
    if (flattened := recent(rows, "flattened_groups")) > 0.1:
        fact = f"{flattened:.0%} of recent groups are flattened by an invalid completion."
        yield Finding("problem", fact, "They teach format and almost no motion. Pre-train or run GRPO for longer.")
    if (flat := recent(rows, "flat_groups")) > 0.3:
        fact = f"{flat:.0%} of recent groups have equal rewards throughout, and so teach nothing."
        yield Finding("problem", fact, "Raise `sampling.temperature` or `loss.kl_weight`.")
    if len(flow := column(rows, "heldout_flow_loss")) > 1 and flow[-1] > 1.1 * flow[0]:
        fact = (
            f"Held-out flow loss rose {flow[-1] / flow[0] - 1:.0%}: the trunk is moving under the frozen action expert."
        )
        yield Finding(
            "problem", fact, "If the expert drives your robot, raise `loss.kl_weight` or use an earlier step."
        )
    if (clipped := recent(rows, "clipped_tokens")) > 0.1:
        yield Finding(
            "note", f"{clipped:.0%} of recent tokens are clipped.", "Lower `fleet.staleness` or `update.passes`."
        )
    if config.fleet.actors and (waiting := recent(rows, "wait_seconds") / recent(rows, "seconds")) > 0.3:
        advice = "Raise `fleet.actors`." if config.fleet.staleness else "With spare hardware, set `fleet.staleness=1`."
        yield Finding("note", f"The learner waits for samples {waiting:.0%} of the time.", advice)
    yield from _skipped(rows)


def of_pretraining(rows: Sequence[Row]) -> Iterator[Finding]:
    for key, name in (("text_loss", "text loss"), ("flow_loss", "flow loss")):
        if len(rows) > 1 and all(parts := [column(part, key) for part in ends(rows)]):
            yield _trend(f"Training {name}", fmean(parts[0]), fmean(parts[1]), "Lower `optimizer.learning_rate`.")
        if (held := column(rows, f"heldout_{key}")) and held[-1] > 1.05 * min(held):
            fact = f"Held-out {name} is {held[-1] / min(held) - 1:.0%} above its best: the model is overfitting."
            yield Finding("problem", fact, "Add data, raise `augmentation.state_noise`, or stop earlier.")
    yield from _skipped(rows)


def _trend(name: str, before: float, after: float, advice: str) -> Finding:
    if after < before:
        return Finding("good", f"{name} fell from {before:.4g} to {after:.4g}.")
    return Finding("problem", f"{name} did not fall: from {before:.4g} to {after:.4g}.", advice)


def _skipped(rows: Sequence[Row]) -> Iterator[Finding]:
    if count := np.count_nonzero(column(rows, "skipped")):
        fact = f"{count} step(s) had an update that was not finite, and was not applied."
        yield Finding("problem", fact, "Lower `optimizer.learning_rate`.")
