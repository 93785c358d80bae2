"""Every weight's name, shape and initial value. Kernels are (in, out). This needs no JAX and no device."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from egolap.config.model import STATE_SIZE, STEM_SIZE, ModelConfig, TrunkConfig, VisionConfig

HostWeights = dict[str, np.ndarray]
KEYPOINT_MOMENTS = 6
MAX_CAMERAS = 3


class ParameterSpec(NamedTuple):
    """A weight's shape, and the normal distribution from which it is initialised."""

    shape: tuple[int, ...]
    std: float = 0.0
    mean: float = 0.0


def parameter_specs(config: ModelConfig) -> dict[str, ParameterSpec]:
    """Lists every weight of the model by name."""
    return _vision(config.vision, config.trunk.width) | _keypoints(config) | _trunk(config.trunk) | _expert(config)


def part(config: ModelConfig, *names: str) -> dict[str, ParameterSpec]:
    """Lists the weights of some of `vision`, `trunk` and `expert`."""
    return {name: tensor for name, tensor in parameter_specs(config).items() if name.split(".")[0] in names}


def trained_by_grpo(config: ModelConfig, lora_rank: int) -> dict[str, ParameterSpec]:
    """Lists what GRPO trains: the trunk with its embeddings, or LoRA pairs for its kernels that start as zero."""
    if not lora_rank:
        return _trunk(config.trunk)
    adapters = {}
    for name, tensor in _trunk(config.trunk).items():
        if name.endswith(".kernel"):
            rows, columns = tensor.shape
            adapters[name.replace(".kernel", ".lora_a")] = ParameterSpec((rows, lora_rank), tensor.std)
            adapters[name.replace(".kernel", ".lora_b")] = ParameterSpec((lora_rank, columns))
    return adapters


def trained_by_pretraining(config: ModelConfig, lora_rank: int, freeze_vision: bool) -> dict[str, ParameterSpec]:
    """Lists what pre-training trains. The state token's layer is no part of the encoder, and is never frozen."""
    frozen = encoder(config) if freeze_vision else {}
    vision = {name: tensor for name, tensor in part(config, "vision").items() if name not in frozen}
    return vision | trained_by_grpo(config, lora_rank) | _expert(config)


def encoder(config: ModelConfig) -> dict[str, ParameterSpec]:
    """Lists the weights that turn images into features."""
    return {name: tensor for name, tensor in part(config, "vision").items() if not name.startswith("vision.state.")}


def is_adapter(name: str) -> bool:
    """Whether a weight is one of a LoRA pair."""
    return ".lora_" in name


