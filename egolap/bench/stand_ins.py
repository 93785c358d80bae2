"""Roles that only take time, in place of accelerators. They import no JAX, so that many fit on a small machine."""

import time

import numpy as np

from egolap.config.jobs import GrpoConfig
from egolap.rollouts import Batch, Completions, Group, Peer, RolloutRequest, WeightUpdate
from egolap.training import sync

UNIT_SECONDS = 1.0
LEARN_SECONDS = 0.5
WEIGHTS = 1 << 18


class TimedSampler:
    def __init__(self, config: GrpoConfig, start: str) -> None:
        self._shape = config.sampling.group_size, config.sampling.limit
        self._held: sync.Version | None = None

    def load(self, update: WeightUpdate) -> None:
        self._held = sync.decode(update, self._held)

    def sample(self, work: RolloutRequest) -> list[Group]:
        time.sleep(UNIT_SECONDS)
        tokens, zeros = (
            np.random.default_rng(work.indices).integers(4, 99, self._shape, np.int32),
            np.zeros(self._shape),
        )
        samples = Completions(tokens=tokens, lengths=(tokens > 0).sum(1), finished=np.zeros(len(tokens), bool))
        return [
            Group(samples=samples, features=zeros, prompt=each.prompt, sampler_logprobs=zeros, reference_logprobs=zeros)
            for each in work.observations
        ]


class TimedLearner:
    def __init__(self, config: GrpoConfig, run: str, start: str, resume: str | None, peer: Peer) -> None:
        self._version = sync.Version(0, {"weights": np.zeros(WEIGHTS, np.float32)})

    def held(self) -> list[WeightUpdate]:
        return [sync.encode(self._version)]

    def update(self, step: int, batch: Batch, deltas: bool) -> tuple[dict[str, float], WeightUpdate | None]:
        time.sleep(LEARN_SECONDS)
        previous, self._version = self._version, sync.Version(step, {"weights": self._version.tensors["weights"] + 1})
        return {"kl": 0.0, "skipped": 0.0}, sync.encode(self._version, previous)

    def save(self, step: int) -> None:
        """There is nothing worth keeping."""

    def wait(self) -> None:
        """No save is ever under way."""
