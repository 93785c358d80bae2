"""Roles that only take time, in place of accelerators. They import no JAX, so that many fit on a small machine."""

import time

import numpy as np

from egolap.actors.requests import RolloutRequest, SamplerSettings
from egolap.rollouts import Completions, Group, GroupBatch
from egolap.training import sync
from egolap.training.sync import WeightUpdate

REQUEST_SECONDS = 1.0
LEARN_SECONDS = 0.5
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


class TimedLearner:
    """A learner that sleeps, and then publishes changed weights."""

    def __init__(self) -> None:
        self._version = sync.Version(0, {"weights": np.zeros(WEIGHTS, np.float32)})

    def versions(self) -> list[WeightUpdate]:
        """Returns the current weights as a full update."""
        return [sync.encode(self._version)]

    def update(self, step: int, batch: GroupBatch) -> tuple[dict[str, float], WeightUpdate]:
        """Sleeps, and returns dummy metrics and a weight update."""
        time.sleep(LEARN_SECONDS)
        previous = self._version
        self._version = sync.Version(step, {"weights": previous.tensors["weights"] + 1})
        return {"kl": 0.0, "skipped": 0.0}, sync.encode(self._version, previous)

    def save(self, step: int) -> None:
        """Saves nothing, since there is nothing worth keeping."""

    def wait(self) -> None:
        """Returns at once, since no save is ever under way."""
