"""Holds Gymnasium environments, and steps each through a chunk of actions at a time.

This file also runs as a child process in an environment's own interpreter, which may be as old as Python 3.9. So it
imports only Gymnasium and NumPy, and takes and returns plain values.
"""

from __future__ import annotations

import collections
import math
import numbers
import os
import pickle
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

import gymnasium
import numpy as np

PICKLE_PROTOCOL = 5  # a later default might be one that the other end cannot read


class ContractError(Exception):
    """An environment cannot be made, or does not follow the protocol. Trying again would not help."""


class Host:
    """Each running episode has a numbered slot. An environment whose episode has ended is used again."""

    def __init__(self) -> None:
        self._running: dict[int, tuple[str, Any]] = {}
        self._free: dict[str, list[Any]] = collections.defaultdict(list)

    def reset(self, slot: int, task: str, env_id: str, options: dict[str, Any], seed: int) -> dict[str, Any]:
        """Start an episode, and return its first observation with the environment's rate and action shape."""
        env = self._take(task, env_id, options)
        self._running[slot] = task, env
        env.unwrapped.looking = True
        observation, info = env.reset(seed=seed)
        space = getattr(env, "action_space", None)
        return _seen(task, observation, info) | {"rate": _rate(env), "action_shape": getattr(space, "shape", None)}

    def step(self, slot: int, actions: list[list[float]], is_last: bool, film: bool) -> dict[str, Any]:
        """Take `actions` in turn, or until the episode ends. After the episode's last chunk, it is truncated."""
        task, env = self._running[slot]
        rewards, frames = [], []
        for number, action in enumerate(actions, 1):
            env.unwrapped.looking = number == len(actions)  # the policy sees only the last step's images
            observation, reward, terminated, truncated, info = env.step(np.array(action, np.float32))
            rewards.append(float(reward))
            if film and env.render_mode:
                frames.append(np.array(env.render()))
            if terminated or truncated:
                break
        if "success" not in info:
            raise ContractError(f"{task} must report `success` in the info of each step")
        progress = float(info.get("progress", bool(info["success"])))
        if not all(map(math.isfinite, [*rewards, progress])):
            raise ContractError(f"{task} gave a reward or a progress that is not finite")
        if terminated or truncated or is_last:
            self._free[task].append(self._running.pop(slot)[1])
        return _seen(task, observation, info) | {
            "rewards": rewards,
            "terminated": bool(terminated),
            "truncated": bool(truncated or is_last) and not terminated,
            "success": bool(info["success"]),
            "progress": progress,
            "frames": frames,
        }

    def demonstrate(self, index: int, task: str, env_id: str, options: dict[str, Any]) -> dict[str, Any]:
        """Have a benchmark's adapter record its expert."""
        env = self._take(task, env_id, options)
        self._free[task].append(env)
        return env.unwrapped.demonstrate(index)

    def close(self) -> None:
        """Close every environment."""
        for env in [env for _, env in self._running.values()] + [env for free in self._free.values() for env in free]:
            env.close()

    def _take(self, task: str, env_id: str, options: dict[str, Any]) -> Any:
        return self._free[task].pop() if self._free[task] else _make(task, env_id, options)


def _make(task: str, env_id: str, options: dict[str, Any]) -> Any:
    try:
        return gymnasium.make(env_id, render_mode="rgb_array", disable_env_checker=True, **options)
    except gymnasium.error.DependencyNotInstalled as error:
        raise ContractError(f"{task}: {error}") from None
    except (ImportError, TypeError, gymnasium.error.Error) as error:
        raise ContractError(f"cannot make the environment {task}: {error!s:.200}; is it on PYTHONPATH?") from None


def _rate(env: Any) -> float:
    rate = env.metadata.get("render_fps")
    if not isinstance(rate, numbers.Real) or not 0 < float(rate) < math.inf:
        raise ContractError("the environment must give its steps a second, as metadata['render_fps']")
    return round(float(rate), 6)


def _seen(task: str, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
    """Copy what is observed, since an environment may write into the same arrays at its next step."""
    try:
        images = {camera: _copy(image) for camera, image in observation["images"].items()}
        seen = {"instruction": observation["instruction"], "images": images, "state": np.array(observation["state"])}
    except (LookupError, TypeError, AttributeError):
        raise ContractError(f"{task} must observe a dict of `instruction`, `images` and `state`") from None
    privileged = np.array(info.get("privileged", ()), np.float32).ravel()
    return seen | {"frame": observation.get("action_frame"), "privileged": privileged}


def _copy(image: Any) -> Any:
    return np.array(image) if hasattr(image, "__array__") else image


def _follow_parent(parent: int) -> None:
    """End this process and its own children once the parent is gone, even if an environment hangs."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def serve(descriptor: int, parent: int) -> None:
    """Answer the parent's calls of `Host`'s methods. Any other error ends the process, with its traceback."""
    threading.Thread(target=_follow_parent, args=(parent,), daemon=True).start()
    connection, host = Connection(descriptor), Host()
    while True:
        method, arguments = connection.recv()
        try:
            reply = getattr(host, method)(*arguments)
        except ContractError as error:
            reply = str(error)
        connection.send_bytes(pickle.dumps(reply, PICKLE_PROTOCOL))


if __name__ == "__main__":
    serve(*map(int, sys.argv[-2:]))
