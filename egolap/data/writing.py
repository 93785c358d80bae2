"""Writes a dataset's files: one for each episode, and then the index and statistics over all of them."""

import collections
import functools
import hashlib
import itertools
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from jaxtyping import Bool

from egolap.config.base import Settings
from egolap.config.model import ARM_STATE, CHUNK_STEPS
from egolap.data import dataset, joint_space, traces, windows
from egolap.data.episode import CAMERAS, Camera, Episode
from egolap.data.profile import Extent
from egolap.data.reel import Reel
from egolap.data.spec import Layout
from egolap.data.statistics import Range, Statistics
from egolap.errors import UserError
from egolap.language import prompt, tokens

STATISTICS_SAMPLES = 50_000  # percentiles are exact up to here, and taken from evenly spaced samples beyond
BLOCK_FRAMES, BLOCK_BYTES = 1 << 15, 1 << 29  # an episode is worked on and written in blocks, which bound the memory
# A tokenizer may need a token for each byte, and adds two: the start of the text, and a space before it.
LONGEST_INSTRUCTION = (tokens.MAX_PROMPT_TOKENS - 2) - max(
    len(prompt.write_prompt("", frame, np.ones(2 * ARM_STATE)).encode()) for frame in prompt.FRAME_NAMES
)
INDEX_COLUMNS = {"episode", "split", "windows", "bytes", "digest"}


class Entry(Settings):
    """The outcome of writing one episode: its row of the index, or why it was skipped."""

    episode: int
    skipped: str = ""  # why, if it was
    stamp: str = ""  # of its source files, by which a resumed job knows that they are the same
    split: str = ""
    windows: int = 0
    bytes: int = 0
    digest: str = ""
    arms: int = 0
    fps: float = 0
    cameras: list[Camera] = []
    counts: dict[str, int] = {}
    ups: list[list[float]] = []  # by arm, the mean of the tool's up axis in the state's frame
    joints: int = 0  # of each arm, in joint space
    extents: list[Extent] = []  # by arm, of a recorded robot


def write_episode(episode: Episode, layout: Layout, folder: Path, heldout: bool) -> Entry:
    """Cuts an episode into samples, and writes them with their images to the episode's file in `folder`."""
    _check_instructions(episode)
    frames, arms = episode.grippers.shape
    joints = joint_space.count(episode) if layout.frame == "joint" else 0
    counts = collections.Counter(frames=frames)
    with tempfile.TemporaryFile(dir=folder) as scratch:
        reel = Reel(episode, layout.image_size, scratch)
        counts.update(reel.counts | {"frames_dropped_by_the_recorder": episode.dropped_frames})
        stored = _store_blocks(folder, episode.index, _blocks(episode, layout, reel, heldout, counts))
    return Entry(
        episode=episode.index,
        split="heldout" if heldout else "train",
        arms=arms,
        fps=episode.fps,
        cameras=reel.cameras,
        counts=counts,
        ups=_mean_ups(episode),
        joints=joints,
        **stored,
    )


def store(folder: Path, episode: int, table: pa.Table) -> dict[str, Any]:
    """Writes `table` as an episode's file, and returns the index's columns that describe that file."""
    return _store_blocks(folder, episode, iter([table]))


def file_digest(file: Path) -> str:
    """Returns a file's checksum, without reading it into memory all at once."""
    hasher: Any = xxhash.xxh3_128
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, hasher).hexdigest()


