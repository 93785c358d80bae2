"""GRPO on language actions (§3.6): each completion's advantage is its reward, normalised within its group."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from egolap.algorithms import shared_prefix
from egolap.algorithms.base import RunContext
from egolap.algorithms.language import LanguageAlgorithm
from egolap.checkpoints.manifest import Checkpoint
from egolap.cluster.workers import Role
from egolap.config.jobs import GrpoConfig
from egolap.data.mixture import Mixture
from egolap.errors import UserError
from egolap.learner.cotraining import CoTrainingSettings
from egolap.learner.grpo import GrpoObjective, GrpoSettings
from egolap.learner.objective import Objective
from egolap.rollouts import Group, GroupBatch, Scores

OTHER_ORDER = 0x5BD1E995  # so that the supervised batches are not the prompts


class Grpo(LanguageAlgorithm):
    PROGRESS = ("reward", "invalid_rate", "kl")

    def __init__(self, run: RunContext[GrpoConfig]) -> None:
        super().__init__(run)
        self._handover: shared_prefix.Handover = {}

    @classmethod
    def check(cls, config: GrpoConfig, data: Mixture | None, start: Checkpoint, trained_on: bool) -> None:
        super().check(config, data, start, trained_on)
        if config.supervised.flow_weight and not start.metadata.has_expert:
            raise UserError(f"{start.folder} has no action expert to train further; set supervised.flow_weight=0")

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
            supervised=self._supervised() if config.supervised.is_on else None,
        )
        if config.fleet.share_prefix:
            return shared_prefix.SharingObjective, shared_prefix.SharingSettings(settings, self._handover)
        return GrpoObjective, settings

    def _supervised(self) -> CoTrainingSettings:
        return CoTrainingSettings(
            config=self.config.supervised,
            data=str(self.run.dataset.location),
            validation_episodes=self.config.validation_episodes,
            seed=self.run.folder.info().data_order.seed ^ OTHER_ORDER,
            remat=self.config.learner.remat,
            start=str(self.run.folder.start),
            precision=self.config.precision,
            feature_cache_gib=self.config.feature_cache_gib,
        )

    def batch(self, groups: Sequence[Group], scores: Sequence[Scores]) -> GroupBatch:
        return GroupBatch(groups=list(groups), advantages=np.stack([each.advantages for each in scores]))
