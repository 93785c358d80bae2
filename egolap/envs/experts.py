"""Records a benchmark's scripted experts as a training set."""

import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from egolap import files, process
from egolap.config.closed_loop import EnvironmentConfig
from egolap.config.model import ARM_STATE
from egolap.data.dataset import Dataset
from egolap.data.episode import Commands, Episode
from egolap.data.prepare import write_set
from egolap.data.spec import Layout
from egolap.envs.hosts import EnvironmentLostError, Hosts
from egolap.errors import JobError
from egolap.language import frames

LEAST_HOLDOUT_EVERY = 50  # a benchmark allows few demonstrations, and is judged in closed loop anyway


def record(name: str, tasks: Sequence[str], episodes: int, out: files.PathLike, note: str) -> Dataset:
    """Writes `episodes` demonstrations to `out`, in which the tasks take turns."""
    config = EnvironmentConfig()
    # Each task keeps to one process, so that the memory for loaded tasks does not grow with the cores.
    processes = [(Hosts(config.python, config.seconds), threading.Lock()) for _ in range(process.cores())]

    def read(index: int) -> Episode:
        turn = index % len(tasks)
        task, (hosts, lock) = tasks[turn], processes[turn % len(processes)]
        try:
            with lock:
                return as_episode(index, hosts.demonstrate(index, task))
        except EnvironmentLostError as lost:
            raise JobError(f"{task} broke in demonstration {index}: {lost}") from lost

    # Coprime with the number of tasks, so that each has its turn to be held out.
    holdout_every = next(n for n in itertools.count(LEAST_HOLDOUT_EVERY) if math.gcd(n, len(tasks)) == 1)
    layout = Layout(frame="base", holdout_every=holdout_every)
    try:
        return write_set(name, range(episodes), read, layout, out, notes=[note])
    finally:
        for hosts, _ in processes:
            hosts.close()


def as_episode(index: int, recording: dict[str, Any]) -> Episode:
    """Converts what an adapter's `demonstrate` returns."""
    positions, rotations, grippers = _poses(recording["states"])
    return Episode(
        index=index,
        fps=recording["fps"],
        positions_m=positions,
        rotations=rotations,
        grippers=grippers,
        commands=Commands(*_poses(recording["commands"])),
        images=recording["images"],
        instructions=[recording["instruction"]] * len(positions),
    )


def _poses(states: Float[np.ndarray, "T state"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    arms = states.reshape(len(states), -1, ARM_STATE).astype(float)
    return arms[..., :3], frames.from_six_d(arms[..., 3:9]), arms[..., 9]
