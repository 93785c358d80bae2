"""`egolap plan`: what a job will need, from its settings alone. No weight is allocated."""

import math
from typing import Any, NamedTuple

from egolap.config.jobs import GrpoConfig, JobConfig, PretrainConfig
from egolap.config.model import CHUNK_STEPS, ModelConfig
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
    """Counts one token's FLOPs in a Gemma block, where it attends to `keys` tokens."""
    queries = model.trunk.heads * model.trunk.head_size
    return 2 * width * (2 * queries + 2 * _kv_width(model) + 3 * mlp_width) + 4 * queries * keys


def _kv_width(model: ModelConfig) -> int:
    return model.trunk.kv_heads * model.trunk.head_size


def _prefix_tokens(model: ModelConfig, shape: SampleSize) -> int:
    return model.vision.tokens(shape.cameras) + shape.prompt_tokens


def pretrain_flops(model: ModelConfig, shape: SampleSize) -> float:
    """Counts the FLOPs of one sample's forward and backward pass."""
    keys = _prefix_tokens(model, shape) + CHUNK_STEPS
    expert = CHUNK_STEPS * model.trunk.layers * _layer_flops(model, model.expert.width, model.expert.mlp_width, keys)
    return 3 * (vision_flops(model, shape) + trunk_flops(model, shape) + expert)


def plan_grpo(config: GrpoConfig, model: ModelConfig, shape: SampleSize, sampler_speed: float = 1.0) -> dict[str, Any]:
    """Estimates a GRPO job's memory, compute, traffic and number of actors.

    `shape` has one completion's tokens. `sampler_speed` is a sampler device's FLOP/s over a learner device's.
    """
    group = config.sampling.group_size
    itemsize = _BYTES[config.precision]
    specs = weights.parameter_specs(model)
    trained = weights.count(weights.trained_by_grpo(model, config.lora.rank))
    trunk = weights.count(weights.trained_by_grpo(model, 0))
    frozen = weights.count(specs) - (0 if config.lora.rank else trunk)
    flops = grpo_flops(model, shape._replace(text_tokens=group * shape.text_tokens))
    flops["learn"] *= config.update.passes

    prefix = _prefix_tokens(model, shape)
    max_tokens = config.sampling.limit
    chunk = max(max_tokens, config.update.chunk_tokens)
    logits = _logit_bytes(model, chunk)
    activations = config.update.batch * (_trunk_bytes(config, model, prefix + chunk, prefix) + logits)
    frozen_bytes = 4 + itemsize if config.lora.rank else 4  # LoRA computes with a copy in the job's precision
    state = (_TRAINING_BYTES + itemsize) * trained + frozen_bytes * frozen
    cache = 2 * itemsize * model.trunk.layers * _kv_width(model) * (prefix + group * max_tokens)
    per_token = _token_bytes(config, model.trunk.width, model.trunk.mlp_width, model.trunk.heads * prefix)
    scoring = per_token * prefix + logits
    sampler = itemsize * (weights.count(specs) + 2 * trained) + config.sampling.batch * (cache + scoring)

    request_size = config.sampling.batch * config.sampler.devices
    busy_learners = min(config.learner.mesh_size, config.observations // config.update.minibatches)
    sampler_devices = (flops["sample"] + flops["reference"]) / flops["learn"] * busy_learners / sampler_speed
    return {
        "parameters": weights.count(specs),
        "trained_parameters": trained,
        "learner_gib_per_device": _per_device(config, model, state, activations) / GIB,
        "sampler_gib_per_device": sampler / GIB,
        **{f"{phase}_tflop_per_step": value * config.observations / 1e12 for phase, value in flops.items()},
        "full_sync_bytes": itemsize * trained,
        "checkpoint_gib": (4 * weights.count(specs) + (8 + itemsize * config.fleet.staleness) * trained) / GIB,
        "actors_to_keep_learner_busy": math.ceil(sampler_devices / config.sampler.devices),
        "most_useful_actors": math.ceil(config.observations / request_size) * (1 + config.fleet.staleness),
    }


def plan_pretraining(config: PretrainConfig, model: ModelConfig, shape: SampleSize) -> dict[str, Any]:
    """Estimates a pre-training job's memory, compute and checkpoint size."""
    count = weights.count(weights.parameter_specs(model))
    vision = model.vision
    itemsize = _BYTES[config.precision]
    prefix = _prefix_tokens(model, shape)
    patches = shape.cameras * vision.patches
    per_patch = _token_bytes(config, vision.width, vision.mlp_width, vision.heads * vision.patches)
    sample = (
        _trunk_bytes(config, model, prefix + shape.text_tokens + CHUNK_STEPS, prefix)
        + patches * vision.layers * (itemsize * vision.width if config.learner.remat else per_patch)
        + _logit_bytes(model, shape.text_tokens)
    )
    samples = config.batch_size // config.microbatches // config.learner.mesh_size
    state = (_TRAINING_BYTES + 4 + itemsize) * count  # with the average
    return {
        "parameters": count,
        "learner_gib_per_device": _per_device(config, model, state, samples * sample) / GIB,
        "tflop_per_step": config.batch_size * pretrain_flops(model, shape) / 1e12,
        "checkpoint_gib": 16 * count / GIB,
    }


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
