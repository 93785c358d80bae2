"""Checkpoints as transformers stores them: sharded safetensors, with kernels as (out, in)."""

import json
from collections.abc import Iterator
from pathlib import Path

import einops
import numpy as np
import safetensors
import safetensors.numpy
import tokenizers

from egolap.checkpoints import store
from egolap.checkpoints.manifest import ModelMetadata
from egolap.config.model import Conventions, ModelConfig
from egolap.conversion import inventory
from egolap.conversion.family import SIZES, Family, Json
from egolap.conversion.paligemma import PALIGEMMA
from egolap.conversion.smolvlm import SMOLVLM
from egolap.errors import UserError
from egolap.model import weights

FAMILIES = (PALIGEMMA, SMOLVLM)
SECTIONS = {"trunk": "text_config", "vision": "vision_config"}
# transformers pads the table with rows that no text uses. They are kept aside, so that an export is the same file.
SPARE = "spare.embedding"
INDEX = "model.safetensors.index.json"


def _family_of(model: ModelConfig, tokenizer: tokenizers.Tokenizer) -> Family:
    """Finds the architecture that transformers has for this model."""
    family = SMOLVLM if model.trunk.causal_prefix else PALIGEMMA
    config = family.files(model, family.tokenizer(tokenizer), model.trunk.vocabulary)["config.json"]
    read_back = _model(family, config, tokenizer, "the export")
    for part in SECTIONS:
        for key, value in getattr(model, part):
            if getattr(getattr(read_back, part), key) != value:
                raise UserError(
                    f"transformers' {family.name} cannot have model.{part}.{key}={value}; use `egolap serve`"
                )
    return family


def _model(family: Family, config: Json, tokenizer: tokenizers.Tokenizer, source: str) -> ModelConfig:
    """Reads a model's dimensions from its config, and refuses an architecture that egolap's is not."""
    fields = family.fields(config, tokenizer)
    for part, section in SECTIONS.items():
        given = config.get(section) or {}
        given = given | (given.get("rope_parameters") or {})
        for key, allowed in family.fixed[section].items():
            if given.get(key, allowed[0]) not in allowed:
                raise UserError(f"{source}: {section}.{key} is {given[key]!r}; egolap has only {allowed[0]!r}")
        known = type(getattr(ModelConfig(), part)).model_fields
        fields[part] |= {ours: given[theirs] for ours, theirs in SIZES.items() if ours in known and theirs in given}
    return ModelConfig.parse(fields, source)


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


class Reader:
    """Reads a transformers folder, one tensor at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config = _read_json(folder / "config.json")
        kind = self._config.get("model_type")
        family = next((family for family in FAMILIES if kind in family.model_types), None)
        if family is None:
            raise UserError(
                f"{folder} holds a '{kind}' model; egolap imports PaliGemma, SmolVLM and openpi checkpoints"
            )
        self._family = family
        self._locations: dict[str, tuple[Path, str]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        index = _read_json(folder / INDEX).get("weight_map", {}) if (folder / INDEX).exists() else {}
        shards = sorted({folder / Path(name).name for name in index.values()})
        for file in shards or [folder / "model.safetensors"]:
            self._index_shard(file)
        self.count = len(self._locations)

    def metadata(self, tokenizer: tokenizers.Tokenizer) -> ModelMetadata:
        """Builds the model's metadata. The vocabulary ends before the image placeholder, if only padding follows."""
        tokenizer = self._family.tokenizer(tokenizer)
        self._model = _model(self._family, self._config, tokenizer, str(self._folder / "config.json"))
        rows, size = self._model.trunk.vocabulary, tokenizer.get_vocab_size()
        if size > rows:
            raise UserError(f"the tokenizer has {size} tokens and the model {rows}; name its own with --tokenizer")
        image = self._config.get("image_token_index", rows)
        trunk = self._model.trunk.model_copy(update={"vocabulary": image if size <= image < rows else rows})
        model = self._model.model_copy(update={"trunk": trunk})
        return ModelMetadata(model=model, conventions=Conventions(), embodiments={}, tokenizer=tokenizer.to_str())

    def tensors(self, model: ModelConfig) -> Iterator[tuple[str, np.ndarray]]:
        """Checks all names and shapes, and then yields each tensor under egolap's name. Call `metadata` first."""
        their_name, layout = self._family.their_name, weights.part(self._model, "vision", "trunk")
        expected = {}
        for name, entry in layout.items():
            placeholder = np.broadcast_to(False, entry.shape)  # takes no memory
            expected[their_name(name)] = to_theirs(name, placeholder).shape
        copy = their_name("trunk.head") if model.trunk.tied_head else None  # which some files hold
        inventory.check(self._folder, {key: shape for key, shape in self._shapes.items() if key != copy}, expected)
        for name in layout:
            tensor = to_ours(name, self._read(their_name(name)))
            if name == "trunk.embedding":
                if copy in self._locations and not np.array_equal(tensor, self._read(copy)):
                    raise UserError(f"{self._folder}: {copy} is not the embedding table, to which it should be tied")
                tensor, spare = np.split(tensor, [model.trunk.vocabulary])
                if len(spare):
                    yield SPARE, spare.copy()
            yield name, tensor

    def _index_shard(self, file: Path) -> None:
        try:
            with safetensors.safe_open(file, "np") as shard:
                for key in shard.keys():  # noqa: SIM118
                    entry = shard.get_slice(key)
                    if entry.get_dtype() not in ("F32", "F16", "BF16"):
                        raise UserError(f"{file}: {key} is {entry.get_dtype()}; give weights that are not quantised")
                    name = self._family.respell(key)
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
    tokenizer = tokenizers.Tokenizer.from_str(metadata.tokenizer)
    family = _family_of(metadata.model, tokenizer)
    names = list(weights.part(metadata.model, "vision", "trunk"))
    spare = stored.read([SPARE]).get(SPARE)

    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        for name in names:
            tensor = to_theirs(name, stored.read([name])[name])
            if name == "trunk.embedding" and spare is not None:
                tensor = np.concatenate([tensor, spare])
            yield family.their_name(name), tensor

    weight_map: dict[str, str] = {}
    for index, shard in enumerate(store.in_parts(tensors()), 1):
        file = f"model-{index:05d}.safetensors"
        safetensors.numpy.save_file(shard, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)

    spare_rows = 0 if spare is None else len(spare)
    json_files = family.files(metadata.model, tokenizer, metadata.model.trunk.vocabulary + spare_rows)
    json_files["config.json"]["dtype"] = np.dtype(stored.arrays["trunk.embedding"].dtype).name
    json_files[INDEX] = {"metadata": {}, "weight_map": weight_map}
    for name, fields in json_files.items():
        (folder / name).write_text(json.dumps(fields, indent=1))
    return {*names, SPARE} if spare_rows else set(names)


def _read_json(file: Path) -> Json:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{file} is damaged; fetch it again") from None
