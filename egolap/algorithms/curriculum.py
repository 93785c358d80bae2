"""Which episodes to run next: more of the tasks that still fail, and none for much longer than a success takes."""

import math
import statistics
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from egolap.config.task_rl import TrainingEnvironmentConfig
from egolap.trajectories import EpisodePlan, Trajectory

RECENT = 50  # episodes of a task, or successes, by which it is judged
LEAST_SUCCESSES = 3  # from which their length is trusted
LAYOUTS = 3_000_000, 2**31  # demonstrations, selection and evaluation have the seeds below


def task_shares(outcomes: Sequence[Sequence[bool]], focus: float) -> Float[np.ndarray, " tasks"]:
    """Mixes an even spread with one in proportion to the square of each task's failure rate.

    Exploration makes even a solved task fail at times, and without the square many such would outweigh a hard one.
    """
    failures = np.array([(len(each) - sum(each) + 1) / (len(each) + 2) for each in outcomes]) ** 2
    return (1 - focus) / len(outcomes) + focus * failures / failures.sum()


def systematic_sample(shares: Float[np.ndarray, " tasks"], count: int, offset: float) -> Int[np.ndarray, " count"]:
    """Draws `count` indices, each within one of its expected number. `offset` is uniform in [0, 1)."""
    return np.searchsorted(np.cumsum(shares)[:-1], (np.arange(count) + offset) / count, side="right")


def step_limit(successes: Sequence[int], config: TrainingEnvironmentConfig) -> int:
    """The most steps that an episode gets, given the lengths of its task's successes. A stuck robot teaches little."""
    if not config.patience or len(successes) < LEAST_SUCCESSES:
        return config.max_steps
    return min(config.max_steps, math.ceil(config.patience * statistics.median(successes)))


def plan_episodes(
    config: TrainingEnvironmentConfig,
    tasks: Sequence[str],
    history: Sequence[Trajectory],
    count: int,
    generator: np.random.Generator,
) -> list[EpisodePlan]:
    """Plans `count` episodes on new layouts. Tasks are shuffled, so that requests take about equally long."""
    by_task: dict[str, list[Trajectory]] = {task: [] for task in tasks}
    for episode in history:
        by_task[episode.task].append(episode)
    shares = task_shares([[each.success for each in own[-RECENT:]] for own in by_task.values()], config.focus)
    limits = [step_limit([each.steps for each in own if each.success][-RECENT:], config) for own in by_task.values()]
    chosen = generator.permutation(systematic_sample(shares, count, generator.random()))
    seeds = generator.integers(*LAYOUTS, count).tolist()
    return [EpisodePlan(task=tasks[i], seed=seed, max_steps=limits[i]) for i, seed in zip(chosen, seeds, strict=True)]
