"""What the methods of RL from task success share: the weights that train, minibatches, and the check on the actors."""

import abc
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from egolap import rng
from egolap.checkpoints.manifest import ModelMetadata
from egolap.config.task_rl import TaskRlConfig
from egolap.data.mixture import Mixture
from egolap.data.observation import ObservationBatch
from egolap.errors import JobError
from egolap.learner import critic
from egolap.learner.cotraining import Demonstrations
from egolap.learner.objective import Objective
from egolap.learner.weights import LearnerWeights
from egolap.model import trunk, vision
from egolap.model import weights as layouts
from egolap.model.expert import ActionChunk
from egolap.model.layers import Weights
from egolap.training.mesh import Mesh
from egolap.training.state import Metrics, ParameterGroup, sum_gradients
from egolap.trajectories import Decisions, TaskBatch, TaskShapes, Transitions

GROUP = "policy"
UPDATES_PER_STEP = 1 << 12  # numbers kept for each step's batches of demonstrations


@dataclass(frozen=True, kw_only=True)
class ExpertSettings:
    config: TaskRlConfig
    shapes: TaskShapes
    data: str  # the demonstrations, if any
    data_seed: int


class Lesson(NamedTuple):
    """What a method wants learnt from a step's N decisions."""

    signal: Float[np.ndarray, "N ..."]  # each decision's argument to the loss, such as its advantage
    order: Int[np.ndarray, " M"]  # the decisions to train on; they fill whole minibatches


class Microbatch(NamedTuple):
    decisions: Decisions
    signal: Float[Array, "B ..."]
    prefix: trunk.Prefix | None  # None if the trunk trains, and so must be run under the gradient