def finish(folder: Path, entries: Sequence[Entry], layout: Layout, **fields: Any) -> None:
    """Completes a dataset whose episodes are written, with its index, statistics and metadata (plus `fields`)."""
    skipped = [entry for entry in entries if entry.skipped]
    kept = [entry for entry in entries if not entry.skipped]
    if not any(entry.windows and entry.split == "train" for entry in kept):
        reason = skipped[0].skipped if skipped else "all are held out, idle or without hands"
        raise UserError(f"no window is left to train on: {reason}")
    for entry in kept:
        if (entry.arms, entry.joints) != (kept[0].arms, kept[0].joints):
            raise UserError(f"episodes {kept[0].episode} and {entry.episode} differ in their arms")
    if skipped:
        (folder / dataset.SKIPPED).write_text("".join(f"{entry.skipped}\n" for entry in skipped), encoding="utf-8")

    cameras = [camera for camera in CAMERAS if any(camera in entry.cameras for entry in kept)]
    lacking_a_camera = [entry for entry in kept if entry.cameras != cameras]
    counts = collections.Counter(episodes_skipped=len(skipped), episodes_lacking_a_camera=len(lacking_a_camera))
    for entry in kept:
        counts.update(entry.counts)
    index = pa.Table.from_pylist([entry.model_dump(include=INDEX_COLUMNS) for entry in kept])
    write_info(
        folder,
        index,
        category=layout.category or _default_category(layout, kept[0]),
        fps=kept[0].fps,
        frame=layout.frame,
        joints=kept[0].joints,
        cameras=cameras,
        counts={name: count for name, count in counts.items() if count > 0},
        statistics=_statistics(folder, dataset.split(folder, index, "train")),
        **fields,
    )


def write_info(folder: Path, index: pa.Table, **fields: Any) -> None:
    """Writes a dataset's index, and then its metadata, which holds `fields` and the index's checksum."""
    pq.write_table(index, folder / dataset.INDEX)
    info = dataset.SetInfo(**fields, index_digest=xxhash.xxh3_128_hexdigest((folder / dataset.INDEX).read_bytes()))
    (folder / dataset.INFO).write_text(info.model_dump_json(indent=1), encoding="utf-8")


def _default_category(layout: Layout, entry: Entry) -> str:
    if layout.frame == "head":
        return "human"
    arms = "one-arm" if entry.arms == 1 else "two-arm"
    return f"{arms}-{entry.joints}-joints" if entry.joints else arms


def _check_instructions(episode: Episode) -> None:
    for frame, text in enumerate(episode.instructions):
        if frame and text is episode.instructions[frame - 1]:
            continue
        place = f"episode {episode.index} has, at frame {frame},"
        if not isinstance(text, str) or not any(map(str.isalnum, text)):
            raise UserError(f"{place} the blank instruction {text!r:.40}; give each frame its task, as text")
        if len(text.encode()) > LONGEST_INSTRUCTION:
            raise UserError(
                f"{place} an instruction of {len(text.encode())} bytes ('{text[:40]}…'), and a prompt has room for "
                f"{LONGEST_INSTRUCTION}; shorten it"
            )


