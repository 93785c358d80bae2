"""Replies that have been paid for, each stored as it arrives."""

import json
import sqlite3
import threading
from pathlib import Path
from typing import Any

import xxhash

from egolap.annotation.questions import Question
from egolap.data.dataset import Sample


class Labels:
    """Of one question. `request` is all else that went into asking it."""

    def __init__(self, file: Path, question: Question, request: list[Any]) -> None:
        self._scope = xxhash.xxh3_64_hexdigest(json.dumps([*request, question.instructions]).encode())
        self._table, self._fields, self._lock = question.table, question.fields, threading.Lock()
        self._store = sqlite3.connect(file, check_same_thread=False, isolation_level=None)
        self._store.execute(
            f"CREATE TABLE IF NOT EXISTS {self._table} "
            f"(scope, episode, frame, model, {', '.join(self._fields)}, PRIMARY KEY (scope, episode, frame))"
        )

    def add(self, window: Sample, model: str, texts: tuple[str, str]) -> None:
        self._run(f"INSERT INTO {self._table} VALUES (?, ?, ?, ?, ?, ?)", window.episode, window.frame, model, *texts)

    def of(self, episode: int, field: str) -> dict[int, str]:
        query = f"SELECT frame, {field} FROM {self._table} WHERE scope = ? AND episode = ? ORDER BY frame"
        return dict(self._run(query, episode))

    def counts(self) -> dict[str, int]:
        ((asked, unusable),) = self._run(
            f"SELECT count(*), total({self._fields[1]} = '') FROM {self._table} WHERE scope = ?"
        )
        return {"labelled": asked - int(unusable), "unusable": int(unusable)}

    def forget_unusable(self, unless_asked_as: str = "") -> None:
        self._run(
            f"DELETE FROM {self._table} WHERE scope = ? AND {self._fields[1]} = '' AND model != ?", unless_asked_as
        )

    def close(self) -> None:
        self._store.close()

    def _run(self, query: str, *values: Any) -> list[Any]:
        with self._lock:
            return self._store.execute(query, (self._scope, *values)).fetchall()
