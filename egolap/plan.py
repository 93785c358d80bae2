"""`egolap plan`: what a job will need, from its settings alone. No weight is allocated."""

import math
from typing import Any, NamedTuple

from egolap.config.jobs import GrpoConfig, JobConfig, PretrainConfig
from egolap.config.model import CHUNK_STEPS, ModelConfig
from egolap.model import head, weights

GIB = 2**30
_BYTES = {"float32": 4, "bfloat16": 2}
_TRAINING_BYTES = 16  # master weight, gradient and two moments


class Shape(NamedTuple):
    """One observation, and all the text that goes with it."""

    cameras: int
    prompt_tokens: int
    text_tokens: float


def vision_flops(model: ModelConfig, shape: Shape) -> float:
    vision = model.vision
    layer = 2 * (4 * vision.width**2 + 2 * vision.width * vision.mlp_width) + 4 * vision.width * vision.patches
    ends = 2 * vision.width * (3 * vision.patch_size**2 + model.trunk.width)
    return shape.cameras * vision.patches * (vision.layers * layer + ends)


def trunk_flops(model: ModelConfig, shape: Shape) -> float:
    """One forward pass over the prefix and the text. Attention among text tokens is small, and left out."""
    trunk, prefix = model.trunk, _prefix_tokens(model, shape)
    layer, last = _layer_flops(model, trunk.width, trunk.mlp_width, prefix), 4 * trunk.width * _kv_width(model)
    text = shape.text_tokens * (trunk.layers * layer + 2 * trunk.width * trunk.vocabulary)
    return prefix * ((trunk.layers - 1) * layer + last) + text


def grpo_flops(model: ModelConfig, shape: Shape) -> dict[str, float]:
    """For one group, with the prefix shared and no other token."""
    forward = trunk_flops(model, shape)
    return {"sample": vision_flops(model, shape) + forward, "reference": forward, "learn": 3 * forward}


def _layer_flops(model: ModelConfig, width: int, mlp_width: int, keys: int) -> float:
    queries = model.trunk.heads * model.trunk.head_size
    return 2 * width * (2 * queries + 2 * _kv_width(model) + 3 * mlp_width) + 4 * queries * keys


def _kv_width(model: ModelConfig) -> int:
    return model.trunk.kv_heads * model.trunk.head_size


def _prefix_tokens(model: ModelConfig, shape: Shape) -> int:
    return shape.cameras * model.vision.patches + shape.prompt_tokens


def pretrain_flops(model: ModelConfig, shape: Shape) -> float:
    """For one sample, forward and backward."""
    layer = _layer_flops(model, model.expert.width, model.expert.mlp_width, _prefix_tokens(model, shape) + CHUNK_STEPS)
    return 3 * (vision_flops(model, shape) + trunk_flops(model, shape) + CHUNK_STEPS * model.trunk.layers * layer)


def plan_grpo(config: GrpoConfig, model: ModelConfig, shape: Shape, sampler_speed: float = 1.0) -> dict[str, Any]:
    """`shape` has one completion's tokens. `sampler_speed` is a sampler device's FLOP/s over a learner device's."""
    group, size = config.sampling.group_size, _BYTES[config.precision]
    layout, trained = weights.layout(model), weights.count(weights.trained_by_grpo(model, config.lora.rank))
    trunk = weights.count(weights.trained_by_grpo(model, 0))
    frozen = weights.count(layout) - (0 if config.lora.rank else trunk)
    flops = grpo_flops(model, shape._replace(text_tokens=group * shape.text_tokens))
    flops["learn"] *= config.update.passes

    prefix, limit = _prefix_tokens(model, shape), config.sampling.limit
    chunk = max(limit, config.update.chunk_tokens)
    logits = _logit_bytes(model, chunk)
    activations = config.update.batch * (_trunk_bytes(config, model, prefix + chunk, prefix) + logits)
    state = (_TRAINING_BYTES + size) * trained + (4 + size * bool(config.lora.rank)) * frozen
    cache = 2 * size * model.trunk.layers * _kv_width(model) * (prefix + group * limit)
    scoring = (
        _token_bytes(config, model.trunk.width, model.trunk.mlp_width, model.trunk.heads * prefix) * prefix + logits
    )
    sampler = size * (weights.count(layout) + 2 * trained) + config.sampling.batch * (cache + scoring)

    busy_learners = min(config.learner.mesh_size, config.observations // config.update.minibatches)
    sampler_devices = (flops["sample"] + flops["reference"]) / flops["learn"] * busy_learners / sampler_speed
    return {
        "parameters": weights.count(layout),
        "trained_parameters": trained,
        "learner_gib_per_device": _per_device(config, model, state, activations) / GIB,
        "sampler_gib_per_device": sampler / GIB,
        **{f"{phase}_tflop_per_step": value * config.observations / 1e12 for phase, value in flops.items()},
        "full_sync_bytes": size * trained,
        "checkpoint_gib": (4 * weights.count(layout) + (8 + size * config.fleet.staleness) * trained) / GIB,
        "actors_to_keep_learner_busy": math.ceil(sampler_devices / config.sampler.devices),
        "most_useful_actors": math.ceil(config.observations / config.unit_size) * (1 + config.fleet.staleness),
    }


def plan_pretraining(config: PretrainConfig, model: ModelConfig, shape: Shape) -> dict[str, Any]:
    count, vision, size = weights.count(weights.layout(model)), model.vision, _BYTES[config.precision]
    prefix, patches = _prefix_tokens(model, shape), shape.cameras * vision.patches
    seeing = _token_bytes(config, vision.width, vision.mlp_width, vision.heads * vision.patches)
    sample = (
        _trunk_bytes(config, model, prefix + shape.text_tokens + CHUNK_STEPS, prefix)
        + patches * vision.layers * (size * vision.width if config.learner.remat else seeing)
        + _logit_bytes(model, shape.text_tokens)
    )
    samples = config.batch_size // config.microbatches // config.learner.mesh_size
    state = (_TRAINING_BYTES + 4 + size) * count  # with the average
    return {
        "parameters": count,
        "learner_gib_per_device": _per_device(config, model, state, samples * sample) / GIB,
        "tflop_per_step": config.batch_size * pretrain_flops(model, shape) / 1e12,
        "checkpoint_gib": 16 * count / GIB,
    }


def _per_device(config: JobConfig, model: ModelConfig, state: float, activations: float) -> float:
    """A split tensor is whole while in use, and so is its gradient. The largest is the embedding table."""
    split = config.learner.fsdp or config.learner.mesh_size
    gathered = (_BYTES[config.precision] + 4) * model.trunk.vocabulary * model.trunk.width if split > 1 else 0
    return state / split + gathered + activations


def _trunk_bytes(config: JobConfig, model: ModelConfig, tokens: float, keys: int) -> float:
    """What the backward pass keeps: every block's insides, or with remat their inputs and one block twice over."""
    trunk = model.trunk
    block = _token_bytes(config, trunk.width, trunk.mlp_width, trunk.heads * keys)
    if config.learner.remat:
        return tokens * (trunk.layers * _BYTES[config.precision] * (trunk.width + 2 * _kv_width(model)) + 2 * block)
    return tokens * trunk.layers * block


def _logit_bytes(model: ModelConfig, tokens: float) -> float:
    return 2 * 4 * tokens * min(model.trunk.vocabulary, head.BLOCK_ROWS)


def _token_bytes(config: JobConfig, width: int, mlp_width: int, attention_scores: int) -> float:
    return _BYTES[config.precision] * (8 * width + 5 * mlp_width) + 4 * attention_scores
