"""Roles that only take time, in place of accelerators. They import no JAX, so that many fit on a small machine."""

import time
from typing import Any

import numpy as np

from egolap.actors.requests import EpisodesRequest, ExplorerSettings, RolloutRequest, SamplerSettings
from egolap.data.observation import ObservationBatch
from egolap.rollouts import Completions, Group
from egolap.training import sync
from egolap.training.sync import WeightUpdate
from egolap.trajectories import Decisions, Rollout, Trajectory

REQUEST_SECONDS = 1.0
LEARN_SECONDS = 0.5
EPISODES_PER_REQUEST, DECISIONS = 4, 12
WEIGHTS = 1 << 18


class TimedSampler:
    """A sampler that sleeps, and then returns random tokens."""

    def __init__(self, settings: SamplerSettings) -> None:
        self._shape = settings.sampling.group_size, settings.sampling.limit
        self._version: sync.Version | None = None

    def load(self, update: WeightUpdate) -> None:
        """Applies a weight update, as a real sampler does."""
        self._version = sync.decode(update, self._version)

    def rollout(self, request: RolloutRequest) -> list[Group]:
        """Sleeps, and returns a random group for each observation."""
        time.sleep(REQUEST_SECONDS)
        tokens = np.random.default_rng(request.indices).integers(4, 99, self._shape, np.int32)
        completions = Completions(tokens=tokens, lengths=(tokens > 0).sum(1), finished=np.zeros(len(tokens), bool))
        zeros = np.zeros(self._shape)
        group = Group(
            completions=completions, features=zeros, prompt=[0], sampler_logprobs=zeros, reference_logprobs=zeros
        )
        return [group] * len(request.observations)


class TimedExplorer:
    """An actor of `rl` that sleeps, and then returns successes with as many bytes as real ones."""

    def __init__(self, settings: ExplorerSettings) -> None:
        self._settings = settings
        self._version: sync.Version | None = None

    def load(self, update: WeightUpdate) -> None:
        """Applies a weight update, as a real actor does."""
        self._version = sync.decode(update, self._version)

    def rollout(self, request: EpisodesRequest) -> Rollout:
        """Sleeps, and returns an episode for each plan."""
        time.sleep(REQUEST_SECONDS)
        model, shapes, count = self._settings.model, self._settings.shapes, DECISIONS * len(request.plans)
        outcome: dict = {"success": True, "progress": 1.0, "steps": 3 * DECISIONS, "terminated": True, "error": ""}
        outcome["features"] = np.zeros((DECISIONS + 1, shapes.features), np.float32)
        outcome["actions"] = np.zeros((DECISIONS, shapes.columns), np.float32)
        outcome["rewards"] = np.ones(DECISIONS, np.float32)
        pixels = np.zeros((count, 3, model.vision.image_size, model.vision.image_size, 3), np.uint8)
        prompt, chunks = np.ones((count, 32), np.int32), np.zeros((count, *model.expert.chunk), np.float32)
        observations = ObservationBatch(pixels, np.ones((count, 3), bool), prompt, prompt > 0)
        return Rollout(
            trajectories=[Trajectory(task=plan.task, seed=plan.seed, **outcome) for plan in request.plans],
            decisions=Decisions(observations, np.zeros(count, np.int32), chunks, chunks, chunks),
            simulation_seconds=REQUEST_SECONDS,
            policy_seconds=0.0,
        )


class TimedLearner:
    """A learner that sleeps, and then publishes changed weights."""

    def __init__(self) -> None:
        self._version = sync.Version(0, {"weights": np.zeros(WEIGHTS, np.float32)})
        self._packed: dict[int, WeightUpdate] = {}

    def versions(self) -> list[WeightUpdate]:
        """Returns the current weights as a full update."""
        return [sync.encode(self._version)]

    def prepare(self, step: int) -> None:
        """Has nothing to do before the rollouts come."""

    def update(self, step: int, batch: Any) -> dict[str, float]:
        """Sleeps, changes the weights, and returns dummy metrics."""
        time.sleep(LEARN_SECONDS)
        previous = self._version
        self._version = sync.Version(step, {"weights": previous.tensors["weights"] + 1})
        self._packed[step] = sync.encode(self._version, previous)
        return {"kl": 0.0, "skipped": 0.0}

    def published(self, step: int) -> WeightUpdate:
        """Returns the weights after `step`."""
        return self._packed.pop(step)

    def save(self, step: int) -> None:
        """Saves nothing, since there is nothing worth keeping."""

    def wait(self) -> None:
        """Returns at once, since no save is ever under way."""
