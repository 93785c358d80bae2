"""`egolap codec`: making, opening and measuring what turns chunks into tokens."""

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
MEASURED_CHUNKS, BATCH = 8192, 256


class ActionTokenizer(Protocol):
    size: int  # how many codes there are
    files: Mapping[str, bytes]

    def encode(self, chunks: Sequence[Chunk]) -> list[list[int]]: ...

    def decode(self, codes: Sequence[Sequence[int]], columns: int) -> Float[np.ndarray, "B steps action"]: ...


def open_codec(source: files.PathLike, kinds: Sequence[str] = tuple(KINDS)) -> ActionTokenizer:
    """From a folder or a hub name. Only data is read: the code that comes with a released tokenizer never runs."""
    wanted = [name for kind in kinds for name in KINDS[kind].FILES]
    folder = files.path(hub.fetch(source, "model", wanted) if files.is_local(source) else source)
    for kind in (KINDS[kind] for kind in kinds if all((folder / name).exists() for name in KINDS[kind].FILES)):
        content = {name: (folder / name).read_bytes() for name in kind.FILES}
        try:
            return kind(content)
        except Exception as error:  # which is all that `tokenizers` raises
            raise UserError(f"the codec {source} is damaged ({error!s:.100}); make or fetch it again") from None
    needs = ", or ".join(" and ".join(KINDS[kind].FILES) for kind in kinds)
    raise UserError(f"{source} is no {' or '.join(kinds)} codec: that has {needs}")


def save(content: Mapping[str, bytes], folder: files.PathLike) -> None:
    files.path(folder).mkdir(exist_ok=True)
    for name, each in content.items():
        files.write_atomic(files.path(folder) / name, each)


def make(config: FastConfig | OatConfig, data: files.PathLike, out: files.PathLike) -> None:
    """The same call resumes, and does nothing once the codec is whole."""
    out, dataset = files.local(out), Mixture(data)
    recipe = xxhash.xxh3_64_hexdigest((config.model_dump_json() + dataset.digest).encode())
    if (out / RECIPE).is_file() and (out / RECIPE).read_text() == recipe:
        return
    dataset.verify()
    with files.work_folder(out) as work:
        chunks = [chunk for chunk, _ in _chunks(dataset, dataset.train, config.chunks)]
        made = fast.fit(config, chunks) if isinstance(config, FastConfig) else oat.train(config, chunks, work / recipe)
        save(made | {RECIPE: recipe.encode()}, work / config.COMMAND)
        files.publish(work / config.COMMAND, out)


def measure(source: files.PathLike, data: files.PathLike) -> dict[str, Any]:
    """Root mean square errors of held-out chunks after a round trip."""
    codec, dataset = open_codec(source), Mixture(data)
    lengths, squares, by_tokens = list[int](), [], dict[int, list[float]]()
    for scale, group in itertools.groupby(_chunks(dataset, dataset.heldout, MEASURED_CHUNKS), lambda each: each[1]):
        while chunks := [chunk for chunk, _ in itertools.islice(group, BATCH)]:
            codes, columns = codec.encode(chunks), len(scale.low)
            errors = codec.decode(codes, columns) - chunks
            physical = (errors * np.subtract(scale.high, scale.low) / 2).reshape(len(chunks), -1, ARM_ACTION) ** 2
            parts = np.add.reduceat(physical, [0, 3, 6], axis=-1).mean(1) * [1000**2, np.degrees(1) ** 2, 1]
            squares += np.column_stack([(errors**2).mean((1, 2)), parts]).tolist()
            lengths += map(len, codes)
            for kept in range(1, len(codes[0]) + 1) if isinstance(codec, oat.Oat) else ():
                errors = codec.decode([row[:kept] for row in codes], columns) - chunks
                by_tokens.setdefault(kept, []).extend((errors**2).mean((1, 2)))
    if not lengths:
        raise UserError(f"{data} has no held-out second of motion; prepare it with a smaller holdout_every")
    names = ("normalised_error", "translation_mm", "rotation_deg", "gripper_error")
    result = {"codes": codec.size, "chunks": len(lengths), "tokens": np.mean(lengths), "most_tokens": max(lengths)}
    result |= dict(zip(names, np.sqrt(np.mean(squares, axis=0)).tolist(), strict=True))
    ordered = {str(kept): float(np.mean(each) ** 0.5) for kept, each in by_tokens.items()}
    return result | ({"error_by_tokens": ordered} if ordered else {})


def _chunks(dataset: Mixture, part: ConcatenatedSplit, count: int) -> Iterator[tuple[Chunk, Range]]:
    """Normalised as in pre-training."""
    robots = contract.robots_for_datasets(contract.adapt({}, dataset), dataset)
    for window in map(part.__getitem__, part.evenly_spaced(count)):
        scale = robots[window.dataset].statistics.actions
        yield scale.normalise(window.actions), scale
