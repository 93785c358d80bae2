"""The episodes of recent steps. The run's Parquet files hold them, so a resume or a fork finds the same replay."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from egolap.errors import UserError
from egolap.runs import records
from egolap.runs.folder import RunFolder
from egolap.trajectories import TaskShapes, Trajectory

SCALARS = ("task", "seed", "success", "progress", "steps", "terminated", "error")
ARRAYS = ("rewards", "actions", "features")  # each flattened, decision after decision


class Replay:
    """Keeps in memory the `length` latest steps, and `margin` before them for a caller that lags by staleness."""

    def __init__(self, run: RunFolder, shapes: TaskShapes, length: int, margin: int) -> None:
        self._run, self._shapes, self._length, self._margin = run, shapes, length, margin
        self._steps: dict[int, Sequence[Trajectory]] = {}

    def add(self, step: int, trajectories: Sequence[Trajectory]) -> None:
        """Keep a step's episodes in memory. `write` makes them last."""
        oldest = step - self._length - self._margin
        self._steps = {old: kept for old, kept in self._steps.items() if oldest <= old < step} | {step: trajectories}

    def up_to(self, step: int, length: int) -> list[Trajectory]:
        """The episodes of the `length` steps that end with `step`, oldest first, without any that were given up."""
        steps = range(max(1, step - min(length, self._length) + 1), step + 1)
        self._steps |= {each: self._read(each) for each in steps if each not in self._steps}
        return [episode for each in steps for episode in self._steps[each] if not episode.error]

    def write(self, step: int, version: int, trajectories: Sequence[Trajectory]) -> None:
        """Write a step's file, with a row for each episode."""
        columns: dict = {"step": [step] * len(trajectories), "version": [version] * len(trajectories)}
        columns |= {name: [getattr(each, name) for each in trajectories] for name in SCALARS}
        columns["truncated"] = [not each.terminated and not each.error for each in trajectories]
        columns["reward"] = [each.total_reward for each in trajectories]
        for name in ARRAYS:
            columns[name] = pa.array([getattr(each, name).ravel() for each in trajectories], pa.list_(pa.float32()))
        records.write_table(records.step_file(self._run, step), pa.table(columns))

    def _read(self, step: int) -> list[Trajectory]:
        file = records.step_file(self._run, step)
        if not file.exists():
            raise UserError(f"{file} is missing, and the critic learns from it; restore it, or begin anew with --init")
        table = records.read_step(file)
        trajectories = []
        for index, scalars in enumerate(table.select(SCALARS).to_pylist()):
            rewards, actions, features = (table[name][index].values.to_numpy() for name in ARRAYS)
            if not scalars["error"] and len(features) != (len(rewards) + 1) * self._shapes.features:
                raise UserError(f"{scalars['task']} gives another state than when {file} was written; change it back")
            actions, features = actions.reshape(-1, self._shapes.columns), features.reshape(-1, self._shapes.features)
            trajectories.append(Trajectory(**scalars, rewards=rewards, actions=actions, features=features))
        return trajectories


def sample_episodes(episodes: Sequence[Trajectory], decisions: int, generator: np.random.Generator) -> list[Trajectory]:
    """Draws whole episodes without replacement, for as long as they have at most so many decisions."""
    order: list[int] = generator.permutation(len(episodes)).tolist()
    totals = np.cumsum([len(episodes[index].rewards) for index in order])
    return [episodes[index] for index, total in zip(order, totals, strict=True) if total <= decisions]
