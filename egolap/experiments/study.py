"""`egolap study`: the paper's GRPO arms (§4.5), a config's own GRPO, and supervised training at equal compute."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from egolap import files, plan
from egolap.checkpoints import manifest
from egolap.config import loading
from egolap.config.base import flatten
from egolap.config.closed_loop import SimConfig
from egolap.config.jobs import GrpoConfig, JobConfig, PretrainConfig
from egolap.config.model import ModelConfig
from egolap.config.supervised import CoTrainingConfig, SupervisedConfig
from egolap.data.loader import calibration_samples
from egolap.data.mixture import Mixture
from egolap.data.processor import Processor
from egolap.errors import UserError
from egolap.experiments import comparison
from egolap.experiments.metrics import Protocol
from egolap.orchestrator.grpo import grpo
from egolap.orchestrator.opening import simulated
from egolap.orchestrator.pretraining import pretrain
from egolap.runs import settings
from egolap.runs.folder import RunFolder
from egolap.sim import tasks

ACTION_ONLY, REASONING = "action-only RL", "reasoning-sampled RL"
NEVER_REASONED = "action-only RL, no reasoning in pre-training"
DEFAULT, CONTROL = "default", "supervised, equal compute"
MEASURED_SAMPLES = 256  # from which the lengths of prompts and targets are estimated
log = logging.getLogger(__name__)


class RlArm(NamedTuple):
    config: GrpoConfig
    folder: str
    pretrained_to_reason: bool = True


def study(
    supervised: PretrainConfig,
    rl: GrpoConfig,
    out: files.PathLike,
    seeds: Sequence[int],
    observations: int,
    *,
    init: files.PathLike | None = None,
    sim: SimConfig | None = None,
    paper: Sequence[str] = (),
    control: Sequence[str] = (),
) -> dict[str, Any]:
    """Train every arm with every seed, and compare them. Running it again resumes it, and more seeds extend it.

    With `init`, nothing is pre-trained: all arms start from that checkpoint, which is then the baseline. `paper` and
    `control` are `KEY=VALUE` overrides for the paper's arms alone, and for the supervised control alone.
    """
    root, rl_arms = files.path(out), _rl_arms(rl, paper)
    _overridden(supervised, control, "control")  # these refuse now, and not after the training
    if sim:
        tasks.select(sim.tasks)
    if init:
        del rl_arms[NEVER_REASONED]
        dataset = _adaptation_data(supervised, init)
    else:
        demonstrations = supervised.simulated_episodes, supervised.simulated_tasks
        dataset = Mixture(supervised.data or simulated(root / "data", *demonstrations))
        check_rationales(dataset)

    arms: dict[str, list[RunFolder]] = {name: [] for name in (*rl_arms, CONTROL)}
    pretrained = []
    for seed in dict.fromkeys(seeds):
        folder, shared = root / f"seed-{seed}", {"seed": seed, "data": str(dataset.location)}
        recipe = supervised.model_copy(update=shared)
        start = init or _pretrain(recipe, folder, with_reasoning=True)
        for name, arm in rl_arms.items():
            log.info("seed %d: %s", seed, name)
            own_start = start if arm.pretrained_to_reason else _pretrain(recipe, folder, with_reasoning=False)
            grpo(arm.config.model_copy(update=shared), folder / arm.folder, own_start)
            arms[name].append(RunFolder(folder / arm.folder))
        log.info("seed %d: %s", seed, CONTROL)
        matched = arms[DEFAULT if DEFAULT in arms else ACTION_ONLY][-1]
        pretrain(_control(recipe, control, matched, dataset), folder / "control", start)
        arms[CONTROL].append(RunFolder(folder / "control"))
        if not init:
            pretrained.append(RunFolder(start))

    page, protocol = root / "comparison.html", Protocol(data=dataset.location, observations=observations, sim=sim)
    if init:
        return comparison.compare_arms(arms, page, protocol, start_of=arms[ACTION_ONLY][0])
    return comparison.compare_arms(arms | {comparison.START: pretrained}, page, protocol)


def check_rationales(dataset: Mixture) -> None:
    """Refuse data on which training with and without reasoning would be the same."""
    dataset.require_language("the study")
    if not any(sample.rationale for sample in calibration_samples(dataset.train)):
        raise UserError(
            f"{dataset.location} has no rationales, so the arms would not differ; add them with `egolap annotate`"
        )


def _rl_arms(rl: GrpoConfig, overrides: Sequence[str]) -> dict[str, RlArm]:
    """The paper's three arms, and `rl` itself if it would train other weights than they do."""
    unconstrained = rl.sampling.model_copy(update={"grammar": False})
    recipe = rl.model_copy(update={"sampling": unconstrained, "supervised": CoTrainingConfig(), "keep_best": False})
    action = _overridden(recipe, [*overrides, "sampling.mode=action"], "paper")
    reasoning = _overridden(recipe, [*overrides, "sampling.mode=reasoning"], "paper")
    arms = {
        ACTION_ONLY: RlArm(action, "rl-reasoning-action"),
        REASONING: RlArm(reasoning, "rl-reasoning-reasoning"),
        NEVER_REASONED: RlArm(action, "rl-plain-action", pretrained_to_reason=False),
    }
    changed = settings.changes(reasoning if rl.sampling.mode == "reasoning" else action, rl)
    if any(key == "steps" or not settings.within(key, rl.RESULT_NEUTRAL) for key in changed):
        arms[DEFAULT] = RlArm(rl, "rl-default")
    return arms