def _blocks(
    episode: Episode, layout: Layout, reel: Reel, heldout: bool, counts: collections.Counter[str]
) -> Iterator[pa.Table]:
    """Yields the episode's samples, a block at a time. Those left out are added to `counts`, by their reason."""
    unusable = {
        # A chunk that runs past the end is padded with stillness, which is no measured target.
        "frames_in_a_heldout_last_second": heldout & (episode.ticks + episode.fps > episode.ticks[-1]),
        "frames_with_hands_missing": windows.untracked(episode),
        "frames_before_a_pause": windows.interrupted(episode),
    }
    usable = np.ones(len(episode.ticks), bool)
    for reason, dropped in unusable.items():
        counts[reason] = int((usable & dropped).sum())
        usable &= ~dropped
    size = min(BLOCK_FRAMES, max(1, BLOCK_BYTES // reel.bytes_per_frame))
    for first in range(0, len(usable), size):
        starts = slice(first, first + size)
        table = _block(episode, layout, reel, starts, usable[starts])
        counts["frames_idle"] += int(usable[starts].sum()) - len(table)
        yield table


def _block(episode: Episode, layout: Layout, reel: Reel, starts: slice, keep: Bool[np.ndarray, " T"]) -> pa.Table:
    """Builds the table of the samples that begin at `starts` and are marked in `keep`."""
    if layout.frame == "joint":
        states, chunks = joint_space.states(episode, starts), joint_space.chunks(episode, starts)
        idle: Callable[..., np.ndarray] = functools.partial(joint_space.idle, joints=joint_space.count(episode))
    else:
        states, chunks = windows.states(episode, starts), windows.chunks(episode.commanded, layout.frame, starts)
        idle = windows.idle
    if layout.drop_idle:
        keep = keep & ~idle(states, chunks)
    rows = np.flatnonzero(keep)
    frames = (starts.start + rows).tolist()

    def texts(column: Sequence[str], places: Iterable[int] = frames) -> pa.Array:
        return pa.array([column[t] if len(column) else "" for t in places], pa.string())

    columns = {
        "instruction": texts(episode.instructions),
        "rationale": texts(episode.rationales),
        "frame": np.array(frames, np.int32),
        "state": _rows(states[rows]),
        "actions": _rows(chunks[rows]),
        "images": reel.column(frames),
    }
    subtask, boxes, trace = dataset.GROUNDING
    if len(episode.subtasks):
        columns[subtask] = texts(episode.subtasks)
    if len(episode.boxes):
        columns[boxes] = texts(episode.boxes)
    if episode.lens and "base" in episode.images and "base" in reel.cameras:
        columns[trace] = texts(traces.traces(episode, episode.lens, starts), rows)
    return pa.table(columns, metadata={"cameras": " ".join(reel.cameras)})


def _store_blocks(folder: Path, episode: int, blocks: Iterator[pa.Table]) -> dict[str, Any]:
    file, count = dataset.episode_file(folder, episode), 0
    file.parent.mkdir(parents=True, exist_ok=True)
    block = next(blocks)
    with file.open("wb") as sink, pa.ipc.new_file(sink, block.schema) as writer:
        while block is not None:
            writer.write_table(block)
            count += len(block)
            del block  # before the next one is made
            block = next(blocks, None)
    return {"windows": count, "bytes": file.stat().st_size, "digest": file_digest(file)}


def _mean_ups(episode: Episode) -> list[list[float]]:
    """Returns the mean of each tool's up axis, over evenly spaced frames."""
    states = windows.states(episode, slice(None, None, max(1, len(episode.ticks) // 64)))
    arms = states.reshape(len(states), -1, ARM_STATE)
    return np.cross(arms[..., 3:6], arms[..., 6:9]).mean(0).tolist()


def _rows(values: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(values.astype(np.float32).ravel(), math.prod(values.shape[1:]))


def _statistics(folder: Path, train: dataset.Split) -> Statistics:
    """Measures the percentiles of evenly spaced training samples, without reading their images."""
    columns: dict[str, list[np.ndarray]] = {"state": [], "actions": []}
    episodes, rows = train.locate(np.array(train.evenly_spaced(STATISTICS_SAMPLES)))
    for episode, places in itertools.groupby(zip(episodes.tolist(), rows.tolist(), strict=True), lambda x: x[0]):
        chosen = np.array([row for _, row in places])
        for block in _mapped_blocks(dataset.episode_file(folder, episode)):
            inside = chosen[(chosen >= 0) & (chosen < len(block))]
            for name, parts in columns.items():
                values = block[name].values.to_numpy().reshape(-1, block[name].type.list_size)
                parts.append(values[inside])
            chosen -= len(block)  # now counted from the next block's start
    states = np.concatenate(columns["state"])
    actions = np.concatenate(columns["actions"])
    return Statistics(state=Range.of(states), actions=Range.of(actions.reshape(len(actions), CHUNK_STEPS, -1)))


def _mapped_blocks(file: Path) -> Iterator[pa.RecordBatch]:
    """Yields a file's blocks. Each has a memory mapping of its own, so that the last one's pages are given back."""
    for number in itertools.count():
        with pa.memory_map(str(file)) as source:
            reader = pa.ipc.open_file(source)
            if number == reader.num_record_batches:
                return
            yield reader.get_batch(number)
