"""Where each weight lies in openpi's parameter tree, which stacks layers and gives heads an axis."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import einops
import numpy as np

from egolap.config.model import ModelConfig

LLM = "PaliGemma/llm"
IMG = "PaliGemma/img"
BLOCK = f"{IMG}/Transformer/encoderblock"
ATTENTION = f"{BLOCK}/MultiHeadDotProductAttention_0"


class Leaf(NamedTuple):
    """One of openpi's arrays. The einops `pattern` turns it into a stack of egolap's tensors `names`."""

    names: Sequence[str]
    pattern: str
    axes: dict[str, int]

    def split(self, array: np.ndarray) -> np.ndarray:
        """Rearranges openpi's array into a stack of egolap's tensors."""
        return einops.rearrange(array, self.pattern)

    def join(self, stack: np.ndarray) -> np.ndarray:
        """Rearranges a stack of egolap's tensors into openpi's array."""
        theirs, ours = self.pattern.split("->")
        return einops.rearrange(stack, f"{ours} -> {theirs}", **self.axes)

    def shape(self, each: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of openpi's array, given that of each of egolap's tensors."""
        return self.join(np.broadcast_to(False, (len(self.names), *each))).shape


def leaves(model: ModelConfig) -> dict[str, Leaf]:
    """Maps each path in openpi's parameter tree to the egolap tensors that it holds."""
    layers = model.trunk.layers
    found = _vision(model) | _gemma(model, "trunk", "")
    found[f"{LLM}/embedder/input_embedding"] = _single("trunk.embedding")
    found[f"{LLM}/final_norm/scale"] = _single("trunk.norm")
    norms = {"pre_attention_norm": "attention_norm", "pre_ffw_norm": "mlp_norm"}
    for theirs, ours in norms.items():
        found[f"{LLM}/layers/{theirs}/scale"] = _stacked("trunk", layers, [ours])
    expert_linears = {
        "action_in_proj": "in",
        "action_out_proj": "out",
        "time_mlp_in": "time_in",
        "time_mlp_out": "time_out",
        f"{LLM}/final_norm_1/Dense_0": "norm",
    }
    for leaf in ("kernel", "bias"):
        for theirs, ours in expert_linears.items():
            found[f"{theirs}/{leaf}"] = _single(f"expert.{ours}.{leaf}")
        for theirs, ours in norms.items():
            found[f"{LLM}/layers/{theirs}_1/Dense_0/{leaf}"] = _stacked("expert", layers, [f"{ours}.{leaf}"])
    return found | _gemma(model, "expert", "_1")


def sizes(shapes: dict[str, tuple[int, ...]]) -> dict[str, dict[str, int]]:
    """Infers the model's dimensions, which openpi does not store, from its arrays' shapes."""
    layers, heads, width, head_size = shapes[f"{LLM}/layers/attn/q_einsum/w"]
    depth, vision_width, vision_heads, _ = shapes[f"{ATTENTION}/key/kernel"]
    patch = shapes[f"{IMG}/embedding/kernel"][0]
    action_size, expert_width = shapes["action_in_proj/kernel"]
    return {
        "trunk": {
            "layers": layers,
            "heads": heads,
            "width": width,
            "head_size": head_size,
            "kv_heads": shapes[f"{LLM}/layers/attn/kv_einsum/w"][2],
            "mlp_width": shapes[f"{LLM}/layers/mlp/linear"][1],
            "vocabulary": shapes[f"{LLM}/embedder/input_embedding"][0],
        },
        "vision": {
            "layers": depth,
            "heads": vision_heads,
            "width": vision_width,
            "patch_size": patch,
            "mlp_width": shapes[f"{BLOCK}/MlpBlock_0/Dense_0/bias"][1],
            "image_size": patch * math.isqrt(shapes[f"{IMG}/pos_embedding"][1]),
        },
        "expert": {"size": action_size, "width": expert_width, "mlp_width": shapes[f"{LLM}/layers/mlp_1/linear"][1]},
    }


def _single(name: str, pattern: str = "... -> 1 ...", **axes: int) -> Leaf:
    return Leaf([name], pattern, axes)


def _stacked(tower: str, layers: int, parts: Sequence[str], pattern: str = "l ... -> l ...", **axes: int) -> Leaf:
    return Leaf([f"{tower}.{layer}.{part}" for layer in range(layers) for part in parts], pattern, axes)


def _gemma(model: ModelConfig, tower: str, suffix: str) -> dict[str, Leaf]:
    def stacked(parts: str, pattern: str, **axes: int) -> Leaf:
        return _stacked(tower, model.trunk.layers, [f"{part}.kernel" for part in parts.split()], pattern, **axes)

    size = model.trunk.head_size
    attention = f"{LLM}/layers/attn"
    mlp = f"{LLM}/layers/mlp{suffix}"
    return {
        f"{attention}/q_einsum{suffix}/w": stacked("q", "l h d f -> l d (h f)", f=size),
        f"{attention}/kv_einsum{suffix}/w": stacked("k v", "l two h d f -> (l two) d (h f)", two=2, f=size),
        f"{attention}/attn_vec_einsum{suffix}/w": stacked("o", "l h f d -> l (h f) d", f=size),
        f"{mlp}/gating_einsum": stacked("gate up", "l two d m -> (l two) d m", two=2),
        f"{mlp}/linear": stacked("down", "l m d -> l m d"),
    }


def _vision(model: ModelConfig) -> dict[str, Leaf]:
    def stacked(part: str, pattern: str = "l ... -> l ...", **axes: int) -> Leaf:
        return _stacked("vision", model.vision.layers, [part], pattern, **axes)

    heads, patch = model.vision.heads, model.vision.patch_size
    found = {
        f"{IMG}/embedding/kernel": _single("vision.patch.kernel", "y x rgb d -> 1 (y x rgb) d", y=patch, x=patch),
        f"{IMG}/embedding/bias": _single("vision.patch.bias"),
        f"{IMG}/pos_embedding": _single("vision.position", "1 n d -> 1 n d"),
        f"{ATTENTION}/out/kernel": stacked("o.kernel", "l h f d -> l (h f) d", h=heads),
        f"{ATTENTION}/out/bias": stacked("o.bias"),
    }
    for theirs in ("query", "key", "value"):
        found[f"{ATTENTION}/{theirs}/kernel"] = stacked(f"{theirs[0]}.kernel", "l d h f -> l d (h f)", h=heads)
        found[f"{ATTENTION}/{theirs}/bias"] = stacked(f"{theirs[0]}.bias", "l h f -> l (h f)", h=heads)
    for leaf in ("kernel", "bias"):
        found[f"{IMG}/head/{leaf}"] = _single(f"vision.projector.{leaf}")
        found[f"{BLOCK}/MlpBlock_0/Dense_0/{leaf}"] = stacked(f"up.{leaf}")
        found[f"{BLOCK}/MlpBlock_0/Dense_1/{leaf}"] = stacked(f"down.{leaf}")
    for leaf in ("scale", "bias"):
        found[f"{IMG}/Transformer/encoder_norm/{leaf}"] = _single(f"vision.norm.{leaf}")
        found[f"{BLOCK}/LayerNorm_0/{leaf}"] = stacked(f"attention_norm.{leaf}")
        found[f"{BLOCK}/LayerNorm_1/{leaf}"] = stacked(f"mlp_norm.{leaf}")
    return found
