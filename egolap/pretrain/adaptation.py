"""Fits a released vision-language model to a small machine: fewer layers, a smaller image and fewer tokens."""

from collections.abc import Collection, Iterable

import numpy as np
import tokenizers

from egolap import files
from egolap.checkpoints import manifest, store
from egolap.checkpoints.manifest import Checkpoint, ModelMetadata
from egolap.config.model import AdaptConfig, VisionConfig
from egolap.errors import UserError
from egolap.language import pruning
from egolap.language.tokens import template_pieces
from egolap.model import weights
from egolap.model.weights import HostWeights

TOKEN_FIELDS = {"vision": ("opening", "before_image", "after_image"), "trunk": ("before_prompt", "after_prompt")}
TABLES = ("trunk.embedding", "trunk.head")


def adapted(config: AdaptConfig, metadata: ModelMetadata, texts: Iterable[str]) -> ModelMetadata:
    """Returns the metadata of the adapted model. Its tokenizer still splits `texts` as before."""
    model = config.applied_to(metadata.model)
    if model == metadata.model:
        return metadata
    if metadata.embodiments:
        raise UserError(
            "adapt would change a model that has learnt robots already; start from its base, or clear adapt"
        )
    if model.trunk.vocabulary == metadata.model.trunk.vocabulary:
        return metadata.model_copy(update={"model": model})

    before = tokenizers.Tokenizer.from_str(metadata.tokenizer)
    fields = model.model_dump()
    needed = {token for part, keys in TOKEN_FIELDS.items() for key in keys for token in fields[part][key]}
    for text in {*template_pieces(metadata.conventions), *texts}:
        needed.update(before.encode(text, add_special_tokens=False).ids)
    pruned = pruning.prune(before, needed, model.trunk.vocabulary).to_str()
    kept = pruning.kept_ids(metadata.tokenizer, pruned)
    for part, keys in TOKEN_FIELDS.items():
        fields[part] |= {key: list(map(kept.index, fields[part][key])) for key in keys}
    fields["trunk"] |= {"eos": kept.index(model.trunk.eos), "vocabulary": len(kept)}
    return metadata.model_copy(update={"model": model.model_validate(fields), "tokenizer": pruned})


class AdaptedWeights:
    """A checkpoint's weights, as a model with other `metadata` has them. What the checkpoint lacks is drawn anew."""

    def __init__(self, checkpoint: files.PathLike, metadata: ModelMetadata, seed: int) -> None:
        self._stored = store.Stored(files.path(checkpoint) / manifest.WEIGHTS)
        self._before, self._after, self._seed = Checkpoint.open(checkpoint).metadata, metadata, seed

    def read(self, names: Collection[str], dtype: str) -> HostWeights:
        """Reads the weights with these names."""
        found = self._stored.read(names, dtype=dtype)
        if found.keys() != set(names):
            specs = weights.parameter_specs(self._after.model)
            new = weights.initialise(
                {name: specs[name] for name in specs if name not in self._stored.arrays}, self._seed
            )
            found |= {name: new[name].astype(dtype) for name in new if name in names}
        if "vision.position" in found:
            kept = _kept_positions(self._before.model.vision, self._after.model.vision)
            found["vision.position"] = found["vision.position"][kept]
        tables = found.keys() & TABLES
        if tables and self._after.model.trunk.vocabulary != self._before.model.trunk.vocabulary:
            rows = pruning.kept_ids(self._before.tokenizer, self._after.tokenizer)
            found |= {name: found[name][rows] for name in tables}
        return found


def _kept_positions(before: VisionConfig, after: VisionConfig) -> np.ndarray:
    """Gives each patch the learnt position in which its top left corner lies, as SmolVLM does for a smaller image."""
    old_side, new_side = (each.image_size // each.patch_size for each in (before, after))
    along = np.arange(new_side) * old_side // new_side
    return (along[:, None] * old_side + along).ravel()
