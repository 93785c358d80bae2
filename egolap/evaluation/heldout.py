"""`egolap eval`: the served policy's error, and the cost of its language actions, on held-out episodes."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from egolap import files
from egolap.actors.evaluator import Evaluator
from egolap.actors.replica import Replica
from egolap.actors.requests import EvalRequest, SamplerSettings
from egolap.checkpoints import manifest
from egolap.checkpoints.manifest import Checkpoint
from egolap.config.grpo import RewardConfig, SamplingConfig
from egolap.config.jobs import GrpoConfig
from egolap.data import contract, padding
from egolap.data.dataset import Sample
from egolap.data.mixture import ConcatenatedSplit, Mixture
from egolap.data.processor import Processor
from egolap.errors import UserError
from egolap.evaluation import served
from egolap.evaluation.paired import has_interval, paired_difference
from egolap.evaluation.served import Measures
from egolap.rewards.service import RewardService
from egolap.rollouts import Completions, EvalResult, Scores, Target
from egolap.runs import records
from egolap.runs.folder import RunFolder

SAMPLES = 8
BATCH = 16
MEANS = ("greedy_cost", "sampled_cost", "invalid_rate", "text_loss", "flow_loss", "greedy_invalid_rate")
BESIDE_START = (*served.ERRORS, "greedy_cost")
Scorer = Callable[[list[Target], list[Completions]], list[Scores]]


def evaluate(
    run: files.PathLike,
    data: files.PathLike | None = None,
    *,
    mode: str | None = None,
    samples: int = SAMPLES,
    observations: int | None = None,
) -> dict[str, Any]:
    """Evaluate a checkpoint, or the one that a run serves. By default, on all of its run's held-out samples.

    If the run began from a policy, `start` holds that policy's figures, and the paired differences from them.
    """

    def attempt() -> dict[str, Any]:
        checkpoint = manifest.find(run)
        dataset = data_of(checkpoint, data)
        ours = measure(checkpoint, dataset, dataset.heldout, observations, mode, samples)
        result = summarise(ours) | {"observations": len(ours["episode"]), "step": checkpoint.step}
        home = RunFolder.holding(checkpoint.folder)
        start = comparable_start(home, checkpoint.metadata, dataset) if home else None
        if start and start.weights_digest != checkpoint.weights_digest:
            theirs = measure(start, dataset, dataset.heldout, observations, mode, samples)
            result["start"] = {key: beside(ours, theirs, key) for key in BESIDE_START if key in ours and key in theirs}
        return result

    return manifest.despite_pruning(attempt)


def beside(ours: Measures, start: Measures, key: str) -> dict[str, Any]:
    """The start's mean of a measure, and the paired difference from it if there are episodes enough for an interval."""
    found = {"mean": served.mean(start[key])}
    if not has_interval(ours[key], ours["episode"]):
        return found
    return found | dataclasses.asdict(paired_difference(ours[key][None], start[key][None], ours["episode"], True))


def comparable_start(run: RunFolder, metadata: manifest.ModelMetadata, data: Mixture | None) -> Checkpoint | None:
    """A run's first weights, as step 0, if they can do on `data` all that its checkpoints with this `metadata` can."""
    if not run.info().start_digest:
        return None
    start = dataclasses.replace(Checkpoint.open(run.start), step=0)
    if not data:  # such a run changes nothing but the weights and the sampler
        return start
    theirs = start.metadata
    if (theirs.has_expert, theirs.pretrained, theirs.actions) != (metadata.has_expert, True, metadata.actions):
        return None
    try:
        theirs.processor(data)
    except UserError:  # it was trained on another robot
        return None
    return start


def measure(
    checkpoint: Checkpoint,
    dataset: Mixture,
    split: ConcatenatedSplit,
    observations: int | None,
    mode: str | None = None,
    samples: int = SAMPLES,
) -> Measures:
    """Run a checkpoint in this process on evenly spaced samples of a split, at temperature 1."""
    metadata, home = checkpoint.metadata, RunFolder.holding(checkpoint.folder)
    trained = home.info().settings if home else GrpoConfig()
    processor = metadata.processor(dataset, trained_on=bool(home and home.info().data_digest == dataset.digest))
    positions = split.evenly_spaced(observations or len(split))
    if not positions:
        raise UserError(f"{dataset.location} has no held-out second of motion; prepare it with a smaller holdout_every")

    own, usual = getattr(trained, "sampling", SamplingConfig()), SamplingConfig()
    limits = {key: max(getattr(own, key), getattr(usual, key)) for key in ("max_tokens", "reasoning_tokens")}
    sampling = SamplingConfig.parse({"mode": mode or own.mode, "batch": BATCH} | limits, "--mode")
    settings = SamplerSettings(
        start=str(checkpoint.folder),
        robots=processor.robots,
        prompt_length=processor.token_counts(dataset.train).padded_prompt,
        sampling=sampling,
        precision=trained.precision,
        feature_cache_gib=getattr(trained, "feature_cache_gib", 0),
    )
    evaluator, results = Evaluator(Replica(settings)), []
    for part in tqdm(padding.batches(positions, BATCH), "held-out batches", disable=None):
        results += evaluator.evaluate(make_request(split, processor, part, samples))
    service = RewardService(RewardConfig(), metadata.tokenizer, metadata.conventions, sampling.mode == "reasoning")
    return by_observation(processor, dataset, [split[position] for position in positions], results, service.score)


