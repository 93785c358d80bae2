"""`egolap plan`: what a job will need, from its settings alone. No weight is allocated."""

import math
from typing import Any, NamedTuple

from egolap.config.grpo import LoraConfig
from egolap.config.jobs import GrpoConfig, JobConfig, PretrainConfig
from egolap.config.model import CHUNK_STEPS, ModelConfig
from egolap.config.supervised import SupervisedConfig
from egolap.model import head, weights

GIB = 2**30
_BYTES = {"float32": 4, "bfloat16": 2}
_TRAINING_BYTES = 16  # master weight, gradient and two moments


class SampleSize(NamedTuple):
    """The size of one observation, and of all the text that goes with it."""

    cameras: int
    prompt_tokens: int
    text_tokens: float


def vision_flops(model: ModelConfig, shape: SampleSize) -> float:
    """Counts the FLOPs of the vision encoder's forward pass."""
    vision = model.vision
    layer = 2 * (4 * vision.width**2 + 2 * vision.width * vision.mlp_width) + 4 * vision.width * vision.patches
    projections = 2 * vision.width * (3 * vision.patch_size**2 + model.trunk.width)
    return shape.cameras * vision.patches * (vision.layers * layer + projections)


def trunk_flops(model: ModelConfig, shape: SampleSize) -> float:
    """Counts the FLOPs of a forward pass over prefix and text. Attention among text tokens is small, and left out."""
    trunk = model.trunk
    prefix = _prefix_tokens(model, shape)
    layer = _layer_flops(model, trunk.width, trunk.mlp_width, prefix)
    last = 4 * trunk.width * _kv_width(model)  # of the prefix's last layer, only keys and values are needed
    text = shape.text_tokens * (trunk.layers * layer + 2 * trunk.width * trunk.vocabulary)
    return prefix * ((trunk.layers - 1) * layer + last) + text


def grpo_flops(model: ModelConfig, shape: SampleSize) -> dict[str, float]:
    """Counts each phase's FLOPs for one group, with the prefix computed once and no text deduplicated."""
    forward = trunk_flops(model, shape)
    return {"sample": vision_flops(model, shape) + forward, "reference": forward, "learn": 3 * forward}


def _layer_flops(model: ModelConfig, width: int, mlp_width: int, keys: int) -> float:
    """Counts one token's FLOPs in a block, where it attends to `keys` tokens."""
    queries = model.trunk.heads * model.trunk.head_size
    return 2 * width * (2 * queries + 2 * _kv_width(model) + 3 * mlp_width) + 4 * queries * keys


def _kv_width(model: ModelConfig) -> int:
    return model.trunk.kv_heads * model.trunk.head_size


def _prefix_tokens(model: ModelConfig, shape: SampleSize) -> int:
    return model.vision.tokens(shape.cameras) + shape.prompt_tokens


def expert_flops(model: ModelConfig, shape: SampleSize) -> float:
    """Counts the FLOPs of the action expert's forward pass over one chunk."""
    keys = _prefix_tokens(model, shape) + CHUNK_STEPS
    return CHUNK_STEPS * model.trunk.layers * _layer_flops(model, model.expert.width, model.expert.mlp_width, keys)


def pretrain_flops(config: PretrainConfig, model: ModelConfig, shape: SampleSize) -> float:
    """Counts the FLOPs of one sample's forward and backward pass. Cached features count as computed already."""
    vision, trunk, expert = (flops(model, shape) for flops in (vision_flops, trunk_flops, expert_flops))
    vision_passes = 0 if config.feature_cache_gib else 1 if config.freeze_vision else 3
    return vision_passes * vision + _passes(config.lora) * trunk + 3 * expert


def _passes(lora: LoraConfig) -> int:
    """A training step's cost in forward passes. Frozen matrices need no gradient of their own."""
    return 2 if lora.rank else 3


