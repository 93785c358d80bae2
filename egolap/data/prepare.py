"""`egolap data prepare`: episodes to a training set."""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from tqdm import tqdm

from egolap import files
from egolap.data import dataset, images, windows
from egolap.data.episode import CAMERAS, Episode
from egolap.data.spec import Layout, Spec
from egolap.data.statistics import Range, Statistics
from egolap.errors import UserError

STATISTICS_WINDOWS = 50_000  # percentiles are exact up to here, and taken from evenly spaced windows beyond
SPARE_VIDEO_FRAMES = 1  # recorders often write one frame after the last row


def prepare(source: files.PathLike, spec: Spec, out: files.PathLike, urdf: Path | None = None) -> dataset.Dataset:
    from egolap.data.lerobot import LeRobot  # only this reader needs a video decoder

    recording = LeRobot(Path(source), spec, urdf)
    return write_set(Path(source).resolve().name, recording.indices, recording.read, spec, out)


def write_set(
    name: str,
    indices: Sequence[int],
    read: Callable[[int], Episode],
    layout: Layout,
    out: files.PathLike,
    rationale_source: str = "",
) -> dataset.Dataset:
    """Holds one episode for each core in memory."""
    if all(index % layout.holdout_every == 0 for index in indices):
        raise UserError(f"no episode is left to train on: those at multiples of {layout.holdout_every} are held out")
    with files.new_folder(out) as folder:
        pool = ThreadPoolExecutor(min(32, os.cpu_count() or 1))
        try:
            written = pool.map(lambda index: _write_episode(read(index), layout, folder), indices)
            entries = list(tqdm(written, "episodes", len(indices), disable=None))
        finally:
            pool.shutdown(cancel_futures=True)
        first = entries[0]
        for entry, key in itertools.product(entries, ("arms", "cameras", "fps")):
            if entry[key] != first[key]:
                raise UserError(f"episodes {first['episode']} and {entry['episode']} differ in their {key}")
        index = pa.Table.from_pylist(entries).drop_columns(["arms", "cameras", "fps"])
        _write_info(
            folder, index, name=name, category="one-arm" if first["arms"] == 1 else "two-arm", fps=first["fps"],
            rationale_source=rationale_source, frame=layout.frame, cameras=first["cameras"],
            statistics=_statistics(dataset.split(folder, index, "train")),
        )  # fmt: skip
    return dataset.Dataset(out)


def relabel(
    source: dataset.Dataset, out: files.PathLike, rationales: Callable[[int, int], list[str]], rationale_source: str
) -> None:
    """A copy of a set. `rationales` gets an episode's index and length, and gives a text for each window."""
    with files.new_folder(out) as folder:
        entries = source.index.to_pylist()
        for entry in entries:
            table = dataset.read_episode(source.folder, entry["episode"])
            texts = pa.array(rationales(entry["episode"], len(table)), pa.string())
            entry |= _store(folder, entry["episode"], table.drop_columns("rationale").append_column("rationale", texts))
        info = source.info.model_dump(exclude={"index_digest"}) | {"rationale_source": rationale_source}
        _write_info(folder, pa.Table.from_pylist(entries), **info)


def _write_episode(episode: Episode, layout: Layout, folder: Path) -> dict[str, Any]:
    count, arms = episode.grippers.shape
    cameras = [camera for camera in CAMERAS if camera in episode.images]
    pictures = [[images.compress(image, layout.image_size) for image in episode.images[name]] for name in cameras]
    for camera, jpegs in zip(cameras, pictures, strict=True):
        if not count <= len(jpegs) <= count + SPARE_VIDEO_FRAMES:
            raise UserError(f"episode {episode.index} has {count} poses but {len(jpegs)} {camera} images; repair it")
    table = pa.table(
        {
            "instruction": pa.array(episode.instructions, pa.string()),
            "rationale": pa.array(episode.rationales or [""] * count, pa.string()),
            "state": _rows(windows.states(episode)),
            "actions": _rows(windows.chunks(episode, layout.frame)),
            "images": pa.array([[jpegs[t] for jpegs in pictures] for t in range(count)], pa.list_(pa.large_binary())),
        }
    )
    heldout = episode.index % layout.holdout_every == 0
    if heldout:  # a window that runs past the end is padded with stillness, which is no measured target
        table = table.slice(0, max(0, count - math.ceil(episode.fps)))
    entry = {"episode": episode.index, "split": "heldout" if heldout else "train"}
    return entry | _store(folder, episode.index, table) | {"arms": arms, "cameras": cameras, "fps": episode.fps}


def _store(folder: Path, episode: int, table: pa.Table) -> dict[str, Any]:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    content, file = memoryview(sink.getvalue()), dataset.episode_file(folder, episode)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return {"windows": len(table), "bytes": len(content), "digest": xxhash.xxh3_128_hexdigest(content)}


def _rows(values: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(values.astype(np.float32).ravel(), values[0].size)


def _statistics(train: dataset.Split) -> Statistics:
    seen = (train[position] for position in train.spread(STATISTICS_WINDOWS))
    states, actions = zip(*((window.state.copy(), window.actions.copy()) for window in seen), strict=True)
    return Statistics(state=Range.of(np.stack(states)), actions=Range.of(np.stack(actions)))


def _write_info(folder: Path, index: pa.Table, **fields: Any) -> None:
    pq.write_table(index, folder / dataset.INDEX)
    info = dataset.SetInfo(**fields, index_digest=xxhash.xxh3_128_hexdigest((folder / dataset.INDEX).read_bytes()))
    (folder / dataset.INFO).write_text(info.model_dump_json(indent=1), encoding="utf-8")
