"""One step's scored groups: as a Parquet file with a row for each completion, and as summary metrics."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from egolap.data.dataset import Sample
from egolap.rewards.equations import MAX_ADVANTAGE, TERMS
from egolap.rollouts import Group, Scores, Target
from egolap.runs.folder import RunFolder
from egolap.runs.records import step_file, write_table

FLATTENED = 0.1  # of their usual spread, to which an invalid completion has shrunk its siblings' advantages


@dataclass(frozen=True, kw_only=True)
class ScoredStep:
    step: int
    version: int  # of the weights that were sampled from
    samples: Sequence[Sample]
    targets: Sequence[Target]
    groups: Sequence[Group]
    scores: Sequence[Scores]


def write_rollouts(run: RunFolder, scored: ScoredStep) -> None:
    """Write the step's file in the run's `rollouts`."""
    write_table(step_file(run, scored.step), _table(scored))


def summarise(scored: ScoredStep) -> dict[str, float]:
    """The step's metrics for the log."""
    rewards = np.stack([scores.rewards for scores in scored.scores])
    advantages = np.stack([scores.advantages for scores in scored.scores])
    valid = np.stack([scores.valid for scores in scored.scores])
    terms = np.stack([scores.terms.sum(1) for scores in scored.scores])
    lengths = np.stack([group.completions.lengths for group in scored.groups])
    zero_variance = ~advantages.any(axis=1)
    outlier_dominated = [
        not ok.all() and ok.any() and 0 < reward[ok].std() < FLATTENED * reward.std()
        for reward, ok in zip(rewards, valid, strict=True)
    ]
    costs = terms[valid].mean(0) if valid.any() else np.full(len(TERMS), np.nan)
    return {
        "reward": rewards.mean(),
        "cost": costs.sum(),
        **{f"{term}_cost": cost for term, cost in zip(TERMS, costs, strict=True)},
        "invalid_rate": 1 - valid.mean(),
        "flat_groups": zero_variance.mean(),
        "flattened_groups": float(np.mean(outlier_dominated)),
        "clipped_groups": (np.abs(advantages) >= MAX_ADVANTAGE).any(axis=1).mean(),
        "advantage_std": advantages.std(),
        "distinct_completions": float(np.mean([len(set(scores.texts)) for scores in scored.scores])),
        "entropy": -sum(float(group.sampler_logprobs.sum()) for group in scored.groups) / lengths.sum(),
        "tokens": int(lengths.sum()),
    }


def _table(scored: ScoredStep) -> pa.Table:
    count, size = len(scored.groups), len(scored.scores[0].texts)

    def each_group(values: Sequence, kind: pa.DataType) -> pa.Array:
        return pa.array(values, kind).take(np.arange(count).repeat(size))

    def joined(name: str) -> np.ndarray:
        return np.concatenate([getattr(scores, name) for scores in scored.scores])

    def by_arm(groups: list[np.ndarray]) -> pa.Array:
        """A list for each completion, since groups may differ in their number of arms."""
        offsets = np.cumsum([0, *np.repeat([group[0].size for group in groups], size)], dtype=np.int32)
        return pa.ListArray.from_arrays(offsets, np.concatenate(groups, axis=None), mask=pa.array(~valid))

    valid = joined("valid")
    terms = np.concatenate([scores.terms.sum(1) for scores in scored.scores])
    tokens = np.concatenate([group.completions.tokens for group in scored.groups])
    lengths = np.concatenate([group.completions.lengths for group in scored.groups])
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pa.table(
        {
            "step": each_group([scored.step] * count, pa.int32()),
            "weights_step": each_group([scored.version] * count, pa.int32()),
            "group": each_group(range(count), pa.int32()),
            "slot": np.tile(np.arange(size, dtype=np.int32), count),
            "dataset": each_group([sample.dataset for sample in scored.samples], pa.string()),
            "episode": each_group([sample.episode for sample in scored.samples], pa.int64()),
            "frame": each_group([sample.frame for sample in scored.samples], pa.int32()),
            "instruction": each_group([sample.instruction for sample in scored.samples], pa.string()),
            "target": each_group([target.action for target in scored.targets], pa.string()),
            "completion": pa.array([text for scores in scored.scores for text in scores.texts], pa.string()),
            "tokens": pa.ListArray.from_arrays(offsets, tokens[np.arange(tokens.shape[1]) < lengths[:, None]]),
            "valid": valid,
            "invalid_reason": pa.array([why for scores in scored.scores for why in scores.invalid], pa.string()),
            "reward": joined("rewards"),
            "advantage": joined("advantages"),
            **{f"{term}_cost": pa.array(terms[:, i], mask=~valid) for i, term in enumerate(TERMS)},
            "custom_cost": joined("custom"),
            "arm_costs": by_arm([scores.terms.sum(2) for scores in scored.scores]),
            "motion": by_arm([scores.motions for scores in scored.scores]),
            "sampler_logprob": np.concatenate([group.sampler_logprobs.sum(1) for group in scored.groups]),
            "reference_logprob": np.concatenate([group.reference_logprobs.sum(1) for group in scored.groups]),
        }
    )
