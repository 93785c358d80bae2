"""Tries each environment before RL begins, and measures the job's shapes."""

import contextlib

import numpy as np

from egolap.checkpoints.manifest import ModelMetadata
from egolap.config.closed_loop import EnvironmentConfig
from egolap.envs.episodes import EnvActions, Episode, executed_rows, follow, run_episodes
from egolap.envs.hosts import Hosts
from egolap.errors import JobError
from egolap.robot_io import RobotIO
from egolap.sim import tasks
from egolap.trajectories import EpisodePlan, TaskShapes

STEPS = 3
SPARE_TOKENS = 2  # since other layouts have other instructions


def probe(config: EnvironmentConfig, metadata: ModelMetadata, privileged: bool) -> tuple[TaskShapes, list[str]]:
    """Run a few steps of each task twice, with no model. Returns the shapes, and the tasks that did not repeat."""
    io, names = RobotIO(metadata, config.embodiment or None, 0), tasks.select(config.tasks)
    rows, columns, tokens = [], [], []

    def act(episode: Episode) -> EnvActions:
        processed = io.process(episode.request())
        answer = io.finish(processed, np.zeros(metadata.model.expert.chunk, np.float32))
        rows.append(executed_rows(episode, answer, config.replan_seconds))
        columns.append(processed.robot.action_size)
        tokens.append(len(io.processor.tokenizer.encode(processed.request.instruction)))
        return follow(episode, answer, config.replan_seconds)

    plans = [EpisodePlan(task=name, seed=0, max_steps=STEPS) for name in names for _ in range(2)]
    with contextlib.closing(Hosts(config.python, config.seconds, metadata)) as hosts:
        episodes = run_episodes(hosts, plans, lambda running: list(map(act, running)), batch=1)
    for episode in episodes:
        if episode.error:
            raise JobError(f"{episode.plan.task} fails in its first steps: {episode.error}")

    sizes = [episode.latest["privileged"].size for episode in episodes]
    privileged = privileged and min(sizes) > 0
    state = max(episode.latest["state"].size for episode in episodes)
    shapes = TaskShapes(
        rows=max(rows),
        columns=max(columns),
        features=len(names) + (max(sizes) if privileged else metadata.model.trunk.width + state),
        privileged=privileged,
        instruction_tokens=max(tokens) + SPARE_TOKENS,
    )
    pairs = zip(episodes[::2], episodes[1::2], strict=True)
    return shapes, [first.plan.task for first, second in pairs if not _are_alike(first, second)]


def _are_alike(first: Episode, second: Episode) -> bool:
    ours, theirs = (
        [each.rewards, each.latest["state"], each.latest["privileged"], *each.latest["images"].values()]
        for each in (first, second)
    )
    return all(map(np.array_equal, ours, theirs))
