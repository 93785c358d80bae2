"""The files of a set: one for each episode, and then the index and statistics over all of them."""

import collections
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from egolap.config.base import Settings
from egolap.config.model import CHUNK_STEPS
from egolap.data import dataset, images, traces, windows
from egolap.data.episode import CAMERAS, Camera, Episode
from egolap.data.spec import Layout
from egolap.data.statistics import Range, Statistics
from egolap.errors import UserError

STATISTICS_WINDOWS = 50_000  # percentiles are exact up to here, and taken from evenly spaced windows beyond
SPARE_VIDEO_FRAMES = 1  # recorders often write one frame after the last row
BLANK = images.compress(np.zeros((8, 8, 3), np.uint8), 8)
INDEX_COLUMNS = {"episode", "split", "windows", "bytes", "digest"}


class Entry(Settings):
    """What became of one episode."""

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


def write_episode(episode: Episode, layout: Layout, folder: Path, heldout: bool) -> Entry:
    frames, arms = episode.grippers.shape
    pictures, counts = _pictures(episode, layout.image_size)
    states, chunks = windows.states(episode), windows.chunks(episode, layout.frame)
    reasons = {
        # A window that runs past the end is padded with stillness, which is no measured target.
        "frames_in_a_heldout_last_second": heldout & (np.arange(frames) >= frames - math.ceil(episode.fps)),
        "frames_with_hands_missing": windows.untracked(episode),
        "frames_idle": windows.idle(states, chunks) if layout.drop_idle else False,
    }
    keep = np.ones(frames, bool)
    for reason, dropped in reasons.items():
        counts[reason], keep = int((keep & dropped).sum()), keep & ~np.asarray(dropped)
    rows = np.flatnonzero(keep).tolist()
    columns = {
        "instruction": pa.array([episode.instructions[t] for t in rows], pa.string()),
        "rationale": pa.array([episode.rationales[t] if len(episode.rationales) else "" for t in rows], pa.string()),
        "frame": np.array(rows, np.int32),
        "state": _rows(states[rows]),
        "actions": _rows(chunks[rows]),
        "images": pa.array([[jpegs[t] for jpegs in pictures.values()] for t in rows], pa.list_(pa.large_binary())),
    }
    seen_by = episode.lens if "base" in episode.images and "base" in pictures else None
    grounded = episode.subtasks, episode.boxes, traces.traces(episode, seen_by) if seen_by else ()
    for name, texts in zip(dataset.GROUNDING, grounded, strict=True):
        columns |= {name: pa.array([texts[t] for t in rows], pa.string())} if len(texts) else {}
    stored = store(folder, episode.index, pa.table(columns, metadata={"cameras": " ".join(pictures)}))
    return Entry(
        episode=episode.index, split="heldout" if heldout else "train", arms=arms, fps=episode.fps,
        cameras=list(pictures), counts={"frames": frames} | counts, **stored,
    )  # fmt: skip


def store(folder: Path, episode: int, table: pa.Table) -> dict[str, Any]:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    content, file = memoryview(sink.getvalue()), dataset.episode_file(folder, episode)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return {"windows": len(table), "bytes": len(content), "digest": xxhash.xxh3_128_hexdigest(content)}


def finish(folder: Path, entries: Sequence[Entry], layout: Layout, **fields: Any) -> None:
    skipped, kept = [each for each in entries if each.skipped], [each for each in entries if not each.skipped]
    if not any(each.windows and each.split == "train" for each in kept):
        reason = skipped[0].skipped if skipped else "all are held out, idle or without hands"
        raise UserError(f"no window is left to train on: {reason}")
    for entry in (entry for entry in kept if entry.arms != kept[0].arms):
        raise UserError(f"episodes {kept[0].episode} and {entry.episode} differ in their arms")
    if skipped:
        (folder / dataset.SKIPPED).write_text("".join(f"{each.skipped}\n" for each in skipped), encoding="utf-8")
    cameras = [camera for camera in CAMERAS if any(camera in each.cameras for each in kept)]
    counts = collections.Counter(
        episodes_skipped=len(skipped), episodes_lacking_a_camera=sum(each.cameras != cameras for each in kept)
    )
    for entry in kept:
        counts.update(entry.counts)
    index = pa.Table.from_pylist([each.model_dump(include=INDEX_COLUMNS) for each in kept])
    category = layout.category or ("human" if layout.frame == "head" else ("one-arm", "two-arm")[kept[0].arms - 1])
    write_info(
        folder, index, category=category, fps=kept[0].fps, frame=layout.frame, cameras=cameras, counts=dict(+counts),
        statistics=_statistics(folder, dataset.split(folder, index, "train")), **fields,
    )  # fmt: skip


def write_info(folder: Path, index: pa.Table, **fields: Any) -> None:
    pq.write_table(index, folder / dataset.INDEX)
    info = dataset.SetInfo(**fields, index_digest=xxhash.xxh3_128_hexdigest((folder / dataset.INDEX).read_bytes()))
    (folder / dataset.INFO).write_text(info.model_dump_json(indent=1), encoding="utf-8")


def _pictures(episode: Episode, size: int) -> tuple[dict[Camera, list[bytes]], dict[str, int]]:
    """Publishers fill in an absent camera with black. An episode that is given no camera gets one black image."""
    frames, found, counts = len(episode.grippers), {}, collections.Counter[str]()
    for camera in (camera for camera in CAMERAS if camera in episode.images):
        jpegs = [images.compress(image, size) for image in episode.images[camera]]
        if not frames <= len(jpegs) <= frames + SPARE_VIDEO_FRAMES:
            raise UserError(f"episode {episode.index} has {frames} poses but {len(jpegs)} {camera} images; repair it")
        counts["spare_video_frames"] += len(jpegs) - frames
        if all(map(images.is_black, jpegs[:: max(1, frames // 8)])):
            counts[f"episodes_with_a_black_{camera}_camera"] += 1
        else:
            found[camera] = jpegs
    if episode.images and not found:
        raise UserError(f"episode {episode.index} has only black cameras")
    return found or {"base": [BLANK] * frames}, dict(counts)


def _rows(values: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(values.astype(np.float32).ravel(), math.prod(values.shape[1:]))


def _statistics(folder: Path, train: dataset.Split) -> Statistics:
    seen: dict[str, list[np.ndarray]] = {"state": [], "actions": []}
    episodes, rows = train.locate(np.array(train.spread(STATISTICS_WINDOWS)))
    for episode, places in itertools.groupby(zip(episodes.tolist(), rows.tolist(), strict=True), lambda x: x[0]):
        table, chosen = dataset.read_episode(folder, episode), [row for _, row in places]
        for name, parts in seen.items():
            parts.append(table[name].chunk(0).values.to_numpy().reshape(len(table), -1)[chosen])
    states, actions = map(np.concatenate, seen.values())
    return Statistics(state=Range.of(states), actions=Range.of(actions.reshape(len(actions), CHUNK_STEPS, -1)))
