"""PaliGemma as transformers stores it: sharded safetensors, with kernels as (out, in)."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import einops
import numpy as np
import safetensors
import safetensors.numpy
import tokenizers

from egolap.checkpoints import store
from egolap.checkpoints.manifest import ModelMetadata
from egolap.config.model import Conventions, ModelConfig, TrunkConfig
from egolap.conversion import inventory
from egolap.conversion.vocabulary import IMAGE
from egolap.errors import UserError
from egolap.language.tokens import BOS, EOS, PAD, SPECIAL
from egolap.model import weights

# transformers pads the table with rows that no text uses. They are kept aside, so that an export is the same file.
SPARE = "spare.embedding"
INDEX = "model.safetensors.index.json"
TEXT, VISION, HEAD = "language_model.model.", "vision_tower.vision_model.", "language_model.lm_head.weight"
MODULES = {
    "trunk.embedding": f"{TEXT}embed_tokens",
    "trunk.norm": f"{TEXT}norm",
    "trunk.#.attention_norm": f"{TEXT}layers.#.input_layernorm",
    "trunk.#.mlp_norm": f"{TEXT}layers.#.post_attention_layernorm",
    **{f"trunk.#.{x}": f"{TEXT}layers.#.self_attn.{x}_proj" for x in "qkvo"},
    **{f"trunk.#.{x}": f"{TEXT}layers.#.mlp.{x}_proj" for x in ("gate", "up", "down")},
    "vision.patch": f"{VISION}embeddings.patch_embedding",
    "vision.position": f"{VISION}embeddings.position_embedding",
    "vision.norm": f"{VISION}post_layernorm",
    "vision.projector": "multi_modal_projector.linear",
    "vision.#.attention_norm": f"{VISION}encoder.layers.#.layer_norm1",
    "vision.#.mlp_norm": f"{VISION}encoder.layers.#.layer_norm2",
    **{f"vision.#.{x}": f"{VISION}encoder.layers.#.self_attn.{x}_proj" for x in "qkv"},
    "vision.#.o": f"{VISION}encoder.layers.#.self_attn.out_proj",
    "vision.#.up": f"{VISION}encoder.layers.#.mlp.fc1",
    "vision.#.down": f"{VISION}encoder.layers.#.mlp.fc2",
}
SIZES = {
    "layers": "num_hidden_layers", "width": "hidden_size", "mlp_width": "intermediate_size",
    "heads": "num_attention_heads", "kv_heads": "num_key_value_heads", "head_size": "head_dim",
    "vocabulary": "vocab_size", "image_size": "image_size", "patch_size": "patch_size",
}  # fmt: skip
TANH = "gelu_pytorch_tanh"
# What egolap's model is. A config may leave these out. In Gemma's, a plain "gelu" also means the tanh form.
FIXED: dict[str, dict[str, tuple]] = {
    "text_config": {
        "model_type": ("gemma",), "rms_norm_eps": (1e-6,), "rope_theta": (10_000.0,), "rope_type": ("default",),
        "rope_scaling": (None,), "hidden_act": (TANH, "gelu"), "hidden_activation": (TANH, None),
    },
    "vision_config": {"model_type": ("siglip_vision_model",), "layer_norm_eps": (1e-6,), "hidden_act": (TANH,)},
}  # fmt: skip


def their_name(name: str) -> str:
    """As the hub's files spell it."""
    layer, module = re.search(r"\d+", name), re.sub(r"\.(kernel|bias|scale)$", "", re.sub(r"\d+", "#", name))
    return MODULES[module].replace("#", layer[0] if layer else "") + (".bias" if name.endswith(".bias") else ".weight")


def respell(key: str) -> str:
    """Any transformers version's name for a tensor, as the hub's."""
    key = re.sub(r"^(language_model\.)?lm_head\.weight$", HEAD, key.removeprefix("model."))
    key = re.sub(r"^language_model\.(model\.)?(?!lm_head)", TEXT, key)
    return re.sub(r"^(vision_tower\.(vision_model\.)?|vision_model\.)", VISION, key)


def to_theirs(name: str, tensor: np.ndarray) -> np.ndarray:
    if name == "vision.patch.kernel":
        return einops.rearrange(tensor, "(y x rgb) out -> out rgb y x", rgb=3, y=round((len(tensor) / 3) ** 0.5))
    return tensor.T if name.endswith(".kernel") else tensor


def to_ours(name: str, tensor: np.ndarray) -> np.ndarray:
    if name == "vision.patch.kernel":
        return einops.rearrange(tensor, "out rgb y x -> (y x rgb) out")
    return tensor.T if name.endswith(".kernel") else tensor


def text_config(trunk: TrunkConfig) -> dict[str, Any]:
    sizes = {SIZES[key]: value for key, value in trunk.model_dump().items()}
    return sizes | {"model_type": "gemma", "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": BOS}