def make_request(
    split: ConcatenatedSplit, processor: Processor, positions: Sequence[int], samples: int = SAMPLES
) -> EvalRequest:
    """Ask for the observations at these positions, with so many sampled completions of each."""
    chosen = [split[position] for position in positions]
    return EvalRequest(
        indices=list(positions),
        observations=[processor.observation(sample) for sample in chosen],
        actions=np.stack([processor.actions(sample) for sample in chosen]),
        samples=samples,
    )


def by_observation(
    processor: Processor,
    dataset: Mixture,
    samples: Sequence[Sample],
    results: Sequence[EvalResult],
    score: Scorer | None = None,
) -> Measures:
    """Turn a model's results for some samples into measures, as far as it has an expert and language actions."""
    measures = {"episode": episodes_of(dataset, samples), "flow_loss": np.array([each.flow_loss for each in results])}
    if chunks := [each.chunk for each in results if each.chunk is not None]:
        measures |= served.measure(processor, samples, chunks)
    worded = {row: each.completions for row, each in enumerate(results) if each.completions and not samples[row].joints}
    if score and worded:
        scores = score([processor.target(samples[row]) for row in worded], list(worded.values()))
        for name, costs in _costs(scores).items():
            measures[name] = np.full(len(samples), np.nan)
            measures[name][list(worded)] = costs
    return measures


def _costs(scores: Sequence[Scores]) -> Measures:
    """Costs count an invalid completion at its penalty, so that saying nothing never looks good."""
    costs = -np.stack([each.rewards for each in scores])
    valid = np.stack([each.valid for each in scores])
    return {
        "greedy_cost": costs[:, 0],
        "sampled_cost": costs[:, 1:].mean(1),
        "invalid_rate": (~valid[:, 1:]).mean(1),
        "greedy_invalid_rate": 1.0 - valid[:, 0],
        "valid_sampled_cost": (costs * valid)[:, 1:].mean(1),  # `summarise` divides by the valid share
    }


def summarise(measures: Measures) -> dict[str, Any]:
    """Reduce measures to figures, the served policy's first."""
    figures = served.summarise(measures) | {name: served.mean(measures[name]) for name in MEANS if name in measures}
    if "invalid_rate" in figures:
        valid = 1 - figures["invalid_rate"]
        figures["valid_sampled_cost"] = served.mean(measures["valid_sampled_cost"]) / valid if valid else None
    return figures


def measure_once(run: RunFolder, checkpoint: Checkpoint, data: files.PathLike, observations: int) -> Measures:
    """Measure a checkpoint on held-out samples, or read what was measured before."""

    def compute() -> Measures:
        dataset = data_of(checkpoint, data)
        return measure(checkpoint, dataset, dataset.heldout, observations)

    return cached(run, checkpoint, data, f"served-{observations}", compute)


def cached(
    run: RunFolder, checkpoint: Checkpoint, data: files.PathLike, label: str, compute: Callable[[], Measures]
) -> Measures:
    """Keep measures in the run folder, under a name made of all that they depend on."""
    file = run.path / "evaluations" / f"{checkpoint.weights_digest[:16]}-{Mixture(data).digest[:16]}-{label}.parquet"
    if file.exists():
        return records.read_columns(file)
    measures = compute()
    with contextlib.suppress(OSError):  # someone else's run can still be compared
        records.write_columns(file, measures)
    return measures


def data_of(checkpoint: Checkpoint, data: files.PathLike | None) -> Mixture:
    """Open the data to evaluate on, by default that of the checkpoint's run. Its held-out episodes must be unseen."""
    home = RunFolder.holding(checkpoint.folder)
    if not (data or home):
        raise UserError(f"{checkpoint.folder} is not part of a run, so its data is unknown; pass --data DIR")
    dataset = home.dataset() if home and not data else Mixture(str(data))
    dataset.verify()
    contract.check_unseen(checkpoint.metadata.trained_episodes, dataset)
    return dataset


def episodes_of(dataset: Mixture, samples: Iterable[Sample]) -> Int[np.ndarray, " N"]:
    """Number each sample's episode, whichever dataset it is in."""
    names = list(dataset.sets)
    return np.array([sample.episode * len(names) + names.index(sample.dataset) for sample in samples])
