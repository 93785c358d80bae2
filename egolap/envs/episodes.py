"""The loop that runs many episodes at a time, for evaluation and for RL alike."""

import collections
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from egolap import control
from egolap.envs.hosts import EnvironmentLostError, Hosts
from egolap.errors import JobError, UserError
from egolap.request import Request
from egolap.robot_io import Answer
from egolap.trajectories import EpisodePlan

ATTEMPTS = 2  # at an episode in which the environment crashes or hangs
MAX_GIVEN_UP = 2  # episodes of one request; more mean that the environment is broken
EnvActions = Float[np.ndarray, "steps action"]


@dataclass(kw_only=True)
class Episode:
    """An episode as far as it has got. One decision is one chunk of the environment's steps."""

    plan: EpisodePlan
    slot: int  # its place among the plans
    latest: dict[str, Any] = field(default_factory=dict)  # what the host has reported; see `host.Host`
    rewards: list[float] = field(default_factory=list)  # summed over each decision's steps
    steps: int = 0
    frames: list[Any] = field(default_factory=list)
    seconds: float = 0.0  # in the environment
    error: str = ""  # why it was given up
    notes: Any = None  # whatever `decide` wants to keep of it

    @property
    def done(self) -> bool:
        return bool(self.latest.get("terminated") or self.latest.get("truncated"))

    def request(self, seed: Sequence[int] | None = None) -> Request:
        """What a policy is asked at this moment."""
        seen = self.latest
        return Request(seen["instruction"], seen["images"], seen["state"], frame=seen["frame"], seed=seed)


Decide = Callable[[list[Episode]], list[EnvActions]]


def run_episodes(hosts: Hosts, plans: Sequence[EpisodePlan], decide: Decide, batch: int) -> list[Episode]:
    """Run the episodes, `batch` at a time, and return them in the order of `plans`.

    If an environment crashes or hangs, all begin again, so a passing fault changes nothing in the result. An episode in
    which that happens twice is given up, and comes back with its `error`.
    """
    losses: collections.Counter[int] = collections.Counter()
    errors: dict[int, str] = {}
    while True:
        episodes = [Episode(plan=plan, slot=slot, error=errors.get(slot, "")) for slot, plan in enumerate(plans)]
        try:
            _run(hosts, [episode for episode in episodes if not episode.error], decide, batch)
            return episodes
        except EnvironmentLostError as lost:
            hosts.close()
            losses[lost.slot] += 1
            if losses[lost.slot] == ATTEMPTS:
                errors[lost.slot] = str(lost)
            if len(errors) > MAX_GIVEN_UP or len(errors) == len(plans):
                plan = plans[lost.slot]
                raise JobError(f"{plan.task} keeps failing, last with the seed {plan.seed}: {lost}") from lost


def steps_per_decision(episode: Episode, replan_seconds: float) -> int:
    """How many of the environment's steps pass before the policy is asked again."""
    return max(1, round(replan_seconds * episode.latest["rate"]))


def takes_rows(episode: Episode, answer: Answer) -> bool:
    """Whether the environment takes a chunk's rows as they are, since it has an imported model's own action space."""
    return not answer.native and episode.latest["action_shape"] == answer.actions.shape[1:]


def executed_rows(episode: Episode, answer: Answer, replan_seconds: float) -> int:
    """How many of a chunk's rows affect the environment."""
    rows, steps = len(answer.actions), steps_per_decision(episode, replan_seconds)
    if takes_rows(episode, answer):
        return min(rows, steps)
    return min(rows, math.ceil(round(rows * steps / episode.latest["rate"], 6)))


def follow(episode: Episode, answer: Answer, replan_seconds: float) -> EnvActions:
    """Turn a chunk into the environment's actions, one for each step until the policy is asked again."""
    steps = steps_per_decision(episode, replan_seconds)
    if takes_rows(episode, answer):
        return answer.actions[:steps]
    if episode.latest["action_shape"] == answer.actions.shape[1:]:
        raise UserError(
            f"{episode.plan.task} takes an imported model's own actions, and this checkpoint gives tool poses; "
            "use one that `egolap import` made"
        )
    if answer.frame is None:
        raise UserError(
            f"this imported model's actions are not tool motions, and {episode.plan.task} does not take them as they "
            f"are; give it an action_space of shape {answer.actions.shape[1:]}, or run `egolap pretrain --init` first"
        )
    return control.targets(episode.latest["state"], answer.actions, answer.frame, episode.latest["rate"])[:steps]


def _run(hosts: Hosts, episodes: list[Episode], decide: Decide, batch: int) -> None:
    waiting = collections.deque(episodes)
    running: list[Episode] = []
    while running or waiting:
        while waiting and len(running) < batch:
            running.append(waiting.popleft())
            _reset(hosts, running[-1])
        for episode, actions in zip(running, decide(running), strict=True):
            _step(hosts, episode, actions)
        running = [episode for episode in running if not episode.done]


def _reset(hosts: Hosts, episode: Episode) -> None:
    started = time.perf_counter()
    episode.latest = hosts.reset(episode.slot, episode.plan.task, episode.plan.seed)
    episode.seconds += time.perf_counter() - started


def _step(hosts: Hosts, episode: Episode, actions: EnvActions) -> None:
    plan, started = episode.plan, time.perf_counter()
    left = plan.max_steps - episode.steps
    reply = hosts.step(episode.slot, plan.task, actions[:left].tolist(), len(actions) >= left, plan.film)
    episode.latest |= reply
    episode.rewards.append(sum(reply["rewards"]))
    episode.steps += len(reply["rewards"])
    episode.frames += reply["frames"]
    episode.seconds += time.perf_counter() - started
