"""`egolap import` and `egolap export`."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import platformdirs
import xxhash
from tqdm import tqdm

from egolap import child, files, hub
from egolap.checkpoints import manifest, store
from egolap.config import loading
from egolap.conversion import hf, openpi
from egolap.conversion.vocabulary import read_tokenizer
from egolap.errors import JobError, UserError

PALIGEMMA = "google/paligemma-3b-pt-224"
OPENPI_TOKENIZER = "gs://big_vision/paligemma_tokenizer.model"  # unlike the hub's, it is not gated
WANTED = ["*.json", "*.safetensors", "tokenizer.model", "params/*", "assets/*"]
IMPORTER_VERSION = 3  # part of the cache's key, so that the cache holds nothing that an older one made
log = logging.getLogger(__name__)


def import_checkpoint(
    source: files.PathLike,
    out: files.PathLike,
    like: str | None = None,
    tokenizer: files.PathLike | None = None,
    overrides: Iterable[str] = (),
) -> dict[str, Any]:
    """Converts a PaliGemma, SmolVLM or openpi checkpoint to an egolap one at `out`, and returns a summary.

    `like` names the openpi release whose conventions apply; by default, the source's own name does. `overrides` change
    what the source does not record, such as `model.expert.steps`.
    """
    with files.new_folder(out) as scratch:
        folder = hub.fetch(source, "model", WANTED)
        reader: openpi.Reader | hf.Reader
        if (folder / "params").is_dir():
            reader = openpi.Reader(folder, like or Path(source).name)
        elif (folder / "config.json").is_file():
            reader = hf.Reader(folder)
        else:
            raise UserError(
                f"{source} holds neither config.json (transformers) nor params/ (openpi); give such a folder"
            )
        if not tokenizer:
            usual = PALIGEMMA if files.is_local(source) else OPENPI_TOKENIZER
            tokenizer = folder if any(folder.glob("tokenizer.*")) else usual
        text_tokenizer = read_tokenizer(tokenizer)
        found = reader.metadata(text_tokenizer)
        metadata = manifest.ModelMetadata.parse(loading.override(found.model_dump(), overrides), "overrides")
        if (metadata.model.vision, metadata.model.trunk) != (found.model.vision, found.model.trunk):
            raise UserError("the sizes of the vision encoder and the trunk are the source's; leave them out")
        tensors = tqdm(reader.tensors(metadata.model), "tensors", disable=None)
        store.write_streamed(files.path(scratch), map(_checked_finite, tensors), metadata)
    checkpoint = manifest.Checkpoint.open(out)
    shapes = [array.shape for array in store.Stored(checkpoint.folder / manifest.WEIGHTS).arrays.values()]
    return {
        "checkpoint": str(checkpoint.folder),
        "source_tensors": reader.count,
        "parameters": sum(int(np.prod(shape)) for shape in shapes),
        "vocabulary": metadata.model.trunk.vocabulary,
        "chunk": "{} × {}".format(*metadata.model.expert.chunk) if metadata.embodiments else None,
        "embodiments": list(metadata.embodiments),
        "sizes": [f"{name}: state {r.state_size}, action {r.action_size}" for name, r in metadata.embodiments.items()],
        "weights_digest": checkpoint.weights_digest,
    }


def imported(source: str) -> Path:
    """Returns the folder of `source`'s import in the user's cache, and imports it first if it is not there."""
    folder = hub.fetch(source, "model", WANTED)
    state = [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(folder.rglob("*"))]
    name = xxhash.xxh3_64_hexdigest(repr((IMPORTER_VERSION, state)).encode())
    out = platformdirs.user_cache_path("egolap") / "imported" / name
    if not out.exists():
        log.info("importing %s into %s", source, out)
        # In another process, since Orbax opens every accelerator, which a job's driver must leave to its workers.
        try:
            child.json_of([*child.EGOLAP, "import", "--json", "--out", str(out), "--", source])
        except (UserError, JobError) as error:
            raise type(error)(f"cannot import {source}: {error}") from None
    return out


def export_checkpoint(
    checkpoint: files.PathLike, out: files.PathLike, layout: Literal["transformers", "openpi"] = "transformers"
) -> dict[str, Any]:
    """Writes a checkpoint, or a run's best one, in the format of transformers or openpi, and returns a summary."""
    write = hf.write if layout == "transformers" else openpi.write
    with files.new_folder(out) as folder:
        found = manifest.find(checkpoint)
        model = found.metadata.model
        if not model.vision.is_siglip or (layout == "openpi" and model.expert.row_scaling):
            raise UserError(
                f"{layout} has no keypoints, state token, stem, fovea or row scaling, as {checkpoint} has; use "
                "`egolap serve`, or pre-train with no model.vision.fovea, and with model.vision.keypoints=0 "
                "model.vision.state_token=false model.vision.stem_width=0 model.expert.row_scaling=0"
            )
        stored = store.Stored(found.folder / manifest.WEIGHTS)
        written = write(folder, found.metadata, stored)
    left_out = sorted({name.split(".")[0] for name in stored.arrays.keys() - written})
    return {"folder": str(out), "format": layout, "step": found.step, "tensors": len(written), "left_out": left_out}


def _checked_finite(named: tuple[str, np.ndarray]) -> tuple[str, np.ndarray]:
    """Passes a named tensor on, unless it holds NaN or infinity. It is checked in slices, to bound the memory."""
    name, tensor = named
    slices = np.array_split(tensor, 1 + tensor.nbytes // store.CHUNK_BYTES)
    if not all(np.isfinite(rows).all() for rows in slices):
        raise UserError(f"the source's tensor for {name} holds NaN or infinity; fetch it again")
    return named
