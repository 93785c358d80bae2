"""The default method of `egolap rl`: move each chunk a little way up the critic's slope, and regress the expert on it.

The critic is asked about many candidate chunks, which costs almost nothing. The expert runs once for each decision.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from egolap.checkpoints.manifest import ModelMetadata
from egolap.config.task_rl import GuidedConfig
from egolap.data import padding
from egolap.learner import critic
from egolap.learner.expert_objective import ExpertObjective, ExpertSettings, Lesson
from egolap.learner.weights import LearnerWeights
from egolap.model import expert, trunk
from egolap.model.expert import ActionChunk
from egolap.model.layers import Weights
from egolap.training.mesh import Mesh
from egolap.trajectories import Decisions, TaskBatch

HostChunks = Float[np.ndarray, "N steps size"]
LEAST_VALUE = 0.2  # added to a state's value, so that the critic's noise is not magnified where all seems lost
FURTHEST = 1.5  # in σ; the critic knows little beyond where the actors have explored
UNEXECUTED_WEIGHT = 0.1  # of a row that the robot never gets to; it only has to stay in line with the others


def improvement(
    config: GuidedConfig,
    weights: Weights,
    features: Float[Array, "B features"],
    actions: Float[Array, "B columns"],
    epsilon: Float[Array, "B candidates columns"],
) -> Float[Array, "B columns"]:
    """Computes the offset by which each action improves.

        g = σ mean_i ∇_a A(s, a + σ ε_i) / (|V(s)| + LEAST_VALUE)
        offset = σ clip_norm(gain · g, FURTHEST)

    Dividing by the value climbs the logarithm of success, so a hard task gets as much of a push as an easy one.
    """

    def total_advantage(candidates: Float[Array, "B columns"]) -> Float[Array, ""]:
        return critic.advantage(weights, features, candidates).mean(0).sum()

    slopes = jax.vmap(jax.grad(total_advantage), in_axes=1)(actions[:, None] + config.noise * epsilon)
    values = critic.value(weights, features).mean(0)[:, None]
    direction = config.gain * config.noise * slopes.mean(0) / (jnp.abs(values) + LEAST_VALUE)
    return config.noise * direction / jnp.maximum(1, jnp.linalg.norm(direction, axis=-1, keepdims=True) / FURTHEST)


def anchored_targets(
    chunks: HostChunks, start: HostChunks, offsets: Float[np.ndarray, "N columns"], anchor: float
) -> HostChunks:
    """Computes target = chunk + offset + anchor · (start − chunk), with the offset on every row.

    Without an anchor, each step builds on the last one's errors. With one, a chunk settles at start + offset / anchor.
    """
    targets = chunks + anchor * (start - chunks)
    targets[..., : offsets.shape[1]] += offsets[:, None]
    return targets


def regression_loss(chunk: ActionChunk, target: ActionChunk, rows: int, noise: float) -> Float[Array, " B"]:
    """Computes the squared distance from `target` in units of σ = `noise`, for each of the executed `rows`."""
    row_weights = jnp.where(jnp.arange(chunk.shape[1]) < rows, 1, UNEXECUTED_WEIGHT)
    return jnp.sum(row_weights[:, None] * (chunk - target) ** 2, axis=(1, 2)) / (rows * noise**2)


class GuidedObjective(ExpertObjective):
    """The gradient goes through all the denoising steps, so what is trained is exactly the chunk that is served."""

    def __init__(self, settings: ExpertSettings, metadata: ModelMetadata, mesh: Mesh) -> None:
        super().__init__(settings, metadata, mesh)
        self._improvement = self.critic.by_rows(functools.partial(improvement, self.config.guided))

    def mean(self, weights: Weights, prefix: trunk.Prefix, decisions: Decisions) -> ActionChunk:
        return expert.integrate(self.model, weights, prefix, jnp.asarray(decisions.latent), self.config.learner.remat)

    def lesson(
        self,
        batch: TaskBatch,
        advantages: Float[np.ndarray, " N"],
        weights: LearnerWeights,
        generator: np.random.Generator,
    ) -> Lesson:
        """Each decision's target chunk. They are drawn in proportion to how far it moves: a stuck robot's does not."""
        count, rows, columns = len(advantages), self.shapes.rows, self.shapes.columns
        chunks, everyone = batch.decisions.mean, padding.padded_indices(count, self.draw_count(count))
        if not weights.is_on_policy:  # a target beside a stale chunk would undo the updates since
            chunks = self.means(weights.whole(), batch.decisions, everyone)[:count]
        epsilon = generator.standard_normal((count, self.config.guided.candidates, columns), np.float32)
        features, actions = batch.transitions.features[:count], chunks[:, :rows, :columns].mean(1)
        offsets = self._improvement(weights.masters(critic.GROUP), features, actions, epsilon)

        anchor = self.config.guided.anchor
        start = self.means(weights.at_start, batch.decisions, everyone)[:count] if anchor else chunks
        targets = anchored_targets(chunks, start, offsets, anchor)
        sizes = np.linalg.norm((targets - chunks)[:, :rows, :columns].mean(1, dtype=float), axis=1) + 1e-12
        return Lesson(targets, generator.choice(count, self.draw_count(count), p=sizes / sizes.sum()))

    def losses(
        self, weights: Weights, prefix: trunk.Prefix, decisions: Decisions, signal: Float[Array, "B ..."]
    ) -> dict[str, Float[Array, " B"]]:
        chunk = self.mean(weights, prefix, decisions)
        distance = functools.partial(regression_loss, chunk, rows=self.shapes.rows, noise=self.config.guided.noise)
        return {"loss": distance(signal), "moved": jnp.sqrt(distance(jnp.asarray(decisions.mean)))}
