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
TEXT = "language_model.model."
VISION = "vision_tower.vision_model."
HEAD = "language_model.lm_head.weight"
# From egolap's module names to the hub's. "#" stands for a layer's number.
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
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "vocabulary": "vocab_size",
    "image_size": "image_size",
    "patch_size": "patch_size",
}
TANH = "gelu_pytorch_tanh"
# What egolap's model is. A config may leave these out. In Gemma's, a plain "gelu" also means the tanh form.
FIXED: dict[str, dict[str, tuple]] = {
    "text_config": {
        "model_type": ("gemma",),
        "rms_norm_eps": (1e-6,),
        "rope_theta": (10_000.0,),
        "rope_type": ("default",),
        "rope_scaling": (None,),
        "hidden_act": (TANH, "gelu"),
        "hidden_activation": (TANH, None),
    },
    "vision_config": {"model_type": ("siglip_vision_model",), "layer_norm_eps": (1e-6,), "hidden_act": (TANH,)},
}


def their_name(name: str) -> str:
    """Translates egolap's name for a tensor to the one in the hub's files."""
    layer = re.search(r"\d+", name)
    template = re.sub(r"\d+", "#", name)
    module = MODULES[re.sub(r"\.(kernel|bias|scale)$", "", template)]
    if layer:
        module = module.replace("#", layer[0])
    return f"{module}.bias" if name.endswith(".bias") else f"{module}.weight"


def respell(key: str) -> str:
    """Translates any transformers version's name for a tensor to the one in the hub's files."""
    key = re.sub(r"^(language_model\.)?lm_head\.weight$", HEAD, key.removeprefix("model."))
    key = re.sub(r"^language_model\.(model\.)?(?!lm_head)", TEXT, key)
    return re.sub(r"^(vision_tower\.(vision_model\.)?|vision_model\.)", VISION, key)


def to_theirs(name: str, tensor: np.ndarray) -> np.ndarray:
    """Rearranges egolap's tensor `name` into transformers' order of axes."""
    if name == "vision.patch.kernel":
        patch_size = round((len(tensor) / 3) ** 0.5)
        return einops.rearrange(tensor, "(y x rgb) out -> out rgb y x", rgb=3, y=patch_size)
    return tensor.T if name.endswith(".kernel") else tensor


def to_ours(name: str, tensor: np.ndarray) -> np.ndarray:
    """Rearranges a transformers tensor into the order of axes of egolap's tensor `name`."""
    if name == "vision.patch.kernel":
        return einops.rearrange(tensor, "out rgb y x -> (y x rgb) out")
    return tensor.T if name.endswith(".kernel") else tensor


def text_config(trunk: TrunkConfig) -> dict[str, Any]:
    """Describes the language model as the fields of transformers' `GemmaConfig`."""
    sizes = {SIZES[key]: value for key, value in trunk.model_dump().items()}
    return sizes | {"model_type": "gemma", "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": BOS}