def merge_adapters(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Folds each LoRA pair into its kernel, W ← W + AB, which leaves the model's outputs as they are."""
    merged = {name: tensor for name, tensor in weights.items() if not is_adapter(name)}
    adapted = [name.removesuffix(".lora_a") for name in weights if name.endswith(".lora_a")]
    for name in adapted:
        merged[f"{name}.kernel"] = weights[f"{name}.kernel"] + weights[f"{name}.lora_a"] @ weights[f"{name}.lora_b"]
    return merged


def count(tensors: Mapping[str, ParameterSpec]) -> int:
    """Counts the parameters."""
    return sum(math.prod(tensor.shape) for tensor in tensors.values())


def initialise(tensors: Mapping[str, ParameterSpec], seed: int) -> HostWeights:
    """Draws initial float32 weights."""
    rng = np.random.default_rng(seed)
    return {name: mean + std * rng.standard_normal(shape, np.float32) for name, (shape, std, mean) in tensors.items()}


def from_scratch(config: ModelConfig, numbers: Mapping[int, float], seed: int) -> HostWeights:
    """Draws initial weights for a model with little data to learn from. `numbers` maps token ids to their values."""
    weights = initialise(parameter_specs(config), seed)
    rng = np.random.default_rng([seed, 1])
    width = config.trunk.width
    # Numbers lie on a smooth curve about a centre of their own, so 41 is between 40 and 42, and none is near a word.
    angles = 2 * np.pi * np.array(list(numbers.values()))[:, None] / np.geomspace(12, 1024, width)
    curve = 2**0.5 * np.cos(angles + rng.uniform(0, 2 * np.pi, width))
    weights["trunk.embedding"][list(numbers)] = (curve + 0.7 * rng.standard_normal(width)) * width**-0.5
    # With equal gains, a head that is the embedding table starts out sure that each token repeats itself.
    weights["trunk.norm"][:] = rng.choice([-1.5, 1.5], width) - config.trunk.norm_offset
    if config.vision.keypoints:  # the first eight look for the corners of the colour cube
        weights["vision.colours"][:8] = list(itertools.product((-1, 1), repeat=3))[: config.vision.keypoints]
    return weights


def dense(name: str, rows: int, columns: int, bias: bool = False, gain: float = 1.0) -> dict[str, ParameterSpec]:
    """Lists a dense layer's weights. The kernel starts with a standard deviation of gain / √rows."""
    tensors = {f"{name}.kernel": ParameterSpec((rows, columns), gain * rows**-0.5)}
    if bias:
        tensors[f"{name}.bias"] = ParameterSpec((columns,))
    return tensors


def _vision(config: VisionConfig, out_width: int) -> dict[str, ParameterSpec]:
    width = config.width
    if config.stem_width:
        tensors = dense("vision.patch", config.stem_width * (config.patch_size // STEM_SIZE) ** 2, width, bias=True)
        tensors |= dense("vision.stem", 3 * STEM_SIZE**2, config.stem_width, bias=True)
    else:
        tensors = dense("vision.patch", 3 * config.patch_size**2, width, bias=True)
    tensors["vision.position"] = ParameterSpec((config.patches, width), width**-0.5)
    if config.state_token:
        tensors["vision.state.kernel"] = ParameterSpec((STATE_SIZE, out_width), 0.5)
        tensors["vision.state.bias"] = ParameterSpec((out_width,), 0.5)
    norms = ["vision.norm"]
    for block in (f"vision.{layer}" for layer in range(config.layers)):
        norms += [f"{block}.attention_norm", f"{block}.mlp_norm"]
        for name in "qkvo":
            tensors |= dense(f"{block}.{name}", width, width, bias=True)
        tensors |= dense(f"{block}.up", width, config.mlp_width, bias=True)
        tensors |= dense(f"{block}.down", config.mlp_width, width, bias=True)
    for norm in norms:
        tensors |= {f"{norm}.scale": ParameterSpec((width,), mean=1.0), f"{norm}.bias": ParameterSpec((width,))}
    return tensors | dense("vision.projector", width * config.pixel_shuffle**2, out_width, config.projector_bias)


def _keypoints(config: ModelConfig) -> dict[str, ParameterSpec]:
    count, width = config.vision.keypoints, config.vision.width
    if not count:
        return {}
    return dense("vision.keypoints", KEYPOINT_MOMENTS, width) | {
        "vision.colours": ParameterSpec((count, 3), 1.0),
        "vision.word_mixing": ParameterSpec((config.trunk.vocabulary, 2, count, count)),
        "vision.keypoint_position": ParameterSpec((count, width), 0.7),
        "vision.camera": ParameterSpec((MAX_CAMERAS, width), 0.5),
    }


def _block(name: str, trunk: TrunkConfig, width: int, mlp_width: int) -> dict[str, ParameterSpec]:
    queries, keys = trunk.heads * trunk.head_size, trunk.kv_heads * trunk.head_size
    tensors = dense(f"{name}.o", queries, width) | dense(f"{name}.down", mlp_width, width)
    for part, columns in {"q": queries, "k": keys, "v": keys, "gate": mlp_width, "up": mlp_width}.items():
        tensors |= dense(f"{name}.{part}", width, columns)
    return tensors


def _trunk(config: TrunkConfig) -> dict[str, ParameterSpec]:
    table = ParameterSpec((config.vocabulary, config.width), config.width**-0.5)
    norm = ParameterSpec((config.width,), mean=1 - config.norm_offset)
    tensors = {"trunk.embedding": table, "trunk.norm": norm}
    for block in (f"trunk.{layer}" for layer in range(config.layers)):
        tensors |= _block(block, config, config.width, config.mlp_width)
        tensors |= {f"{block}.attention_norm": norm, f"{block}.mlp_norm": norm}
    return tensors if config.tied_head else tensors | {"trunk.head": table}


def _expert(config: ModelConfig) -> dict[str, ParameterSpec]:
    width, size = config.expert.width, config.expert.size
    tensors = dense("expert.in", size, width, bias=True) | dense("expert.out", width, size, bias=True)
    tensors |= dense("expert.time_in", width, width, bias=True) | dense("expert.time_out", width, width, bias=True)
    norms = ["expert.norm"]
    for block in (f"expert.{layer}" for layer in range(config.trunk.layers)):
        tensors |= _block(block, config.trunk, width, config.expert.mlp_width)
        norms += [f"{block}.attention_norm", f"{block}.mlp_norm"]
    for norm in norms:  # zero gates: each block starts as the identity
        tensors |= dense(norm, width, 3 * width, bias=True, gain=0.0)
    return tensors