def _overridden[Config: JobConfig](config: Config, overrides: Sequence[str], source: str) -> Config:
    values = loading.override(config.model_dump(exclude_unset=True), overrides)
    return config.parse(values, source).with_provenance(config.provenance)


def _pretrain(config: PretrainConfig, folder: files.PathLike, with_reasoning: bool) -> files.PathLike:
    out = files.path(folder) / ("sft-reasoning" if with_reasoning else "sft-plain")
    pretrain(config if with_reasoning else config.model_copy(update={"reasoning_context": 0.0}), out)
    return out


def _adaptation_data(config: PretrainConfig, init: files.PathLike) -> Mixture:
    """The data to train on from `init`: the given one, or else that of its run."""
    origin = RunFolder.holding(manifest.find(init).folder)
    if origin and origin.info().config.get("reasoning_context") == 0:
        log.warning("%s was pre-trained without reasoning, so expect little of %s", init, REASONING)
    if config.data:
        return Mixture(config.data)
    if not origin:
        raise UserError(f"{init} is not part of a run, so its data is unknown; pass --data DIR")
    return origin.dataset()


def _control(recipe: PretrainConfig, overrides: Sequence[str], matched: RunFolder, dataset: Mixture) -> PretrainConfig:
    """Supervised training for as many FLOPs as the run `matched` took, on a new pass of the same schedule."""
    config, given = _overridden(recipe, overrides, "control"), flatten(loading.override({}, overrides))
    metadata = manifest.find(matched.path).metadata
    steps = config.steps
    if "steps" not in given:
        processor = metadata.processor(dataset, trained_on=True)
        per_step = _supervised_flops(metadata.model, config, _sample_size(processor, dataset, config))
        steps = max(2, round(_rl_flops(matched, metadata.model, processor, dataset) / per_step))
    schedule = {
        "warmup_steps": min(config.optimizer.warmup_steps, steps // 10),
        "decay_steps": steps if config.optimizer.decay_steps else 0,
    }
    schedule = {key: value for key, value in schedule.items() if f"optimizer.{key}" not in given}
    changes = {
        "steps": steps,
        "seed": (recipe.seed + 2**30) % 2**31,  # so that it does not replay pre-training's batches
        "optimizer": config.optimizer.parse(config.optimizer.model_dump() | schedule, "control.optimizer"),
        "model": metadata.model,  # the start need not have the config's dimensions
        "conventions": metadata.conventions,
    }
    return config.model_copy(update=changes)


def _rl_flops(run: RunFolder, model: ModelConfig, processor: Processor, dataset: Mixture) -> float:
    """Count a GRPO run's FLOPs: sampling, the reference, the updates, and the supervised term if it has one."""
    config, rows = GrpoConfig.model_validate(run.info().config), run.rows()
    groups, supervised = len(rows) * config.observations, config.supervised
    size = _sample_size(processor, dataset, supervised)
    phases = plan.grpo_flops(model, size._replace(text_tokens=sum(row["tokens"] for row in rows) / groups))
    total = groups * (phases["sample"] + phases["reference"] + config.update.passes * phases["learn"])
    if supervised.is_on:
        total += len(rows) * _supervised_flops(model, supervised, size, supervised.vision, supervised.reaches_trunk)
    return total


def _supervised_flops(
    model: ModelConfig,
    config: SupervisedConfig,
    size: plan.SampleSize,
    trains_vision: bool = True,
    trains_trunk: bool = True,
) -> float:
    """Count one supervised batch's FLOPs. A part that trains costs three forward passes, and a frozen part one."""
    vision, trunk = plan.vision_flops(model, size), plan.trunk_flops(model, size)
    expert = plan.expert_flops(model, size)
    flow_samples = config.flow_samples if config.flow_weight else 0
    sample = (3 if trains_vision else 1) * vision + (3 if trains_trunk else 1) * trunk + 3 * flow_samples * expert
    return config.batch_size * sample


def _sample_size(processor: Processor, dataset: Mixture, config: SupervisedConfig) -> plan.SampleSize:
    """The mean size of a training sample, with the text that the supervised loss of `config` reads."""
    prompts, texts = [], []
    for position in dataset.train.evenly_spaced(MEASURED_SAMPLES):
        sample = dataset.train[position]
        prompts.append(len(processor.prompt(processor.observation(sample))))
        action = processor.target(sample).action
        plain, reasoned = (len(processor.tokenizer.target(action, text)[0]) for text in ("", sample.rationale))
        texts.append(plain + config.reasoning_context * (reasoned - plain))
    text_tokens = float(np.mean(texts)) if config.text_weight else 0.0
    return plan.SampleSize(dataset.cameras, round(np.mean(prompts)), text_tokens)
