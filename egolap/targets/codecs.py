"""`egolap codec`: training, opening and measuring action tokenizers, which turn action chunks into tokens."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import xxhash
from jaxtyping import Float

from egolap import files, hub
from egolap.config.codecs import FastConfig, OatConfig
from egolap.config.model import ARM_ACTION
from egolap.data import contract
from egolap.data.mixture import ConcatenatedSplit, Mixture
from egolap.data.statistics import Range
from egolap.errors import UserError
from egolap.targets import fast, oat
from egolap.targets.fast import Chunk

KINDS: dict[str, type[fast.Fast | oat.Oat]] = {"fast": fast.Fast, "oat": oat.Oat}
RECIPE = "recipe.txt"  # a digest of the settings and the data
MEASURED_CHUNKS = 8192
BATCH = 256


class ActionTokenizer(Protocol):
    """Converts normalised action chunks to discrete codes, and back."""

    size: int  # how many codes there are
    files: Mapping[str, bytes]

    def encode(self, chunks: Sequence[Chunk]) -> list[list[int]]:
        """Encodes each chunk as a list of codes."""

    def decode(self, codes: Sequence[Sequence[int]], columns: int) -> Float[np.ndarray, "B steps action"]:
        """Decodes each list of codes to a chunk of `columns` columns."""


def open_codec(source: files.PathLike, kinds: Sequence[str] = tuple(KINDS)) -> ActionTokenizer:
    """Opens an action tokenizer from a folder or a hub name, as the first of `kinds` whose files are there.

    Only data is read: the code that comes with a released tokenizer never runs.
    """
    wanted = [name for kind in kinds for name in KINDS[kind].FILES]
    folder = files.path(hub.fetch(source, "model", wanted) if files.is_local(source) else source)
    for kind in kinds:
        tokenizer_class = KINDS[kind]
        if not all((folder / name).exists() for name in tokenizer_class.FILES):
            continue
        content = {name: (folder / name).read_bytes() for name in tokenizer_class.FILES}
        try:
            return tokenizer_class(content)
        except Exception as error:  # which is all that `tokenizers` raises
            raise UserError(f"the codec {source} is damaged ({error!s:.100}); make or fetch it again") from None
    needs = ", or ".join(" and ".join(KINDS[kind].FILES) for kind in kinds)
    raise UserError(f"{source} is no {' or '.join(kinds)} codec: that has {needs}")


def save(content: Mapping[str, bytes], folder: files.PathLike) -> None:
    """Writes an action tokenizer's files to `folder`."""
    files.path(folder).mkdir(exist_ok=True)
    for name, each in content.items():
        files.write_atomic(files.path(folder) / name, each)


def make(config: FastConfig | OatConfig, data: files.PathLike, out: files.PathLike) -> None:
    """Trains an action tokenizer on `data`. The same call resumes, and does nothing once `out` is complete."""
    out = files.local(out)
    dataset = Mixture(data)
    recipe = xxhash.xxh3_64_hexdigest((config.model_dump_json() + dataset.digest).encode())
    if (out / RECIPE).is_file() and (out / RECIPE).read_text() == recipe:
        return
    dataset.verify()
    with files.work_folder(out) as work:
        chunks = [chunk for chunk, _ in _normalised_chunks(dataset, dataset.train, config.chunks)]
        made = fast.fit(config, chunks) if isinstance(config, FastConfig) else oat.train(config, chunks, work / recipe)
        save(made | {RECIPE: recipe.encode()}, work / config.COMMAND)
        files.publish(work / config.COMMAND, out)


def measure(source: files.PathLike, data: files.PathLike) -> dict[str, Any]:
    """Measures an action tokenizer's token counts and root mean square errors, on a round trip of held-out chunks."""
    tokenizer = open_codec(source)
    dataset = Mixture(data)
    lengths: list[int] = []
    squared_errors: list[list[float]] = []
    by_prefix_length: dict[int, list[float]] = {}
    for chunks, scale in _batches(_normalised_chunks(dataset, dataset.heldout, MEASURED_CHUNKS)):
        columns = len(scale.low)
        codes = tokenizer.encode(chunks)
        lengths += map(len, codes)
        squared_errors += _mean_squared_errors(tokenizer.decode(codes, columns) - chunks, scale).tolist()
        if isinstance(tokenizer, oat.Oat):  # any prefix of its tokens decodes
            for length in range(1, len(codes[0]) + 1):
                errors = tokenizer.decode([row[:length] for row in codes], columns) - chunks
                by_prefix_length.setdefault(length, []).extend((errors**2).mean((1, 2)))
    if not lengths:
        raise UserError(f"{data} has no held-out second of motion; prepare it with a smaller holdout_every")

    result: dict[str, Any] = {
        "codes": tokenizer.size,
        "chunks": len(lengths),
        "tokens": np.mean(lengths),
        "most_tokens": max(lengths),
    }
    names = ("normalised_error", "translation_mm", "rotation_deg", "gripper_error")
    result |= dict(zip(names, np.sqrt(np.mean(squared_errors, axis=0)).tolist(), strict=True))
    if by_prefix_length:
        result["error_by_tokens"] = {
            str(length): float(np.mean(squares) ** 0.5) for length, squares in by_prefix_length.items()
        }
    return result


def _mean_squared_errors(errors: Float[np.ndarray, "B steps action"], scale: Range) -> Float[np.ndarray, "B 4"]:
    """Returns each chunk's mean squared error: normalised, and then in mm², degrees² and the gripper's units."""
    normalised = (errors**2).mean((1, 2))
    physical = (errors * scale.span / 2).reshape(len(errors), -1, ARM_ACTION)
    by_part = np.add.reduceat(physical**2, [0, 3, 6], axis=-1)  # sums over x, y, z; the three angles; the gripper
    return np.column_stack([normalised, by_part.mean(1) * [1000**2, np.degrees(1) ** 2, 1]])


def _batches(chunks: Iterator[tuple[Chunk, Range]]) -> Iterator[tuple[list[Chunk], Range]]:
    """Groups consecutive chunks that were normalised by the same range, at most `BATCH` at a time."""
    for scale, group in itertools.groupby(chunks, key=lambda pair: pair[1]):
        while batch := [chunk for chunk, _ in itertools.islice(group, BATCH)]:
            yield batch, scale


def _normalised_chunks(dataset: Mixture, split: ConcatenatedSplit, count: int) -> Iterator[tuple[Chunk, Range]]:
    """Yields evenly spaced chunks, normalised as in pre-training, each with the range that normalised it."""
    dataset.require_language("an action tokenizer")
    robots = contract.robots_for_datasets(contract.adapt({}, dataset), dataset)
    for position in split.evenly_spaced(count):
        sample = split[position]
        scale = robots[sample.dataset].statistics.actions
        yield scale.normalise(sample.actions), scale
