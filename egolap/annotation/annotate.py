"""`egolap annotate`: a copy of a set, with model-labelled rationales on its training episodes."""

import bisect
import collections
import contextlib
import json
import sqlite3
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import xxhash
from tqdm import tqdm

from egolap import files
from egolap.annotation.anchors import anchors
from egolap.annotation.annotator import INSTRUCTIONS, Annotator, AnnotatorConfig
from egolap.config.model import Conventions
from egolap.data import prepare, windows
from egolap.data.dataset import Dataset, Window
from egolap.errors import JobError, UserError
from egolap.language import grammar

HISTORY = 3  # earlier commands in a request
MAX_UNUSABLE = 20  # replies in a row; beyond that, the model cannot do the job and asking on only costs money


class Labels:
    """Replies that have been paid for, each stored as it arrives. They are keyed by all that went into the request."""

    def __init__(self, file: Path, scope: str) -> None:
        self._scope, self._lock = scope, threading.Lock()
        self._store = sqlite3.connect(file, check_same_thread=False, isolation_level=None)
        self._store.execute(
            "CREATE TABLE IF NOT EXISTS labels "
            "(scope, episode, frame, model, seen, rationale, PRIMARY KEY (scope, episode, frame))"
        )

    def add(self, window: Window, model: str, seen: str, rationale: str) -> None:
        row = (self._scope, window.episode, window.frame, model, seen, rationale)
        with self._lock:
            self._store.execute("INSERT INTO labels VALUES (?, ?, ?, ?, ?, ?)", row)

    def of(self, episode: int) -> dict[int, str]:
        query = "SELECT frame, rationale FROM labels WHERE scope = ? AND episode = ? ORDER BY frame"
        with self._lock:
            return dict(self._store.execute(query, (self._scope, episode)))

    def counts(self) -> dict[str, int]:
        query = "SELECT total(rationale != ''), total(rationale = '') FROM labels WHERE scope = ?"
        with self._lock:
            labelled, unusable = self._store.execute(query, (self._scope,)).fetchone()
        return {"labelled": int(labelled), "unusable": int(unusable)}

    def forget_unusable(self) -> None:
        with self._lock:
            self._store.execute("DELETE FROM labels WHERE scope = ? AND rationale = ''", (self._scope,))

    def close(self) -> None:
        self._store.close()


def annotate(source: files.PathLike, out: files.PathLike, config: AnnotatorConfig) -> dict[str, Any]:
    dataset, out, annotator = Dataset(source), Path(out).expanduser().absolute(), Annotator(config)
    dataset.verify()
    files.check_free(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    file = out.with_name(f"{out.name}.labels.sqlite")
    scope = xxhash.xxh3_64_hexdigest(
        json.dumps([dataset.digest, config.model, config.stride_seconds, INSTRUCTIONS]).encode()
    )
    try:
        with filelock.FileLock(f"{file}.lock", timeout=0), contextlib.closing(Labels(file, scope)) as labels:
            counts = _label(dataset, config, annotator, labels)
            credit = f"model-labelled by {config.model}"
            prepare.relabel(
                dataset, out, lambda episode, frames: {"rationale": _spread(labels.of(episode), frames)}, credit
            )
    except filelock.Timeout:
        raise UserError(f"another job is annotating into {out}; wait for it") from None
    except sqlite3.Error as error:
        raise JobError(f"{file}: {error}") from error
    return {"set": str(out), "labels": str(file), "model": config.model} | counts


def _label(dataset: Dataset, config: AnnotatorConfig, annotator: Annotator, labels: Labels) -> dict[str, int]:
    """An anchor without a usable reply is stored as blank, so that it is not paid for again."""

    def ask(window: Window, command: str, history: list[str]) -> bool:
        reply = annotator.explain(window, command, history)
        labels.add(window, config.model, *((reply.seen, reply.rationale) if reply else ("", "")))
        return reply is not None

    waiting: collections.deque[Future[bool]] = collections.deque()
    pool, unusable = ThreadPoolExecutor(config.concurrency), 0
    try:
        for request in _requests(dataset, config, labels):
            waiting.append(pool.submit(ask, *request))
            if len(waiting) > config.concurrency:
                unusable = 0 if waiting.popleft().result() else unusable + 1
            if unusable == MAX_UNUSABLE:
                break
        for reply in waiting:
            reply.result()
    finally:
        pool.shutdown(cancel_futures=True)  # requests under way are paid for, so they are awaited and stored
    if unusable == MAX_UNUSABLE or not labels.counts()["labelled"]:
        labels.forget_unusable()
        raise JobError(
            f"{config.model} keeps replying without the JSON asked for; raise max_tokens, or use another model"
        )
    return labels.counts()


def _requests(dataset: Dataset, config: AnnotatorConfig, labels: Labels) -> Iterator[tuple[Window, str, list[str]]]:
    stride = max(1, round(config.stride_seconds * dataset.info.fps))
    for episode in tqdm(dataset.train.episodes(), "episodes", len(dataset.train.indices), disable=None):
        done, history = labels.of(episode[0].episode), list[str]()
        for frame in anchors(np.stack([window.state for window in episode]), stride):
            window = episode[frame]
            history.append(grammar.write(windows.net_motion(window.actions), window.grippers, Conventions()))
            if window.frame not in done:
                yield window, history[-1], history[-1 - HISTORY : -1]


def _spread(by_anchor: dict[int, str], frames: list[int]) -> list[str]:
    """A frame has the rationale of the anchor that began its segment."""
    starts, texts = list(by_anchor), ["", *by_anchor.values()]
    return [texts[bisect.bisect_right(starts, frame)] for frame in frames]
