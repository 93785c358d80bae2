"""πRL's recipe (Chen et al., 2025): PPO on the one stochastic step of Flow-SDE, with one ratio for each chunk."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from egolap.learner.expert_objective import ExpertObjective, Lesson
from egolap.learner.loss import surrogate
from egolap.learner.weights import LearnerWeights
from egolap.model import exploration, trunk
from egolap.model.expert import ActionChunk
from egolap.model.exploration import Gaussian
from egolap.model.layers import Weights
from egolap.trajectories import Decisions, TaskBatch

DUAL_CLIP = 3.0


def ppo_losses(
    log_ratio: Float[Array, " B"], advantages: Float[Array, " B"], clip: float
) -> dict[str, Float[Array, " B"]]:
    """Computes −min(ρA, clip(ρ, 1 − ε, 1 + ε) A). Where A < 0, that is at most −3A (dual clip; Ye et al., 2020)."""
    objective = surrogate(log_ratio[:, None, None], advantages[:, None, None], clip)[:, 0, 0]
    objective = jnp.where(advantages < 0, jnp.maximum(objective, DUAL_CLIP * advantages), objective)
    is_clipped = (log_ratio > jnp.log1p(clip)) | (jnp.exp(log_ratio) < 1 - clip)
    return {"loss": -objective, "clipped": is_clipped.astype(jnp.float32), "kl": 0.5 * log_ratio**2}


class FlowPpoObjective(ExpertObjective):
    """The old log-probs are the actors', so the ratio also allows for staleness."""

    def mean(self, weights: Weights, prefix: trunk.Prefix, decisions: Decisions) -> ActionChunk:
        return self._gaussian(weights, prefix, decisions).mean

    def lesson(
        self,
        batch: TaskBatch,
        advantages: Float[np.ndarray, " N"],
        weights: LearnerWeights,
        generator: np.random.Generator,
    ) -> Lesson:
        if self.config.method == "ppo":  # a group's are standardised already
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        return Lesson(advantages, np.resize(generator.permutation(len(advantages)), self.draw_count(len(advantages))))

    def losses(
        self, weights: Weights, prefix: trunk.Prefix, decisions: Decisions, signal: Float[Array, "B ..."]
    ) -> dict[str, Float[Array, " B"]]:
        new = self._gaussian(weights, prefix, decisions)
        old = Gaussian(jnp.asarray(decisions.mean), new.std)
        executed = jnp.asarray(decisions.sample), self.shapes.rows, self.shapes.columns
        log_ratio = exploration.logprob(new, *executed) - exploration.logprob(old, *executed)
        return ppo_losses(log_ratio, signal, self.config.ppo.clip)

    def _gaussian(self, weights: Weights, prefix: trunk.Prefix, decisions: Decisions) -> Gaussian:
        latent, index = jnp.asarray(decisions.latent), jnp.asarray(decisions.scored_step)
        level, remat = self.config.ppo.noise, self.config.learner.remat
        return exploration.scored_step(self.model, level, weights, prefix, latent, index, remat)
