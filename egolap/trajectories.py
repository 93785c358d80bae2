"""What travels between the roles in RL from task success. A decision is one call of the policy, and its chunk."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from egolap.data.observation import ObservationBatch


@dataclass(frozen=True, kw_only=True)
class TaskShapes:
    """The sizes that a checkpoint and its environments give a job."""

    rows: int  # of a chunk that are executed
    columns: int  # of a chunk that the robot uses
    features: int  # that the critic reads
    privileged: bool  # whether those are the true state, and not the trunk's
    instruction_tokens: int


@dataclass(frozen=True, kw_only=True)
class EpisodePlan:
    """Which episode to run."""

    task: str
    seed: int  # of its layout
    max_steps: int
    film: bool = False


@dataclass(frozen=True, kw_only=True)
class Trajectory:
    """One episode of T decisions, with all that a critic learns from."""

    task: str
    seed: int
    success: bool
    progress: float
    steps: int
    terminated: bool  # if not, it was truncated, and its last state still has a value
    error: str  # why it was given up; it then has no decisions
    features: Float[np.ndarray, "states features"]  # before each decision, and after the last
    actions: Float[np.ndarray, "T columns"]  # the mean of each chunk's executed rows, normalised
    rewards: Float[np.ndarray, " T"]

    @functools.cached_property
    def total_reward(self) -> float:
        return float(self.rewards.sum())


class Decisions(NamedTuple):
    """What the expert learns from; see `exploration.Explored`. It holds pixels, which are smaller than a prefix."""

    observations: ObservationBatch
    scored_step: Int[np.ndarray, " N"]
    latent: Float[np.ndarray, "N steps size"]
    mean: Float[np.ndarray, "N steps size"]
    sample: Float[np.ndarray, "N steps size"]


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """An actor's answer: its episodes, and all their decisions in the same order."""

    trajectories: list[Trajectory]
    decisions: Decisions
    simulation_seconds: float
    policy_seconds: float


class Transitions(NamedTuple):
    """The decisions of whole episodes, one episode after another."""

    features: Float[np.ndarray, "N features"]
    actions: Float[np.ndarray, "N columns"]
    rewards: Float[np.ndarray, " N"]
    next_features: Float[np.ndarray, "N features"]
    terminated: Bool[np.ndarray, " N"]
    last: Bool[np.ndarray, " N"]  # of its episode, whether that was terminated or truncated


@dataclass(frozen=True, kw_only=True)
class TaskBatch:
    """The learner's batch. Its first N transitions are those of the N decisions, and any others are from replay."""

    decisions: Decisions
    transitions: Transitions
    group_advantages: Float[np.ndarray, " N"]


def transitions_of(trajectories: Sequence[Trajectory], reward_scale: float = 1.0) -> Transitions:
    """Join episodes into one sequence of transitions, with their rewards divided by `reward_scale`."""
    lengths = [len(each.rewards) for each in trajectories]
    last = np.zeros(sum(lengths), bool)
    last[np.cumsum(lengths) - 1] = True
    return Transitions(
        features=np.concatenate([each.features[:-1] for each in trajectories]),
        actions=np.concatenate([each.actions for each in trajectories]),
        rewards=np.concatenate([each.rewards for each in trajectories]) / np.float32(reward_scale),
        next_features=np.concatenate([each.features[1:] for each in trajectories]),
        terminated=last & np.repeat([each.terminated for each in trajectories], lengths),
        last=last,
    )


def join[Rows: tuple](parts: Sequence[Rows]) -> Rows:
    """Concatenate named tuples of arrays, field by field. Narrower ones, such as short prompts, are padded."""
    kind: Any = type(parts[0])
    return kind(*map(_join_field, zip(*parts, strict=True)))


def _join_field(parts: Sequence) -> np.ndarray | tuple | None:
    if parts[0] is None:
        return None
    if isinstance(parts[0], tuple):
        return join(parts)
    if len({part.shape[1:] for part in parts}) > 1:
        widest = max(part.shape[1] for part in parts)
        parts = [np.pad(part, [(0, 0), (0, widest - part.shape[1])]) for part in parts]
    return np.concatenate(parts)
