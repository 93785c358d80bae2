"""Eq. 8 cost and flow loss on held-out episodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from egolap import files
from egolap.actors.sampler import Sampler
from egolap.checkpoints import manifest
from egolap.config.jobs import GrpoConfig, RewardConfig, SamplingConfig
from egolap.data.dataset import Dataset, Split
from egolap.data.loader import Encoder
from egolap.errors import UserError
from egolap.rewards.service import RewardService
from egolap.rollouts import Probe, ProbeResult, Scores, Target
from egolap.runs.folder import RunFolder

SAMPLES = 8
BATCH = 16


def make_probe(
    heldout: Split, encoder: Encoder, positions: Sequence[int], samples: int = SAMPLES
) -> tuple[Probe, list[Target]]:
    windows = [heldout[position] for position in positions]
    probe = Probe(
        step=0,
        indices=list(positions),
        observations=[encoder.observation(window) for window in windows],
        samples=samples,
        actions=np.stack([encoder.actions(window) for window in windows]),
    )
    return probe, [encoder.target(window) for window in windows]


def summarise(results: Sequence[ProbeResult], scores: Sequence[Scores]) -> dict[str, Any]:
    """Costs count an invalid completion at its penalty, so that saying nothing never looks good."""
    costs, valid = -np.stack([each.rewards for each in scores]), np.stack([each.valid for each in scores])

    def mean(values: np.ndarray) -> float | None:
        return float(values.mean()) if values.size else None

    return {
        "greedy_cost": mean(costs[:, 0]),
        "sampled_cost": mean(costs[:, 1:]),
        "invalid_rate": mean(~valid[:, 1:]),
        "flow_loss": mean(np.array([result.flow_loss for result in results])),
        "greedy_invalid_rate": mean(~valid[:, 0]),
        "valid_sampled_cost": mean(costs[:, 1:][valid[:, 1:]]),
    }


def evaluate(
    run: files.PathLike,
    data: files.PathLike | None = None,
    *,
    mode: str | None = None,
    samples: int = SAMPLES,
    observations: int | None = None,
) -> dict[str, Any]:
    """A run's newest checkpoint, or a checkpoint, at temperature 1. By default on all of its run's held-out windows."""
    checkpoint = manifest.find(run)
    home = next((run for run in map(RunFolder, list(checkpoint.folder.parents)[:2]) if run.exists()), None)
    trained = home.info().settings if home else GrpoConfig()
    if not (data := data or (home.dataset(trained) if home else None)):
        raise UserError(f"{run} is not part of a run, so its data is unknown; pass --data DIR")
    dataset = Dataset(data)
    dataset.verify()
    encoder = checkpoint.card.encoder(dataset)
    if not (positions := dataset.heldout.spread(observations or len(dataset.heldout))):
        raise UserError(f"{data} has no held-out second of motion; prepare it with a smaller holdout_every")
    mode = mode or (trained.sampling.mode if isinstance(trained, GrpoConfig) else "action")
    sampling = SamplingConfig.parse({"mode": mode, "batch": BATCH}, "--mode")
    if isinstance(trained, GrpoConfig) and mode == trained.sampling.mode:
        sampling = sampling.model_copy(update={"max_tokens": max(sampling.max_tokens, trained.sampling.max_tokens)})
    sampler = Sampler(GrpoConfig(sampling=sampling, precision=trained.precision), str(checkpoint.folder))
    service = RewardService(RewardConfig(), checkpoint.card.tokenizer, checkpoint.card.conventions, mode == "reasoning")
    results, scores = [], []
    for first in tqdm(range(0, len(positions), BATCH), "held-out batches", disable=None):
        probe, targets = make_probe(dataset.heldout, encoder, positions[first : first + BATCH], samples)
        results += (found := sampler.probe(probe))
        scores += service.score(targets, [result.samples for result in found])
    return summarise(results, scores) | {"observations": len(positions), "step": checkpoint.step, "mode": mode}