def plan_grpo(config: GrpoConfig, model: ModelConfig, shape: SampleSize, sampler_speed: float = 1.0) -> dict[str, Any]:
    """Estimates a GRPO job's memory, compute, traffic and number of actors.

    `shape` has one completion's tokens. `sampler_speed` is a sampler device's FLOP/s over a learner device's.
    """
    itemsize, supervised = _BYTES[config.precision], config.supervised
    specs = weights.parameter_specs(model)
    cotrained = [
        part for part, trains in {"expert": supervised.flow_weight, "vision": supervised.vision}.items() if trains
    ]
    trained_specs = weights.trained_by_grpo(model, config.lora.rank) | weights.part(model, *cotrained)
    trained = weights.count(trained_specs)
    flops = grpo_flops(model, shape._replace(text_tokens=config.sampling.group_size * shape.text_tokens))
    flops["learn"] *= config.update.passes * _passes(config.lora) / 3

    prefix = _prefix_tokens(model, shape)
    chunk = max(config.sampling.limit, config.update.chunk_tokens)
    logits = _logit_bytes(model, chunk)
    activations = config.update.batch * (_trunk_bytes(config, model, prefix + chunk, prefix) + logits)
    if supervised.is_on:
        activations = max(activations, _supervised_bytes(config, supervised, model, shape, supervised.vision))
    used = specs if supervised.is_on else weights.part(model, "trunk")
    frozen = weights.count(used | trained_specs) - trained
    learner = _per_device(config, model, (_TRAINING_BYTES + itemsize) * trained + itemsize * frozen, activations)

    cached_tokens = prefix + config.sampling.group_size * config.sampling.limit
    cache = 2 * itemsize * model.trunk.layers * _kv_width(model) * cached_tokens
    per_token = _token_bytes(config, model.trunk.width, model.trunk.mlp_width, model.trunk.heads * prefix)
    sampler = itemsize * weights.count(specs) + config.sampling.batch * (cache + per_token * prefix + logits)
    received = 2 * itemsize * trained  # the latest weights, and those that they replace

    request_size = config.sampling.batch * config.sampler.devices
    busy_learners = min(config.learner.mesh_size, config.observations // config.update.minibatches)
    sampler_devices = (flops["sample"] + flops["reference"]) / flops["learn"] * busy_learners / sampler_speed
    return {
        "parameters": weights.count(specs),
        "trained_parameters": trained,
        "learner_gib_per_device": learner / GIB,
        "sampler_gib_per_device": (sampler + (received if config.fleet.actors else 0)) / GIB,
        **({} if config.fleet.actors else {"shared_gib_per_device": (learner + sampler) / GIB}),
        **{f"{phase}_tflop_per_step": value * config.observations / 1e12 for phase, value in flops.items()},
        "full_sync_bytes": itemsize * trained,
        "checkpoint_gib": (4 * weights.count(specs) + (8 + itemsize * config.fleet.staleness) * trained) / GIB,
        "actors_to_keep_learner_busy": math.ceil(sampler_devices / config.sampler.devices),
        "most_useful_actors": math.ceil(config.observations / request_size) * (1 + config.fleet.staleness),
    }


def plan_pretraining(config: PretrainConfig, model: ModelConfig, shape: SampleSize) -> dict[str, Any]:
    """Estimates a pre-training job's memory, compute and checkpoint size."""
    specs = weights.parameter_specs(model)
    trained_specs = weights.trained_by_pretraining(model, config.lora.rank, config.freeze_vision)
    trained = weights.count(trained_specs)
    frozen = weights.count(specs | trained_specs) - trained
    itemsize = _BYTES[config.precision]
    state = (_TRAINING_BYTES + 4 + itemsize) * trained + itemsize * frozen  # with the average
    activations = _supervised_bytes(config, config, model, shape, not config.freeze_vision)
    return {
        "parameters": weights.count(specs),
        "trained_parameters": trained,
        "learner_gib_per_device": _per_device(config, model, state, activations) / GIB,
        "tflop_per_step": config.batch_size * pretrain_flops(config, model, shape) / 1e12,
        "checkpoint_gib": (4 * weights.count(specs) + 12 * trained) / GIB,
    }


def _supervised_bytes(
    config: JobConfig, batch: SupervisedConfig, model: ModelConfig, shape: SampleSize, trains_vision: bool
) -> float:
    """Counts the activations of one microbatch of demonstrations. A frozen encoder keeps none for a backward pass."""
    vision, prefix = model.vision, _prefix_tokens(model, shape)
    per_patch = _token_bytes(config, vision.width, vision.mlp_width, vision.heads * vision.patches)
    if trains_vision:
        per_patch = vision.layers * (_BYTES[config.precision] * vision.width if config.learner.remat else per_patch)
    sample = (
        _trunk_bytes(config, model, prefix + shape.text_tokens + CHUNK_STEPS, prefix)
        + shape.cameras * vision.patches * per_patch
        + _logit_bytes(model, shape.text_tokens)
    )
    return batch.batch_size // batch.microbatches // config.learner.mesh_size * sample


def _per_device(config: JobConfig, model: ModelConfig, state: float, activations: float) -> float:
    """Adds up a device's bytes. A sharded tensor and its gradient are gathered in use; the embedding is the largest."""
    shards = config.learner.fsdp or config.learner.mesh_size
    gathered = (_BYTES[config.precision] + 4) * model.trunk.vocabulary * model.trunk.width if shards > 1 else 0
    return state / shards + gathered + activations


def _trunk_bytes(config: JobConfig, model: ModelConfig, tokens: float, keys: int) -> float:
    """Counts what the backward pass keeps: every block's activations, or with remat their inputs and two blocks'."""
    trunk = model.trunk
    block = _token_bytes(config, trunk.width, trunk.mlp_width, trunk.heads * keys)
    if config.learner.remat:
        return tokens * (trunk.layers * _BYTES[config.precision] * (trunk.width + 2 * _kv_width(model)) + 2 * block)
    return tokens * trunk.layers * block


def _logit_bytes(model: ModelConfig, tokens: float) -> float:
    return 2 * 4 * tokens * min(model.trunk.vocabulary, head.BLOCK_ROWS)


def _token_bytes(config: JobConfig, width: int, mlp_width: int, attention_scores: int) -> float:
    """Counts the bytes of one token's activations in one block."""
    return _BYTES[config.precision] * (8 * width + 5 * mlp_width) + 4 * attention_scores
