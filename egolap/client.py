"""A robot's control loop, for `egolap serve`.

This file imports nothing of egolap, and runs on Python 3.10 or later. Copy it to the robot's computer, which then needs
only NumPy, msgpack and websockets 15 or later.
"""

import contextlib
import itertools
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import msgpack
import numpy as np
from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect

BLEND_SECONDS = 0.15  # over which one chunk gives way to the next
log = logging.getLogger(__name__)


class RefusedError(Exception):
    """The server refused a request. The message says why."""


class Plan:
    """The targets that are still to be played: one row for each step of the controller."""

    def __init__(self, reply: Mapping[str, Any]) -> None:
        self.rows = reply["actions"]
        self.last = self.rows[0]  # the target that the robot has
        self.played = 0  # rows, without the steps in which the robot was held
        self._top_steps = np.array(reply["top_speeds"], float) / reply["rate"]  # NaN for grippers and rotations
        self._continuous = ~np.isnan(self._top_steps)
        self._blend_steps = max(1, round(BLEND_SECONDS * reply["rate"]))

    def take_over(self, chunk: np.ndarray, played_before: int) -> None:
        """Goes on with a chunk that was asked for after `played_before` rows, less the rows played since."""
        new = chunk[self.played - played_before :]
        old = np.vstack([self.last, self.rows])
        old = old[np.minimum(np.arange(1, len(new) + 1), len(old) - 1)]  # its end is held
        weights = np.minimum(np.arange(1, len(new) + 1) / self._blend_steps, 1)[:, None]
        self.rows = np.where(self._continuous, old + weights * (new - old), new)

    def stop(self) -> None:
        """Drops what is left, so that the robot holds still."""
        self.rows = self.rows[:0]

    def step(self) -> np.ndarray:
        """Returns the next target, within the top speeds. With none left, that is the last one again."""
        if len(self.rows):
            row, self.rows = self.rows[0], self.rows[1:]
            limited = row.clip(self.last - self._top_steps, self.last + self._top_steps)
            self.last = np.where(self._continuous, limited, row)
            self.played += 1
        return self.last


class Client:
    """A connection to a server. `token` is by default `EGOLAP_TOKEN`, and `timeout` is in seconds, for each request."""

    def __init__(
        self,
        address: str = "ws://127.0.0.1:8000",
        token: str | None = None,
        embodiment: str | None = None,
        timeout: float = 10,
    ) -> None:
        self._address, self._embodiment, self._timeout = address, embodiment, timeout
        self._token = os.environ.get("EGOLAP_TOKEN", "") if token is None else token
        self._worker = ThreadPoolExecutor(1)  # all requests take turns on it
        self._link: ClientConnection | None = None
        self._opened = contextlib.ExitStack()
        self.metadata: dict[str, Any] = {}
        self.reply: dict[str, Any] = {}  # the latest, with its `unreachable` and `limited`
        self._worker.submit(self._exchange, None).result()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connection."""
        self._opened.close()
        self._worker.shutdown()

    def drive(
        self,
        task: str,
        observe: Callable[[], Mapping[str, Any]],
        rate: float | None = None,
        replan_seconds: float = 1 / 3,
    ) -> Iterator[dict[str, float]]:
        """Yields the robot's targets by name, `rate` times a second, until the caller leaves its loop.

        `observe` returns an observation with the keys and units of the robot's recordings. A new chunk is asked for
        every `replan_seconds`, while the last one plays. If the server goes away, the last target is repeated until it
        is back with the same checkpoint.
        """
        fields = {"task": task, "rate": rate, "embodiment": self._embodiment}
        self.reply = {}
        self._note(self._ask({**observe(), **fields}).result())
        plan, names, steps_a_second = Plan(self.reply), self.reply["names"], self.reply["rate"]
        replan_steps = max(1, math.floor(round(replan_seconds * steps_a_second, 6)))
        pending: Future[dict[str, Any]] | None = None
        asked_at, played_before, holding = 0, 0, False
        for step in _ticks(steps_a_second):
            if pending and pending.done():
                try:
                    self._note(pending.result())
                    plan.take_over(self.reply["actions"], played_before)
                    holding = False
                except ConnectionError as error:
                    if not holding:
                        log.warning("%s; holding still", error)
                    plan.stop()
                    holding = True
                pending = None
            if not pending and step - asked_at >= replan_steps:
                pending = self._ask({**observe(), **fields, "last_action": plan.last})
                asked_at, played_before = step, plan.played
            yield dict(zip(names, plan.step().tolist(), strict=True))

    def _ask(self, request: Mapping[str, Any]) -> Future[dict[str, Any]]:
        """Sends a request in the background. It is packed at once, since a camera may reuse its buffer."""
        return self._worker.submit(self._exchange, msgpack.packb(request, default=_pack_array))

    def _note(self, reply: dict[str, Any]) -> None:
        if reply["unreachable"] and not self.reply.get("unreachable"):
            log.warning(
                "the policy's target is out of reach, by %.1f cm and %.0f°", reply["miss_cm"], reply["miss_deg"]
            )
        self.reply = reply

    def _exchange(self, request: bytes | None) -> dict[str, Any]:
        """Connects if need be, and returns the reply to `request` if there is one."""
        try:
            link = self._link = self._link or self._connect()
            if request is None:
                return {}
            link.send(request)
            return _unpack(link.recv(self._timeout))
        except (OSError, WebSocketException) as error:  # a timeout is an OSError
            self._link = None
            self._opened.close()
            raise ConnectionError(f"no answer from the server ({error})") from error

    def _connect(self) -> ClientConnection:
        headers = {"Authorization": f"Api-Key {self._token}"} if self._token else None
        options: dict[str, Any] = {
            "open_timeout": self._timeout,
            "close_timeout": 1,
            "compression": None,
            "proxy": None,
        }
        link = self._opened.enter_context(connect(self._address, additional_headers=headers, **options))
        metadata = _unpack(link.recv(self._timeout))
        if self.metadata and metadata != self.metadata:
            raise RefusedError("the server came back with another checkpoint; start the client again")
        self.metadata = metadata
        return link


def _ticks(rate: float) -> Iterator[int]:
    """Counts steps at `rate`. After a late one it does not hurry, since that would speed the robot up."""
    due = time.monotonic()
    for step in itertools.count():
        yield step
        due = max(due + 1 / rate, time.monotonic())
        time.sleep(max(0, due - time.monotonic()))


def _pack_array(value: Any) -> Any:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"an observation holds numbers and arrays, not a {type(value).__name__}")
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def _unpack(frame: bytes | str) -> dict[str, Any]:
    if isinstance(frame, str):
        raise RefusedError(frame)
    fields = msgpack.unpackb(frame)
    if packed := fields.get("actions"):
        fields["actions"] = np.frombuffer(packed[b"data"], packed[b"dtype"]).reshape(packed[b"shape"])
    return fields
