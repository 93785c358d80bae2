"""Eq. 8 cost and flow loss on held-out episodes."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Int
from tqdm import tqdm

from egolap import files
from egolap.actors.evaluator import Evaluator
from egolap.actors.replica import Replica
from egolap.actors.requests import EvalRequest, EvalResult, SamplerSettings
from egolap.checkpoints import manifest
from egolap.config.grpo import RewardConfig, SamplingConfig
from egolap.config.jobs import GrpoConfig
from egolap.data import contract, padding
from egolap.data.dataset import Sample
from egolap.data.mixture import ConcatenatedSplit, Mixture
from egolap.data.processor import Processor
from egolap.errors import UserError
from egolap.rewards.service import RewardService
from egolap.rollouts import Scores
from egolap.runs.folder import RunFolder
from egolap.runs.records import read_step, write_table

SAMPLES = 8
BATCH = 16
Measures = dict[str, np.ndarray]  # one value for each observation


def make_request(
    heldout: ConcatenatedSplit, processor: Processor, positions: Sequence[int], samples: int = SAMPLES
) -> EvalRequest:
    """Ask for the held-out observations at these positions, with so many sampled completions of each."""
    chosen = [heldout[position] for position in positions]
    return EvalRequest(
        indices=list(positions),
        observations=[processor.observation(sample) for sample in chosen],
        actions=np.stack([processor.actions(sample) for sample in chosen]),
        samples=samples,
    )


def by_observation(results: Sequence[EvalResult], scores: Sequence[Scores]) -> Measures:
    """Costs count an invalid completion at its penalty, so that saying nothing never looks good."""
    costs, valid = -np.stack([each.rewards for each in scores]), np.stack([each.valid for each in scores])
    return {
        "greedy_cost": costs[:, 0],
        "sampled_cost": costs[:, 1:].mean(1),
        "invalid_rate": (~valid[:, 1:]).mean(1),
        "flow_loss": np.array([result.flow_loss for result in results]),
        "greedy_invalid_rate": 1.0 - valid[:, 0],
        "valid_sampled_cost": (costs * valid)[:, 1:].mean(1),  # `summarise` divides by the valid share
    }


def summarise(measures: Measures) -> dict[str, Any]:
    means: dict[str, Any] = {name: float(values.mean()) for name, values in measures.items() if name != "episode"}
    if "invalid_rate" not in means:
        return means
    valid = 1 - means["invalid_rate"]
    return means | {"valid_sampled_cost": means["valid_sampled_cost"] / valid if valid else None}


def evaluate(
    run: files.PathLike,
    data: files.PathLike | None = None,
    *,
    mode: str | None = None,
    samples: int = SAMPLES,
    observations: int | None = None,
) -> dict[str, Any]:
    """A run's newest checkpoint, or a checkpoint, at temperature 1. By default on all of its run's held-out windows."""

    def newest() -> dict[str, Any]:
        checkpoint = manifest.find(run)
        measures = _measure(checkpoint, data, mode, samples, observations)
        return summarise(measures) | {"observations": len(measures["episode"]), "step": checkpoint.step}

    return manifest.despite_pruning(newest)


def measure_once(run: RunFolder, checkpoint: manifest.Checkpoint, data: files.PathLike, observations: int) -> Measures:
    return kept(run, checkpoint, data, observations, lambda: _measure(checkpoint, data, None, SAMPLES, observations))


def kept(
    run: RunFolder,
    checkpoint: manifest.Checkpoint,
    data: files.PathLike,
    label: object,
    measure: Callable[[], Measures],
) -> Measures:
    """In the run folder, under a name made of all that the result depends on."""
    file = run.path / "evaluations" / f"{checkpoint.weights_digest[:16]}-{Mixture(data).digest[:16]}-{label}.parquet"
    if file.exists():
        table = read_step(file)
        return {name: table[name].to_numpy() for name in table.column_names}
    measures = measure()
    with contextlib.suppress(OSError):  # someone else's run can still be compared
        write_table(file, pa.table(measures))
    return measures


def data_of(checkpoint: manifest.Checkpoint, data: files.PathLike | None) -> Mixture:
    """The data to evaluate on, by default that of the checkpoint's run. Its held-out episodes must be unseen."""
    home = RunFolder.holding(checkpoint.folder)
    if not (data or home):
        raise UserError(f"{checkpoint.folder} is not part of a run, so its data is unknown; pass --data DIR")
    dataset = home.dataset() if home and not data else Mixture(str(data))
    dataset.verify()
    contract.check_unseen(checkpoint.metadata.trained_episodes, dataset)
    return dataset


def episodes_of(dataset: Mixture, windows: Iterable[Sample]) -> Int[np.ndarray, " N"]:
    """A number for each episode, whichever set it is in."""
    names = list(dataset.sets)
    return np.array([window.episode * len(names) + names.index(window.dataset) for window in windows])


def _measure(
    checkpoint: manifest.Checkpoint,
    data: files.PathLike | None,
    mode: str | None,
    samples: int,
    observations: int | None,
) -> Measures:
    home = RunFolder.holding(checkpoint.folder)
    trained = home.info().settings if home else GrpoConfig()
    dataset = data_of(checkpoint, data)
    processor = checkpoint.metadata.processor(
        dataset, trained_on=bool(home and home.info().data_digest == dataset.digest)
    )
    if not (positions := dataset.heldout.evenly_spaced(observations or len(dataset.heldout))):
        raise UserError(f"{dataset.location} has no held-out second of motion; prepare it with a smaller holdout_every")
    own = trained.sampling if isinstance(trained, GrpoConfig) else SamplingConfig()
    limits = {key: max(getattr(own, key), getattr(SamplingConfig(), key)) for key in ("max_tokens", "reasoning_tokens")}
    sampling = SamplingConfig.parse({"mode": mode or own.mode, "batch": BATCH} | limits, "--mode")
    settings = SamplerSettings(
        start=str(checkpoint.folder),
        robots=processor.robots,
        prompt_length=processor.token_counts(dataset.train).padded_prompt,
        sampling=sampling,
        precision=trained.precision,
    )
    evaluator, results = Evaluator(Replica(settings)), []
    for part in tqdm(padding.batches(positions, BATCH), "held-out batches", disable=None):
        results += evaluator.evaluate(make_request(dataset.heldout, processor, part, samples))
    episodes = episodes_of(dataset, (dataset.heldout[position] for position in positions))
    metadata = checkpoint.metadata
    if metadata.actions != "language":  # there are no words to cost
        return {"flow_loss": np.array([result.flow_loss for result in results]), "episode": episodes}
    service = RewardService(RewardConfig(), metadata.tokenizer, metadata.conventions, sampling.mode == "reasoning")
    targets = [processor.target(dataset.heldout[position]) for position in positions]
    scores = service.score(targets, [result.completions for result in results if result.completions])
    return by_observation(results, scores) | {"episode": episodes}
