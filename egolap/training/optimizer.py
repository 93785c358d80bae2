"""Clipped AdamW over float32 master weights, sharded like them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from egolap.config.jobs import OptimizerConfig
from egolap.model.layers import Weights, scope
from egolap.training.mesh import Mesh

FINAL_RATE, ADAM_RMS = 0.05, 0.2
LONGEST_DIRECTION = 1e9  # far above the norm of any that Adam gives


class State(NamedTuple):
    weights: Weights
    adam: optax.ScaleByAdamState


def learning_rate(config: OptimizerConfig, count: Array) -> Float[Array, ""]:
    """For the update that follows `count` others. It does not depend on `steps`, so a run can be extended."""
    rate = config.learning_rate * jnp.minimum(1, (count + 1) / max(1, config.warmup_steps))
    if not config.decay_steps:
        return rate
    decay = optax.cosine_decay_schedule(1.0, config.decay_steps - config.warmup_steps, FINAL_RATE)
    return rate * decay(jnp.maximum(0, count + 1 - config.warmup_steps))


def orthogonal(matrices: Weights) -> Weights:
    """Muon: each matrix with its singular values made about equal, at the size that Adam's steps usually have."""
    axes = dict.fromkeys(matrices, optax.contrib.MuonDimensionNumbers())
    muon = optax.contrib.scale_by_muon(beta=0, nesterov=False, weight_dimension_numbers=axes)
    evened, _ = muon.update(matrices, muon.init(matrices))
    return jax.tree.map(lambda each: ADAM_RMS * max(each.shape) ** 0.5 * each, evened)


def step(
    config: OptimizerConfig, state: State, gradients: Weights, steps_done: Array | None = None
) -> tuple[State, dict[str, Array]]:
    """Make one update, or none if the gradient or the result is not finite.

    The schedule advances with each update that is applied, but never past `steps_done`. So all the updates of one
    training step have the same rate.
    """
    position = state.adam.count if steps_done is None else jnp.minimum(state.adam.count, steps_done)
    norm, rate = optax.tree.norm(gradients), learning_rate(config, position)
    clipped = optax.tree.scale(jnp.minimum(1, config.clip_norm / norm), gradients)
    direction, adam = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon).update(clipped, state.adam)
    if config.muon:
        direction |= orthogonal({name: each for name, each in direction.items() if name.endswith(".kernel")})
    weights = jax.tree.map(lambda w, d: w - rate * (d + config.weight_decay * w), state.weights, direction)
    # A bound on the result, from what is known before it. Testing the result itself would hold both states at once.
    reach = optax.tree.norm(state.weights) * (1 + rate * config.weight_decay) + rate * LONGEST_DIRECTION
    finite = jnp.isfinite(norm) & jnp.isfinite(reach**2)
    metrics = {"gradient_norm": norm, "learning_rate": rate, "skipped": ~finite}
    return optax.tree.where(finite, State(weights, adam), state), metrics


def cast(weights: dict[str, Any], precision: str) -> dict[str, Any]:
    return {name: weight.astype(precision) for name, weight in weights.items()}


class Optimizer:
    def __init__(self, config: OptimizerConfig, mesh: Mesh, weights: Weights, saved: Weights) -> None:
        """`saved` holds what `moments` returned, or nothing for a fresh start."""
        self.zeros = jax.jit(optax.tree.zeros_like, out_shardings=mesh.shardings(weights), keep_unused=True)
        if saved:
            adam = optax.ScaleByAdamState(saved["adam.count"], scope(saved, "adam.mu"), scope(saved, "adam.nu"))
        else:
            count = mesh.place({"count": np.zeros((), np.int32)})["count"]
            adam = optax.ScaleByAdamState(count, self.zeros(weights), self.zeros(weights))
        self._state = State(weights, adam)
        shardings = (mesh.shardings(self._state), mesh.replicated)
        self._step = mesh.jit(functools.partial(step, config), donate_argnums=0, out_shardings=shardings)

    @property
    def weights(self) -> Weights:
        return self._state.weights

    def apply(self, gradients: Weights, steps_done: int | None = None) -> dict[str, float]:
        self._state, metrics = self._step(self._state, gradients, steps_done)
        return {name: float(value) for name, value in metrics.items()}

    def moments(self) -> dict[str, Array]:
        count, mu, nu = self._state.adam
        moments = {f"adam.mu.{name}": value for name, value in mu.items()}
        return {"adam.count": count} | moments | {f"adam.nu.{name}": value for name, value in nu.items()}