class Reader:
    """Reads a PaliGemma folder, one tensor at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config = _read_json(folder / "config.json")
        kind = self._config.get("model_type")
        if kind != "paligemma":
            raise UserError(f"{folder} holds a '{kind}' model; egolap imports PaliGemma and openpi checkpoints")
        self._model = self._sizes()
        self._locations: dict[str, tuple[Path, str]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        index = _read_json(folder / INDEX).get("weight_map", {}) if (folder / INDEX).exists() else {}
        shards = sorted({folder / Path(name).name for name in index.values()})
        for file in shards or [folder / "model.safetensors"]:
            self._index_shard(file)
        self.count = len(self._locations)

    def metadata(self, tokenizer: tokenizers.Tokenizer) -> ModelMetadata:
        """Builds the model's metadata. The vocabulary ends before the image placeholder, if only padding follows."""
        rows, size = self._model.trunk.vocabulary, tokenizer.get_vocab_size()
        if size > rows:
            raise UserError(f"the tokenizer has {size} tokens and the model {rows}; name its own with --tokenizer")
        image = self._config.get("image_token_index", rows)
        trunk = self._model.trunk.model_copy(update={"vocabulary": image if size <= image < rows else rows})
        model = self._model.model_copy(update={"trunk": trunk})
        return ModelMetadata(model=model, conventions=Conventions(), embodiments={}, tokenizer=tokenizer.to_str())

    def tensors(self, model: ModelConfig) -> Iterator[tuple[str, np.ndarray]]:
        """Checks all names and shapes, and then yields each tensor under egolap's name."""
        layout = weights.part(self._model, "vision", "trunk")
        expected = {}
        for name, entry in layout.items():
            placeholder = np.broadcast_to(False, entry.shape)  # takes no memory
            expected[their_name(name)] = to_theirs(name, placeholder).shape
        inventory.check(self._folder, {key: shape for key, shape in self._shapes.items() if key != HEAD}, expected)
        for name in layout:
            tensor = to_ours(name, self._read(their_name(name)))
            if name == "trunk.embedding":
                if HEAD in self._locations and not np.array_equal(tensor, self._read(HEAD)):
                    raise UserError(f"{self._folder}: {HEAD} is not the embedding table, and egolap's head is")
                tensor, spare = np.split(tensor, [model.trunk.vocabulary])
                if len(spare):
                    yield SPARE, spare.copy()
            yield name, tensor

    def _sizes(self) -> ModelConfig:
        """Reads the model's dimensions from its config, and refuses an architecture that egolap's is not."""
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
            sizes[part] = {ours: given[theirs] for ours, theirs in SIZES.items() if ours in fields and theirs in given}
        return ModelConfig.parse(sizes, str(self._folder / "config.json"))

    def _index_shard(self, file: Path) -> None:
        try:
            with safetensors.safe_open(file, "np") as shard:
                for key in shard.keys():  # noqa: SIM118
                    entry = shard.get_slice(key)
                    if entry.get_dtype() not in ("F32", "F16", "BF16"):
                        raise UserError(f"{file}: {key} is {entry.get_dtype()}; give weights that are not quantised")
                    name = respell(key)
                    if name in self._locations:
                        raise UserError(f"{file}: {key} repeats {self._locations[name][1]}; remove one")
                    self._locations[name] = file, key
                    self._shapes[name] = tuple(entry.get_shape())
        except (OSError, safetensors.SafetensorError):
            raise UserError(f"{file} is missing or damaged; complete the download") from None

    def _read(self, name: str) -> np.ndarray:
        file, key = self._locations[name]
        with safetensors.safe_open(file, "np") as shard:
            return shard.get_tensor(key)


def write(folder: Path, metadata: ModelMetadata, stored: store.Stored) -> set[str]:
    """Writes a checkpoint in transformers' format, which has no expert, and returns the written tensors' names."""
    names = list(weights.part(metadata.model, "vision", "trunk"))
    spare = stored.read([SPARE]).get(SPARE)

    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        for name in names:
            tensor = to_theirs(name, stored.read([name])[name])
            if name == "trunk.embedding" and spare is not None:
                tensor = np.concatenate([tensor, spare])
            yield their_name(name), tensor

    weight_map: dict[str, str] = {}
    for index, shard in enumerate(store.in_parts(tensors()), 1):
        file = f"model-{index:05d}.safetensors"
        safetensors.numpy.save_file(shard, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)

    tokenizer = tokenizers.Tokenizer.from_str(metadata.tokenizer)
    tokenizer.add_special_tokens([IMAGE])
    tokenizer.save(str(folder / "tokenizer.json"))

    dtype = np.dtype(stored.arrays["trunk.embedding"].dtype).name
    spare_rows = 0 if spare is None else len(spare)
    json_files = _config_files(metadata.model, spare_rows, dtype)
    json_files[INDEX] = {"metadata": {}, "weight_map": weight_map}
    for name, fields in json_files.items():
        (folder / name).write_text(json.dumps(fields, indent=1))
    return {*names, SPARE} if spare_rows else set(names)


def _config_files(model: ModelConfig, spare_rows: int, dtype: str) -> dict[str, dict[str, Any]]:
    """Builds the JSON files from which transformers loads the model and its processor, by their names."""
    width = model.trunk.width
    rows = model.trunk.vocabulary + spare_rows
    side = model.vision.image_size
    vision = {SIZES[key]: value for key, value in model.vision.model_dump(include=set(SIZES)).items()}
    return {
        "config.json": {
            "model_type": "paligemma",
            "architectures": ["PaliGemmaForConditionalGeneration"],
            "dtype": dtype,
            "text_config": text_config(model.trunk) | {"vocab_size": rows},
            "vision_config": vision | {"model_type": "siglip_vision_model", "vision_use_head": False},
            "hidden_size": width,
            "projection_dim": width,
            "vocab_size": rows,
            "image_token_index": model.trunk.vocabulary,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **dict(zip(("pad_token", "eos_token", "bos_token"), SPECIAL, strict=True)),
        },
        "preprocessor_config.json": {
            "processor_class": "PaliGemmaProcessor",
            "image_processor_type": "SiglipImageProcessor",
            "size": {"height": side, "width": side},
            "image_seq_length": model.vision.patches,
        },
    }


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{file} is damaged; fetch it again") from None
