"""GRPO on language actions (§3.6): each completion's advantage is its reward, normalised within its group."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from egolap.algorithms import shared_prefix
from egolap.algorithms.base import RunContext
from egolap.algorithms.language import LanguageAlgorithm
from egolap.cluster.workers import Role
from egolap.config.jobs import GrpoConfig
from egolap.learner.grpo import GrpoObjective, GrpoSettings
from egolap.learner.objective import Objective
from egolap.rollouts import Group, GroupBatch, Scores


class Grpo(LanguageAlgorithm):
    PROGRESS = ("reward", "invalid_rate", "kl")

    def __init__(self, run: RunContext[GrpoConfig]) -> None:
        super().__init__(run)
        self._handover: shared_prefix.Handover = {}

    def actor(self) -> Role:
        if self.config.fleet.share_prefix:
            arguments = self.sampler_settings, self.config.learner.remat, self._handover
            return Role(shared_prefix.SharingSampler, arguments)
        return super().actor()

    def objective(self) -> tuple[type[Objective], Any]:
        config = self.config
        settings = GrpoSettings(
            seed=config.seed,
            sampling=config.sampling,
            loss=config.loss,
            update=config.update,
            optimizer=config.optimizer,
            lora_rank=config.lora.rank,
            remat=config.learner.remat,
            prompt_length=self.prompt_length,
        )
        if config.fleet.share_prefix:
            return shared_prefix.SharingObjective, shared_prefix.SharingSettings(settings, self._handover)
        return GrpoObjective, settings

    def batch(self, groups: Sequence[Group], scores: Sequence[Scores]) -> GroupBatch:
        return GroupBatch(groups=list(groups), advantages=np.stack([each.advantages for each in scores]))
