"""What tells one kind of transformers checkpoint from another, and what all kinds share."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers

from egolap.config.base import Settings
from egolap.config.model import ModelConfig

Json = dict[str, Any]
IMAGE = "<image>"
TANH = "gelu_pytorch_tanh"
# From egolap's fields to those of transformers' configs.
SIZES = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "vocabulary": "vocab_size",
    "norm_epsilon": "rms_norm_eps",
    "rope_base": "rope_theta",
    "image_size": "image_size",
    "patch_size": "patch_size",
}


@dataclass(frozen=True, kw_only=True)
class Family:
    """One architecture, as transformers stores it."""

    name: str
    model_types: tuple[str, ...]
    modules: Mapping[str, str]
    """From egolap's module names to the hub's. "#" stands for a layer's number."""
    respell: Callable[[str], str]
    """Translates any transformers version's name for a tensor to the one in the hub's files."""
    fixed: Mapping[str, Mapping[str, tuple]]
    """For each section of the config, the values that egolap's model can have. A config may leave these out."""
    fields: Callable[[Json, tokenizers.Tokenizer], dict[str, Json]]
    """From the config and the tokenizer, the fields of `vision` and `trunk` that `SIZES` may not give."""
    tokenizer: Callable[[tokenizers.Tokenizer], tokenizers.Tokenizer]
    """From the released tokenizer, the one that a checkpoint keeps."""
    files: Callable[[ModelConfig, tokenizers.Tokenizer, int], dict[str, Json]]
    """The JSON files of an export, by their names, given the rows of its embedding table."""

    def their_name(self, name: str) -> str:
        """Translates egolap's name for a tensor to the one in the hub's files."""
        layer = re.search(r"\d+", name)
        template = re.sub(r"\d+", "#", name)
        module = self.modules[re.sub(r"\.(kernel|bias|scale)$", "", template)]
        if layer:
            module = module.replace("#", layer[0])
        return f"{module}.bias" if name.endswith(".bias") else f"{module}.weight"


def modules(text: str, vision: str, projector: str, head: str) -> dict[str, str]:
    """Names the modules of a Llama-style language model and a SigLIP encoder, given where each lies."""
    return {
        "trunk.embedding": f"{text}embed_tokens",
        "trunk.head": head,
        "trunk.norm": f"{text}norm",
        "trunk.#.attention_norm": f"{text}layers.#.input_layernorm",
        "trunk.#.mlp_norm": f"{text}layers.#.post_attention_layernorm",
        **{f"trunk.#.{x}": f"{text}layers.#.self_attn.{x}_proj" for x in "qkvo"},
        **{f"trunk.#.{x}": f"{text}layers.#.mlp.{x}_proj" for x in ("gate", "up", "down")},
        "vision.patch": f"{vision}embeddings.patch_embedding",
        "vision.position": f"{vision}embeddings.position_embedding",
        "vision.norm": f"{vision}post_layernorm",
        "vision.projector": projector,
        "vision.#.attention_norm": f"{vision}encoder.layers.#.layer_norm1",
        "vision.#.mlp_norm": f"{vision}encoder.layers.#.layer_norm2",
        **{f"vision.#.{x}": f"{vision}encoder.layers.#.self_attn.{x}_proj" for x in "qkv"},
        "vision.#.o": f"{vision}encoder.layers.#.self_attn.out_proj",
        "vision.#.up": f"{vision}encoder.layers.#.mlp.fc1",
        "vision.#.down": f"{vision}encoder.layers.#.mlp.fc2",
    }


def their_sizes(config: Settings) -> Json:
    """Describes the sizes of the vision encoder or the trunk in transformers' terms."""
    return {SIZES[key]: value for key, value in config.model_dump(include=set(SIZES)).items()}
