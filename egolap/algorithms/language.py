"""What algorithms on language actions share: groups of completions for a dataset's samples, scored by Eq. 8."""

import abc
import functools
import logging
from collections.abc import Sequence
from typing import Any, ClassVar

from egolap import plan
from egolap.actors.requests import RolloutRequest, SamplerSettings
from egolap.actors.sampler import Sampler
from egolap.actors.vllm.sampler import VllmSampler, share_gpu
from egolap.algorithms import records
from egolap.algorithms.base import Algorithm, AskActors, Experience, RunContext
from egolap.checkpoints.manifest import Checkpoint
from egolap.cluster.fleet import Fleet, FleetSpec
from egolap.cluster.workers import Role
from egolap.config.jobs import GrpoConfig
from egolap.data import padding
from egolap.data.dataset import Sample
from egolap.data.loader import Loader
from egolap.data.mixture import Mixture
from egolap.errors import UserError
from egolap.evaluation import heldout
from egolap.evaluation.served import Measures
from egolap.rewards.scoring import load_function
from egolap.rewards.service import RewardService
from egolap.rollouts import Completions, Group, Scores, Target
from egolap.runs.code_digest import code_digest
from egolap.runs.folder import Row

log = logging.getLogger(__name__)


class LanguageAlgorithm(Algorithm[GrpoConfig]):
    """Samples, scores, records and validates. A subclass says what to learn: `objective` and `batch`."""

    PROGRESS: ClassVar[tuple[str, ...]] = ("reward", "invalid_rate")

    def __init__(self, run: RunContext[GrpoConfig]) -> None:
        super().__init__(run)
        order = run.folder.info().data_order
        self._loader = Loader(run.dataset.train, order.seed, order.offset)
        self._samples: dict[int, list[Sample]] = {}  # of the steps that are under way
        self._processor = run.metadata.processor(run.dataset, trained_on=True)
        counts = self._processor.token_counts(run.dataset.train)
        self.prompt_length = counts.padded_prompt
        shape = plan.SampleSize(run.dataset.cameras, self.prompt_length, counts.action)
        self._plan = plan.plan_grpo(self.config, run.metadata.model, shape)
        self.sampler_settings = SamplerSettings(
            start=str(run.folder.start),
            robots=self._processor.robots,
            prompt_length=self.prompt_length,
            sampling=self.config.sampling,
            precision=self.config.precision,
            seed=self.config.seed,
            hardware=self.config.sampler,
            scoring=self.config.update,
            lora_rank=self.config.lora.rank,
            feature_cache_gib=self.config.feature_cache_gib,
            planned_gib=self._plan["sampler_gib_per_device"],
        )
        if self.config.sampling.backend == "vllm" and not run.backend.remote:
            share_gpu()  # before the learner starts JAX in this process
        self._rewards = self._start_reward_service()

    @abc.abstractmethod
    def batch(self, groups: Sequence[Group], scores: Sequence[Scores]) -> Any:
        """What the objective gets of a step's scored groups."""

    @classmethod
    def check(cls, config: GrpoConfig, data: Mixture | None, start: Checkpoint, trained_on: bool) -> None:
        assert data is not None
        data.require_language(config.COMMAND)
        metadata, sampling = start.metadata, config.sampling
        if config.rewards.function:
            load_function(config.rewards.function)
        if metadata.actions != "language":
            raise UserError(
                f"{start.folder} was trained with target.actions={metadata.actions}, for which there is no parser: "
                "GRPO's reward reads the motion from a language action; pre-train with target.actions=language"
            )
        if not metadata.has_language_actions:
            raise UserError(f"{start.folder} has not learnt language actions; run `egolap pretrain --init` on it")
        if sampling.backend == "vllm" and not metadata.model.trunk.is_gemma:
            raise UserError("the vLLM back end has only PaliGemma's trunk and two-way prefix; set sampling.backend=jax")
        processor = metadata.processor(data, trained_on)
        processor.tokenizer.marker(sampling.mode)  # refuses a mode that the checkpoint lacks
        longest = processor.token_counts(data.train).action
        if longest > sampling.max_tokens and not sampling.ignore_eos:  # a right answer must be able to be valid
            raise UserError(f"sampling.max_tokens is too small: actions in this set take {longest} tokens; raise it")

    @classmethod
    def code_digest(cls, config: GrpoConfig) -> str:
        if not config.rewards.function:
            return ""
        load_function(config.rewards.function)
        return code_digest(config.rewards.function)

    def actor(self) -> Role:
        return Role(VllmSampler if self.config.sampling.backend == "vllm" else Sampler, (self.sampler_settings,))

    def learner_gib(self) -> float:
        return self._plan.get("shared_gib_per_device", self._plan["learner_gib_per_device"])

    def requests(self, step: int) -> list[RolloutRequest]:
        count = self.config.observations
        self._samples[step] = [self._loader[(step - 1) * count + index] for index in range(count)]
        observations = [self._processor.observation(sample) for sample in self._samples[step]]
        cacheable = self._loader.will_repeat((self.config.steps - step) * count)
        return [
            RolloutRequest(
                step=step, indices=list(part), observations=[observations[i] for i in part], cacheable=cacheable
            )
            for part in padding.batches(range(count), self.sampler_settings.request_size)
        ]

    def experience(self, step: int, version: int, results: Sequence[list[Group]]) -> Experience:
        samples = self._samples.pop(step)
        groups = [group for result in results for group in result]
        targets = [self._processor.target(sample) for sample in samples]
        scores = self._score(targets, [group.completions for group in groups])
        if step == 1 and not self.config.rewards.replace and not any(each.valid.any() for each in scores):
            log.warning(
                "no completion is valid, so nothing is learnt; was the model pre-trained for this sampling.mode?"
            )
        scored = records.ScoredStep(
            step=step, version=version, samples=samples, targets=targets, groups=groups, scores=scores
        )
        return Experience(batch=self.batch(groups, scores), record=functools.partial(self._record, scored))

    def validate(self, ask_actors: AskActors) -> Measures:
        split = self.run.dataset.validation
        positions = split.evenly_spaced(self.config.validation.observations)
        parts = padding.batches(positions, self.sampler_settings.request_size)
        requests = [heldout.make_request(split, self._processor, part) for part in parts]
        results = [result for part in ask_actors(Sampler.evaluate, requests) for result in part]
        samples = [split[position] for position in positions]
        return heldout.by_observation(self._processor, self.run.dataset, samples, results, self._score)

    def processes(self) -> list[dict[str, Any]]:
        return self._rewards.processes()

    def close(self) -> None:
        self._rewards.close()

    def _start_reward_service(self) -> Fleet:
        rewards, metadata = self.config.rewards, self.run.metadata
        reasoning = self.config.sampling.mode == "reasoning"
        spec = FleetSpec(
            name="reward service",
            role=Role(RewardService, (rewards, metadata.tokenizer, metadata.conventions, reasoning)),
            deadline_seconds=rewards.seconds,
            advice=f"check rewards.function {rewards.function}" if rewards.function else "",
        )
        return Fleet(self.run.backend, self.config.cluster, spec)

    def _score(self, targets: list[Target], completions: list[Completions]) -> list[Scores]:
        return self._rewards.call(RewardService.score, targets, completions)

    def _record(self, scored: records.ScoredStep) -> Row:
        records.write_rollouts(self.run.folder, scored)
        return records.summarise(scored)
