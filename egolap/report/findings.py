"""Plain statements drawn from a run's log, each with what to try. One is good only if it is beyond noise."""

import collections
import operator
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
import scipy.stats

from egolap.config.jobs import GrpoConfig
from egolap.evaluation.paired import LEVEL
from egolap.report.rollouts import Span
from egolap.report.validation import Validations
from egolap.runs.folder import Row

Level = Literal["good", "note", "problem"]
LEVELS: dict[str, Level] = {"better": "good", "within noise": "note", "worse": "problem"}
RECENT = 0.2  # the share of a run's steps that counts as its beginning, or as now


class Finding(NamedTuple):
    level: Level
    fact: str
    advice: str = ""


def column(rows: Sequence[Row], key: str) -> list[float]:
    """A metric's values, at the steps that have it."""
    return [row[key] for row in rows if row.get(key) is not None]


def ends(items: Sequence) -> tuple[Sequence, Sequence]:
    """The first and the last fifth."""
    count = max(1, round(RECENT * len(items)))
    return items[:count], items[-count:]


def recent(rows: Sequence[Row], key: str) -> float:
    """A metric's mean over the last fifth of the steps. Without any it is NaN, which exceeds no threshold."""
    values = column(ends(rows)[1], key)
    return fmean(values) if values else float("nan")


def of_grpo(
    config: GrpoConfig, rows: Sequence[Row], spans: Sequence[Span], validations: Validations | None = None
) -> Iterator[Finding]:
    """Judge a GRPO run's costs, its learning signal and its speed."""
    from_start = [validations.row(0), *rows] if validations else rows
    if len(column(from_start, "heldout_sampled_cost")) > 1:
        advice = "Lower `optimizer.learning_rate`, or raise `loss.kl_weight`."
        for key in ("greedy_cost", "sampled_cost"):
            yield from _validation_trend(key, from_start, validations, advice)
    else:
        costs = [-reward for reward in column(rows, "reward")]
        yield from _training_trend("Training cost", costs, "Set `validation.every` to see past the noise of batches.")
    yield from _learning_signal(config, rows, spans)
    yield from _rising_flow_loss(config, from_start, validations)
    if (clipped := recent(rows, "clipped_tokens")) > 0.1:
        advice = "Lower `fleet.staleness` or `update.passes`."
        yield Finding("note", f"{clipped:.0%} of recent tokens are clipped.", advice)
    if config.fleet.actors and (waiting := recent(rows, "wait_seconds") / recent(rows, "seconds")) > 0.3:
        advice = "Raise `fleet.actors`." if config.fleet.staleness else "With spare hardware, set `fleet.staleness=1`."
        yield Finding("note", f"The learner waits for samples {waiting:.0%} of the time.", advice)
    yield from of_updates(rows)


def of_pretraining(rows: Sequence[Row], validations: Validations | None = None) -> Iterator[Finding]:
    """Judge a pre-training run's losses."""
    for key in ("text_loss", "flow_loss"):
        name, losses = key.replace("_", " "), column(rows, key)
        if not any(losses[-1:]):  # its weight is zero or, in joint space, there is no text to learn
            continue
        yield from _training_trend(f"Training {name}", losses, "Lower `optimizer.learning_rate`.")
        if not (validated := _validated(rows, key)):
            continue
        best, last = min(validated, key=operator.itemgetter(f"heldout_{key}")), validated[-1]
        if (rise := _rise(validations, key, best, last)) > 0.05:
            fact = f"Validation {name} is {rise:.0%} above its best: the model is overfitting."
            yield Finding("problem", fact, "Add data, raise `augmentation.state_noise`, or stop earlier.")
    yield from of_updates(rows)


def of_updates(rows: Sequence[Row]) -> Iterator[Finding]:
    """Report updates that were skipped, in a run of any kind."""
    if count := np.count_nonzero(column(rows, "skipped")):
        fact = f"{count} step(s) had an update that was not finite, and was not applied."
        yield Finding("problem", fact, "Lower `optimizer.learning_rate`.")


