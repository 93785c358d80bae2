"""GRPO's objective: which log-probs count as old, how a batch is split, and the check on the sampler."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Array, Float, Int

from egolap import rng
from egolap.checkpoints.manifest import ModelMetadata
from egolap.config.grpo import LossConfig, SamplingConfig, UpdateConfig
from egolap.config.optimizer import GrpoOptimizerConfig
from egolap.data import padding
from egolap.errors import JobError
from egolap.language.automaton import build_automaton
from egolap.learner import gradients, loss
from egolap.learner.cotraining import CoTraining, CoTrainingSettings
from egolap.learner.gradients import Microbatch
from egolap.learner.objective import Objective
from egolap.learner.weights import LearnerWeights
from egolap.model import tree, trunk
from egolap.model.layers import Weights
from egolap.model.weights import trained_by_grpo
from egolap.rollouts import Completions, GroupBatch
from egolap.training.mesh import Mesh
from egolap.training.state import Metrics, ParameterGroup, sum_gradients

Indices = Int[np.ndarray, " groups"]


@dataclass(frozen=True, kw_only=True)
class GrpoSettings:
    """The objective's part of a job's config."""

    seed: int
    sampling: SamplingConfig
    loss: LossConfig
    update: UpdateConfig
    optimizer: GrpoOptimizerConfig
    lora_rank: int
    remat: bool
    prompt_length: int
    supervised: CoTrainingSettings | None = None


class GrpoObjective(Objective[GroupBatch]):
    """Trains the trunk, or its adapters, on the clipped surrogate with a KL penalty; see `loss.grpo_loss`."""

    def __init__(self, settings: GrpoSettings, metadata: ModelMetadata, mesh: Mesh) -> None:
        self._settings, self._mesh, self._vision = settings, mesh, metadata.model.vision
        self._layout = trained_by_grpo(metadata.model, settings.lora_rank)
        self._microbatch_size = settings.update.batch * mesh.size
        sampling, model = settings.sampling, metadata.model.trunk
        tokenizer = metadata.processor().tokenizer
        marker, automaton = tokenizer.marker(sampling.mode), build_automaton(tokenizer, sampling)
        self._pack = functools.partial(
            tree.pack, marker, chunk_tokens=settings.update.chunk_tokens, merge=sampling.merge, automaton=automaton
        )

        accumulate = functools.partial(
            gradients.accumulate, model, settings.loss, sampling.temperature, settings.remat, automaton=automaton
        )
        shardings = {name: mesh.sharding(tensor.shape) for name, tensor in self._layout.items()}
        self._accumulate = mesh.jit(accumulate, donate_argnums=0, out_shardings=(shardings, mesh.replicated))
        self._encode = mesh.jit(functools.partial(trunk.encode_prefix, model))
        score = functools.partial(tree.score, model, temperature=sampling.temperature, automaton=automaton)
        self._score = mesh.jit(score, out_shardings=mesh.batch)
        self._mismatch = mesh.jit(loss.sampler_mismatch, out_shardings=mesh.replicated)
        self._supervised = CoTraining(settings.supervised, metadata, mesh) if settings.supervised else None
        self._prepared: tuple[Weights, Metrics] = {}, {}  # the step's supervised gradient

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        config = self._settings.optimizer
        by_updates = config.schedule_unit == "updates"
        groups = {"trunk": ParameterGroup.adamw(self._layout, config, schedule_counts_updates=by_updates)}
        return groups | self._supervised.parameter_groups() if self._supervised else groups

    def prepare(self, step: int, weights: LearnerWeights) -> None:
        if self._supervised:
            self._prepared = self._supervised.gradients(step, weights)

    def gradients(self, step: int, batch: GroupBatch, weights: LearnerWeights) -> Iterator[tuple[Weights, Metrics]]:
        """One gradient for each minibatch of each epoch.

        The ratio's old log-probs are the sampler's. With truncated importance sampling they are the learner's own, as
        the step begins. Where they equal the current ones, as in the first minibatch, they cost no pass of their own.
        """
        first, *later = [self._microbatches(batch, members) for members in self._minibatches(step, len(batch.groups))]
        corrects_mismatch = self._settings.loss.mismatch_cap > 0
        if corrects_mismatch:
            later = [[self._with_own_old_logprobs(each, weights) for each in minibatch] for minibatch in later]

        on_policy = weights.is_on_policy or corrects_mismatch
        yield self._with_supervised(step, first, weights, on_policy)
        for minibatch in later:
            total, metrics = self._gradient(weights.state.zeros("trunk"), minibatch, weights, on_policy=False)
            del metrics["sampler_mismatch"]  # by now it would measure the step's own updates
            yield total, metrics
            del total

    def _with_supervised(
        self, step: int, minibatch: Sequence[Microbatch], weights: LearnerWeights, on_policy: bool
    ) -> tuple[Weights, Metrics]:
        """Adds the first minibatch's gradient to any that `prepare` has computed, and checks the sampler."""
        supervised, supervised_metrics = self._prepared
        self._prepared = {}, {}
        start = {name: supervised[name] for name in self._layout if name in supervised} or weights.state.zeros("trunk")
        total, metrics = self._first_gradient(start, minibatch, weights, on_policy)
        self._check_sampler(step, minibatch, weights, metrics["sampler_mismatch"])
        return supervised | total, metrics | supervised_metrics

    def _first_gradient(
        self, total: Weights, minibatch: Sequence[Microbatch], weights: LearnerWeights, on_policy: bool
    ) -> tuple[Weights, Metrics]:
        return self._gradient(total, minibatch, weights, on_policy)

    def _gradient(
        self, total: Weights, minibatch: Sequence[Microbatch], weights: LearnerWeights, on_policy: bool
    ) -> tuple[Weights, Metrics]:
        """Adds the minibatch's gradient to `total`."""

        def accumulate(total: Weights, microbatch: Microbatch) -> tuple[Weights, dict[str, Array]]:
            return self._accumulate(total, weights.of_group("trunk"), weights.frozen("trunk"), microbatch, on_policy)

        return sum_gradients(accumulate, total, minibatch)

    def _check_sampler(self, step: int, minibatch: Sequence[Microbatch], weights: LearnerWeights, gap: float) -> None:
        """Stop the job if the sampler's log-probs are not those of the weights that it was given.

        `gap` is the mean difference from the learner's current weights, which comes free with the gradient. Staleness
        may explain a large one, so then the minibatch is scored again with the weights that were sampled from.
        """
        limit = self._settings.loss.mismatch_limit
        if gap > limit and not weights.is_on_policy:
            sampled = weights.frozen("trunk") | weights.sampled()
            gap = sum(float(self._mismatch(self._logprobs(sampled, each), each.tokens)) for each in minibatch)
        if gap > limit:
            raise JobError(
                f"step {step}: sampler and learner log-probs differ by {gap:.3g} at equal weights, "
                "which is over loss.mismatch_limit; the update was not applied"
            )

    def _minibatches(self, step: int, size: int) -> Iterator[Indices]:
        """The groups of each minibatch. The first epoch keeps the loader's order, which is random already."""
        update = self._settings.update
        for epoch in range(update.passes):
            generator = rng.generator(self._settings.seed, rng.Stream.MINIBATCHES, step, epoch)
            order = generator.permutation(size) if epoch else np.arange(size)
            yield from np.split(order, update.minibatches)

    def _microbatches(self, batch: GroupBatch, minibatch: Indices) -> list[Microbatch]:
        """A minibatch in parts of one shape, on the devices. A short part is filled with groups of no weight."""
        size, parts = self._microbatch_size, []
        rows = np.array(self._mesh.local_rows(size))
        for members in padding.batches(self._arranged(batch, minibatch.tolist()), size):
            chosen = np.array(padding.repeat_last(members, size))[rows]
            local = gradients.assemble(
                [batch.groups[index] for index in chosen],
                batch.advantages[chosen],
                group_weights=(rows < len(members)) / len(minibatch),
                pack=self._pack,
                encoder=self._vision,
                prompt_length=self._settings.prompt_length,
                # Over every host's rows, since this host's may all have fewer cameras than another's.
                image_tokens=max(len(batch.groups[index].features) for index in members),
            )
            parts.append(self._mesh.shard_batch(local))
        return parts

    def _arranged(self, batch: GroupBatch, members: list[int]) -> list[int]:
        """Puts groups with trees of like size next to each other, since a microbatch runs as long as its largest."""
        if self._microbatch_size == 1:
            return members
        return sorted(members, key=lambda index: -_distinct_tokens(batch.groups[index].completions))

    def _with_own_old_logprobs(self, microbatch: Microbatch, weights: LearnerWeights) -> Microbatch:
        own = self._logprobs(weights.frozen("trunk") | weights.trainable, microbatch)
        return microbatch._replace(tokens=microbatch.tokens._replace(old_logprobs=own))

    def _logprobs(self, weights: Weights, microbatch: Microbatch) -> Float[Array, "B G T"]:
        return self._score(weights, self._encode(weights, microbatch.inputs), microbatch.tree)


def _distinct_tokens(completions: Completions) -> int:
    """Counts the tokens of a group's distinct completions, which is about the size of its tree."""
    lengths = dict(zip(map(bytes, completions.tokens), completions.lengths.tolist(), strict=True))
    return sum(lengths.values())
