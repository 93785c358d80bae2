"""An SQLite store of the model's replies, so that none is paid for twice."""

import json
import sqlite3
import threading
from pathlib import Path
from typing import Any

import xxhash

from egolap.annotation.questions import Question
from egolap.data.dataset import Sample


class Labels:
    """The stored replies to one question. `request` is all else that they depend on, such as dataset and model."""

    def __init__(self, file: Path, question: Question, request: list[Any]) -> None:
        self._scope = xxhash.xxh3_64_hexdigest(json.dumps([*request, question.instructions]).encode())
        self._table = question.table
        self._fields = question.fields
        self._lock = threading.Lock()
        self._store = sqlite3.connect(file, check_same_thread=False, isolation_level=None)
        self._store.execute(
            f"CREATE TABLE IF NOT EXISTS {self._table} "
            f"(scope, episode, frame, model, {', '.join(self._fields)}, PRIMARY KEY (scope, episode, frame))"
        )

    def add(self, sample: Sample, model: str, texts: tuple[str, str]) -> None:
        """Stores the reply for one sample. Blank texts mark an unusable one."""
        self._run(f"INSERT INTO {self._table} VALUES (?, ?, ?, ?, ?, ?)", sample.episode, sample.frame, model, *texts)

    def of(self, episode: int, field: str) -> dict[int, str]:
        """Returns one field of an episode's labels, by frame, in order."""
        query = f"SELECT frame, {field} FROM {self._table} WHERE scope = ? AND episode = ? ORDER BY frame"
        return dict(self._run(query, episode))

    def counts(self) -> dict[str, int]:
        """Counts the anchors that are labelled, and those whose reply was unusable."""
        ((asked, unusable),) = self._run(
            f"SELECT count(*), total({self._fields[1]} = '') FROM {self._table} WHERE scope = ?"
        )
        return {"labelled": asked - int(unusable), "unusable": int(unusable)}

    def forget_unusable(self, unless_asked_as: str = "") -> None:
        """Deletes unusable replies, so that they are asked again, except those asked as `unless_asked_as`."""
        self._run(
            f"DELETE FROM {self._table} WHERE scope = ? AND {self._fields[1]} = '' AND model != ?", unless_asked_as
        )

    def close(self) -> None:
        """Closes the database."""
        self._store.close()

    def _run(self, query: str, *values: Any) -> list[Any]:
        """Runs a query whose first parameter is this store's scope."""
        with self._lock:
            return self._store.execute(query, (self._scope, *values)).fetchall()