def _learning_signal(config: GrpoConfig, rows: Sequence[Row], spans: Sequence[Span]) -> Iterator[Finding]:
    cure = "Set `sampling.grammar=true`, so that only valid completions are sampled."
    if config.sampling.backend == "vllm":
        cure = "Pre-train for longer, or set `sampling.grammar=true` with `sampling.backend=jax`."
    if (invalid := recent(rows, "invalid_rate")) > 0.01:
        reasons = sum((span.reasons for span in ends(spans)[1]), collections.Counter[str]())
        reason = max(reasons, key=reasons.__getitem__, default="unknown")
        if reason == "unfinished" or config.sampling.grammar:
            cure = f"Raise `sampling.{'reasoning_tokens' if config.sampling.mode == 'reasoning' else 'max_tokens'}`."
        yield Finding("problem", f"{invalid:.1%} of recent completions are invalid, most often: {reason}.", cure)
    if (flattened := recent(rows, "flattened_groups")) > 0.1:
        fact = f"{flattened:.0%} of recent groups are flattened by an invalid completion."
        yield Finding("problem", fact, f"They teach format and almost no motion. {cure}")
    if (flat := recent(rows, "flat_groups")) > 0.3:
        fact = f"{flat:.0%} of recent groups have equal rewards throughout, and so teach nothing."
        yield Finding("problem", fact, "Raise `sampling.temperature` or `loss.kl_weight`.")


def _rising_flow_loss(config: GrpoConfig, rows: Sequence[Row], validations: Validations | None) -> Iterator[Finding]:
    validated = _validated(rows, "flow_loss")
    rise = _rise(validations, "flow_loss", validated[0], validated[-1]) if validated else 0
    if rise <= 0.1:
        return
    fact = f"Validation flow loss rose {rise:.0%}"
    if config.supervised.flow_weight:
        advice = "Lower `supervised.optimizer.learning_rate` if it overfits, or `optimizer.learning_rate` if it lags."
        yield Finding("problem", f"{fact}, although the expert is being trained.", advice)
    else:
        advice = "Set `supervised.flow_weight=1`, so that the expert trains too."
        yield Finding("problem", f"{fact}: the trunk is moving, and the expert does not follow it.", advice)


def _validation_trend(key: str, rows: Sequence[Row], validations: Validations | None, advice: str) -> Iterator[Finding]:
    """Compare the last validation with the first, observation by observation."""
    if len(validated := _validated(rows, key)) > 1:
        first, last = validated[0], validated[-1]
        name, verdict = f"Validation {key.replace('_', ' ')}", _verdict(validations, key, first, last)
        yield _trend(name, first[f"heldout_{key}"], last[f"heldout_{key}"], verdict, advice)


def _training_trend(name: str, values: Sequence[float], advice: str) -> Iterator[Finding]:
    """Compare the last fifth of the steps with the first. Their batches differ, so this is Welch's unpaired test."""
    if len(values) < 2:
        return
    early, late = ends(values)
    verdict = None
    if len(early) > 1:
        moments = [(fmean(part), np.std(part, ddof=1), len(part)) for part in (early, late)]
        test = scipy.stats.ttest_ind_from_stats(*moments[0], *moments[1], equal_var=False)
        direction = "better" if fmean(late) < fmean(early) else "worse"
        verdict = direction if test.pvalue < 1 - LEVEL else "within noise"
    yield _trend(name, fmean(early), fmean(late), verdict, advice)


def _trend(name: str, before: float, after: float, verdict: str | None, advice: str) -> Finding:
    """State how something that should fall has moved. `verdict` is None where the noise is unknown."""
    span = f"from {before:.4g} to {after:.4g}"
    if verdict == "within noise":
        return Finding("note", f"{name} went {span}, which is within noise.")
    if after >= before:
        return Finding("problem", f"{name} did not fall: {span}.", advice)
    if verdict is None:
        return Finding("note", f"{name} fell {span}.", "The run holds too little to tell this from noise.")
    return Finding("good", f"{name} fell {span}.")


def _validated(rows: Sequence[Row], key: str) -> list[Row]:
    """The rows that have a validation figure."""
    return [row for row in rows if row.get(f"heldout_{key}") is not None]


def _rise(validations: Validations | None, key: str, before: Row, after: Row) -> float:
    """The relative rise of a validation figure, or 0 if that is known to be within noise."""
    if not before[f"heldout_{key}"] or _verdict(validations, key, before, after) == "within noise":
        return 0
    return after[f"heldout_{key}"] / before[f"heldout_{key}"] - 1


def _verdict(validations: Validations | None, key: str, before: Row, after: Row) -> str | None:
    difference = validations.between(key, before["step"], after["step"]) if validations else None
    return difference.verdict if difference else None
