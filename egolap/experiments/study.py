"""`egolap study`: the paper's three GRPO arms (§4.5), and more supervised training at equal compute as a control."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from egolap import files, plan
from egolap.checkpoints import manifest
from egolap.config.jobs import GrpoConfig, PretrainConfig
from egolap.data.loader import calibration_samples
from egolap.data.mixture import Mixture
from egolap.errors import UserError
from egolap.experiments import comparison
from egolap.experiments.metrics import Protocol
from egolap.orchestrator.grpo import grpo
from egolap.orchestrator.opening import simulated
from egolap.orchestrator.pretraining import pretrain
from egolap.runs.folder import RunFolder

# Each arm: whether its pre-training has rationales, and what GRPO samples. The first is the baseline.
ARMS = {
    "action-only RL": (True, "action"),
    "reasoning-sampled RL": (True, "reasoning"),
    "action-only RL, no reasoning in pre-training": (False, "action"),
}
CONTROL, START = "supervised, equal compute", "before RL"
SAMPLED_WINDOWS = 256
log = logging.getLogger(__name__)


def study(
    supervised: PretrainConfig, rl: GrpoConfig, out: files.PathLike, seeds: Sequence[int], observations: int
) -> dict[str, Any]:
    """Every part is an ordinary run, so running the study again resumes it, and more seeds extend it."""
    root = files.path(out)
    dataset = Mixture(supervised.data or simulated(root / "data", supervised.simulated_episodes))
    data, arms = str(dataset.location), {name: list[RunFolder]() for name in (*ARMS, CONTROL, START)}
    check_rationales(dataset)
    for seed in dict.fromkeys(seeds):
        folder, shared = root / f"seed-{seed}", {"seed": seed, "data": data}
        for name, (reasons, mode) in ARMS.items():
            log.info("seed %d: %s", seed, name)
            stem = "reasoning" if reasons else "plain"
            start, run = folder / f"sft-{stem}", folder / f"rl-{stem}-{mode}"
            pretrain(supervised.model_copy(update=shared | ({} if reasons else {"reasoning_context": 0.0})), start)
            grpo(rl.model_copy(update=shared | {"sampling": rl.sampling.model_copy(update={"mode": mode})}), run, start)
            arms[name].append(RunFolder(run))
        log.info("seed %d: %s", seed, CONTROL)
        start, baseline = folder / "sft-reasoning", arms[next(iter(ARMS))][-1]
        pretrain(_control(supervised.model_copy(update=shared), baseline, dataset), folder / "control", start)
        arms[CONTROL].append(RunFolder(folder / "control"))
        arms[START].append(RunFolder(start))
    return comparison.compare_arms(arms, root / "comparison.html", Protocol(data=data, observations=observations))


def check_rationales(dataset: Mixture) -> None:
    if not any(window.rationale for window in calibration_samples(dataset.train)):
        raise UserError(
            f"{dataset.location} has no rationales, so the arms would not differ; add them with `egolap annotate`"
        )


def _control(config: PretrainConfig, baseline: RunFolder, dataset: Mixture) -> PretrainConfig:
    """As many supervised steps as take the baseline's FLOPs, on a new pass of the same schedule."""
    metadata, rows, rl = manifest.find(baseline.path).metadata, baseline.rows(), baseline.info().config
    processor, cameras = metadata.processor(dataset, trained_on=True), dataset.cameras
    windows = [dataset.train[position] for position in dataset.train.evenly_spaced(SAMPLED_WINDOWS)]
    prompt = round(np.mean([len(processor.prompt(processor.observation(window))) for window in windows]))
    lengths = [
        [len(processor.tokenizer.target(processor.target(w).action, r)[0]) for r in ("", w.rationale)] for w in windows
    ]
    text = float(np.mean(lengths, axis=0) @ [1 - config.reasoning_context, config.reasoning_context])
    groups = len(rows) * rl["observations"]
    spent = plan.grpo_flops(
        metadata.model, plan.SampleSize(cameras, prompt, sum(row["tokens"] for row in rows) / groups)
    )
    total = groups * (spent["sample"] + spent["reference"] + rl["update"]["passes"] * spent["learn"])
    steps = max(
        2,
        round(total / config.batch_size / plan.pretrain_flops(metadata.model, plan.SampleSize(cameras, prompt, text))),
    )
    schedule = {
        "warmup_steps": min(config.optimizer.warmup_steps, steps // 10),
        "decay_steps": steps if config.optimizer.decay_steps else 0,
    }
    other_order = (config.seed + 2**30) % 2**31  # so that it does not replay the first run's batches
    return config.model_copy(
        update={"steps": steps, "seed": other_order, "optimizer": config.optimizer.model_copy(update=schedule)}
    )