class Reader:
    def __init__(self, folder: Path) -> None:
        self._folder, self._config = folder, _read_json(folder / "config.json")
        if (kind := self._config.get("model_type")) != "paligemma":
            raise UserError(f"{folder} holds a '{kind}' model; egolap imports PaliGemma and openpi checkpoints")
        self._model = self._sizes()
        self._places: dict[str, tuple[Path, str]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        index = _read_json(folder / INDEX).get("weight_map", {}) if (folder / INDEX).exists() else {}
        for file in sorted({folder / Path(name).name for name in index.values()}) or [folder / "model.safetensors"]:
            self._list(file)
        self.count = len(self._places)

    def metadata(self, tokenizer: tokenizers.Tokenizer) -> ModelMetadata:
        """The vocabulary ends before the image placeholder, if only padding follows that."""
        rows, size = self._model.trunk.vocabulary, tokenizer.get_vocab_size()
        if size > rows:
            raise UserError(f"the tokenizer has {size} tokens and the model {rows}; name its own with --tokenizer")
        image = self._config.get("image_token_index", rows)
        trunk = self._model.trunk.model_copy(update={"vocabulary": image if size <= image < rows else rows})
        model = self._model.model_copy(update={"trunk": trunk})
        return ModelMetadata(model=model, conventions=Conventions(), embodiments={}, tokenizer=tokenizer.to_str())

    def tensors(self, model: ModelConfig) -> Iterator[tuple[str, np.ndarray]]:
        layout = weights.part(self._model, "vision", "trunk")
        expected = {their_name(n): to_theirs(n, np.broadcast_to(False, t.shape)).shape for n, t in layout.items()}
        inventory.check(self._folder, {key: shape for key, shape in self._shapes.items() if key != HEAD}, expected)
        for name in layout:
            tensor = to_ours(name, self._read(their_name(name)))
            if name == "trunk.embedding":
                if HEAD in self._places and not np.array_equal(tensor, self._read(HEAD)):
                    raise UserError(f"{self._folder}: {HEAD} is not the embedding table, and egolap's head is")
                tensor, spare = np.split(tensor, [model.trunk.vocabulary])
                yield from [(SPARE, spare.copy())] if len(spare) else []
            yield name, tensor

    def _sizes(self) -> ModelConfig:
        sizes = {}
        for part, section in {"trunk": "text_config", "vision": "vision_config"}.items():
            given = self._config.get(section) or {}
            given = given | (given.get("rope_parameters") or {})
            for key, allowed in FIXED[section].items():
                if given.get(key, allowed[0]) not in allowed:
                    raise UserError(
                        f"{self._folder}: {section}.{key} is {given[key]!r}; egolap has only {allowed[0]!r}"
                    )
            fields = type(getattr(ModelConfig(), part)).model_fields
            sizes[part] = {key: given[SIZES[key]] for key in fields if SIZES[key] in given}
        return ModelConfig.parse(sizes, str(self._folder / "config.json"))

    def _list(self, file: Path) -> None:
        try:
            with safetensors.safe_open(file, "np") as shard:
                for key in shard.keys():  # noqa: SIM118
                    if (entry := shard.get_slice(key)).get_dtype() not in ("F32", "F16", "BF16"):
                        raise UserError(f"{file}: {key} is {entry.get_dtype()}; give weights that are not quantised")
                    if (name := respell(key)) in self._places:
                        raise UserError(f"{file}: {key} repeats {self._places[name][1]}; remove one")
                    self._places[name], self._shapes[name] = (file, key), tuple(entry.get_shape())
        except (OSError, safetensors.SafetensorError):
            raise UserError(f"{file} is missing or damaged; complete the download") from None

    def _read(self, name: str) -> np.ndarray:
        file, key = self._places[name]
        with safetensors.safe_open(file, "np") as shard:
            return shard.get_tensor(key)


def write(folder: Path, metadata: ModelMetadata, stored: store.Stored) -> set[str]:
    """Returns the names that were written. transformers has no action expert."""
    names, spare = list(weights.part(metadata.model, "vision", "trunk")), stored.read([SPARE]).get(SPARE)

    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        for name in names:
            tensor = to_theirs(name, stored.read([name])[name])
            padded = name == "trunk.embedding" and spare is not None
            yield their_name(name), np.concatenate([tensor, spare]) if padded else tensor

    places: dict[str, str] = {}
    for index, part in enumerate(store.in_parts(tensors()), 1):
        safetensors.numpy.save_file(part, folder / (file := f"model-{index:05d}.safetensors"), {"format": "pt"})
        places |= dict.fromkeys(part, file)
    tokenizer = tokenizers.Tokenizer.from_str(metadata.tokenizer)
    tokenizer.add_special_tokens([IMAGE])
    tokenizer.save(str(folder / "tokenizer.json"))
    dtype, rows = np.dtype(stored.arrays["trunk.embedding"].dtype).name, 0 if spare is None else len(spare)
    for name, fields in (
        _settings(metadata.model, rows, dtype) | {INDEX: {"metadata": {}, "weight_map": places}}
    ).items():
        (folder / name).write_text(json.dumps(fields, indent=1))
    return {*names, *([SPARE] if rows else [])}


def _settings(model: ModelConfig, spare_rows: int, dtype: str) -> dict[str, dict[str, Any]]:
    width, rows, side = model.trunk.width, model.trunk.vocabulary + spare_rows, model.vision.image_size
    vision = {SIZES[key]: value for key, value in model.vision.model_dump().items()}
    return {
        "config.json": {
            "model_type": "paligemma", "architectures": ["PaliGemmaForConditionalGeneration"], "dtype": dtype,
            "text_config": text_config(model.trunk) | {"vocab_size": rows},
            "vision_config": vision | {"model_type": "siglip_vision_model", "vision_use_head": False},
            "hidden_size": width, "projection_dim": width, "vocab_size": rows,
            "image_token_index": model.trunk.vocabulary,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **dict(zip(("pad_token", "eos_token", "bos_token"), SPECIAL, strict=True)),
        },
        "preprocessor_config.json": {
            "processor_class": "PaliGemmaProcessor", "image_processor_type": "SiglipImageProcessor",
            "size": {"height": side, "width": side}, "image_seq_length": model.vision.patches,
        },
    }  # fmt: skip


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{file} is damaged; fetch it again") from None