class ExpertObjective(Objective[TaskBatch]):
    """A subclass says what the actors' Gaussian was, what to learn from each decision, and by which loss."""

    def __init__(self, settings: ExpertSettings, metadata: ModelMetadata, mesh: Mesh) -> None:
        self.config = config = settings.config
        self.model, self.shapes, self._mesh = metadata.model, settings.shapes, mesh
        self.critic = critic.Critic(config.critic, self.shapes, config.method == "guided", config.seed, mesh)
        self._specs = layouts.part(self.model, "expert", *["vision"] * (config.train == "all"))
        if config.train != "expert":
            self._specs |= layouts.trained_by_grpo(self.model, config.lora.rank)
        self._demonstrations = None
        if config.supervised.is_on:
            data, seed = Mixture(settings.data, config.validation_episodes), settings.data_seed
            self._demonstrations = Demonstrations(config.supervised, data, seed, config.learner.remat, metadata, mesh)

        shardings = {name: mesh.sharding(tensor.shape) for name, tensor in self._specs.items()}
        self._encode = mesh.jit(self._prefix)
        self._mean = mesh.jit(self.mean, out_shardings=mesh.replicated)
        self._accumulate = mesh.jit(self._add_gradient, donate_argnums=0, out_shardings=(shardings, mesh.replicated))

    @abc.abstractmethod
    def mean(self, weights: Weights, prefix: trunk.Prefix, decisions: Decisions) -> ActionChunk:
        """What an actor with these weights would have recorded as `decisions.mean`."""

    @abc.abstractmethod
    def lesson(
        self,
        batch: TaskBatch,
        advantages: Float[np.ndarray, " N"],
        weights: LearnerWeights,
        generator: np.random.Generator,
    ) -> Lesson:
        """Decide what is learnt. `advantages` are GAE's, or the groups' if there is no critic."""

    @abc.abstractmethod
    def losses(
        self, weights: Weights, prefix: trunk.Prefix, decisions: Decisions, signal: Float[Array, "B ..."]
    ) -> dict[str, Float[Array, " B"]]:
        """Each decision's `loss`, and any other metrics."""

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        groups = {GROUP: ParameterGroup.adamw(self._specs, self.config.optimizer)}
        return groups if self.config.method == "group" else groups | {critic.GROUP: self.critic.parameter_group()}

    def gradients(self, step: int, batch: TaskBatch, weights: LearnerWeights) -> Iterator[tuple[Weights, Metrics]]:
        """The critic's updates, and then the policy's, once the critic is warm."""
        config, advantages = self.config, batch.group_advantages
        metrics = {"sampler_mismatch": self._check_actors(step, batch.decisions, weights)}
        if config.method != "group":
            # Before it trains on them, or the critic would already know how these episodes end.
            fresh = Transitions(*(field[: len(advantages)] for field in batch.transitions))
            advantages, fit = self.critic.advantages(weights, fresh)
            for gradients, losses in self.critic.gradients(step, batch.transitions, weights):
                yield gradients, losses | fit | metrics
            if step <= config.critic.warmup_steps:
                return
        generator = rng.generator(config.seed, rng.Stream.MINIBATCHES, step, 0)
        lesson = self.lesson(batch, advantages, weights, generator)
        for number, minibatch in enumerate(self._minibatches(batch.decisions, lesson, weights, generator), 1):
            total, losses = self._gradient(minibatch, weights)
            if self._demonstrations:
                total, more = self._demonstrations.add_gradients((step - 1) * UPDATES_PER_STEP + number, total, weights)
                losses |= more
            yield total, losses | metrics
            del total

    def draw_count(self, decisions: int) -> int:
        """How many decisions fill the minibatches of one pass."""
        return self.config.update.batch * math.ceil(decisions / self.config.update.batch)

    def means(
        self, weights: Weights, decisions: Decisions, rows: Int[np.ndarray, " M"]
    ) -> Float[np.ndarray, "M steps size"]:
        """Compute `mean` for these decisions, which fill whole microbatches."""
        parts = (self._on_devices(decisions, part) for part in rows.reshape(-1, self._microbatch_size))
        return np.concatenate([self._mean(weights, self._encode(weights, part.observations), part) for part in parts])

    @property
    def _microbatch_size(self) -> int:
        return self.config.update.batch // self.config.update.microbatches

    def _check_actors(self, step: int, decisions: Decisions, weights: LearnerWeights) -> float:
        """Compute some of the actors' chunks again, with the weights that they had. Stop the job if they differ."""
        rows = np.linspace(0, len(decisions.mean) - 1, self._microbatch_size).astype(int)
        sampled = weights.whole() if weights.is_on_policy else weights.whole() | weights.sampled()
        gaps = self.means(sampled, decisions, rows) - decisions.mean[rows]
        gap = float(np.abs(gaps[:, : self.shapes.rows, : self.shapes.columns]).mean())
        if not gap <= self.config.update.mismatch_limit:
            raise JobError(
                f"step {step}: the actors' and the learner's actions differ by {gap:.3g} at equal weights, "
                "which is over update.mismatch_limit; the update was not applied"
            )
        return gap

    def _minibatches(
        self, decisions: Decisions, lesson: Lesson, weights: LearnerWeights, generator: np.random.Generator
    ) -> Iterator[list[Microbatch]]:
        """Each pass has the same minibatches in a new order, so a frozen trunk's prefixes are computed only once."""
        update = self.config.update
        members = lesson.order.reshape(-1, update.microbatches, self._microbatch_size)
        cache: dict[int, list[Microbatch]] = {}
        bytes_left = update.cache_gib * 2**30 if update.passes > 1 else 0
        for _ in range(update.passes):
            for index in generator.permutation(len(members)).tolist():
                if index in cache:
                    yield cache[index]
                    continue
                minibatch = [self._microbatch(decisions, lesson, rows, weights) for rows in members[index]]
                bytes_left -= sum(leaf.nbytes for leaf in jax.tree.leaves(minibatch))
                if bytes_left > 0:
                    cache[index] = minibatch
                yield minibatch

    def _microbatch(
        self, decisions: Decisions, lesson: Lesson, rows: Int[np.ndarray, " B"], weights: LearnerWeights
    ) -> Microbatch:
        chosen, signal = self._on_devices((decisions, lesson.signal), rows)
        is_frozen = self.config.train == "expert"
        return Microbatch(chosen, signal, self._encode(weights.whole(), chosen.observations) if is_frozen else None)

    def _on_devices(self, arrays: Any, rows: Int[np.ndarray, " B"]) -> Any:
        own = rows[self._mesh.local_rows(len(rows))]
        return self._mesh.shard_batch(jax.tree.map(operator.itemgetter(own), arrays))

    def _gradient(self, minibatch: list[Microbatch], weights: LearnerWeights) -> tuple[Weights, Metrics]:
        everything = weights.whole()
        return sum_gradients(
            lambda total, part: self._accumulate(total, everything, part), weights.state.zeros(GROUP), minibatch
        )

    def _prefix(self, weights: Weights, observations: ObservationBatch) -> trunk.Prefix:
        remat = self.config.learner.remat
        inputs = vision.observe(self.model.vision, weights, *observations, remat=remat)
        return trunk.encode_prefix(self.model.trunk, weights, inputs, remat)

    def _add_gradient(self, total: Weights, weights: Weights, batch: Microbatch) -> tuple[Weights, dict[str, Array]]:
        def loss(trainable: Weights) -> tuple[Array, dict[str, Array]]:
            prefix = batch.prefix or self._prefix(weights | trainable, batch.decisions.observations)
            each = self.losses(weights | trainable, prefix, batch.decisions, batch.signal)
            metrics = {name: values.sum() / self.config.update.batch for name, values in each.items()}
            return metrics["loss"], metrics

        gradients, metrics = jax.grad(loss, has_aux=True)({name: weights[name] for name in total})
        return jax.tree.map(jnp.add, total, gradients), metrics
