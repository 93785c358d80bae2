"""The critic: small ensembles of MLPs for a state's value V(s), and for a chunk's advantage A(s, a).

A learns the one-step TD error. Given a state and a chunk, the next state is nearly certain, so that target has little
noise, and the effect of a small change to the chunk shows in few episodes. V learns λ-returns, which travel faster.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from egolap import rng
from egolap.config.optimizer import OptimizerConfig
from egolap.config.task_rl import CriticConfig
from egolap.data import padding
from egolap.learner import returns
from egolap.learner.returns import PerDecision
from egolap.learner.weights import LearnerWeights
from egolap.model.layers import Weights, scope
from egolap.model.matmul import EXACT
from egolap.model.weights import ParameterSpec
from egolap.training.mesh import Mesh
from egolap.training.state import Metrics, ParameterGroup
from egolap.trajectories import TaskShapes, Transitions

GROUP = "critic"
LAYERS = 3
ACTION_GAIN = 4.0  # so that the first layer notices offsets that are small beside an action's range
ADVANTAGE_SIZE = 0.2  # of a large TD error; it scales A's output, and bounds an outlier's pull
REFRESHES = 2  # times in a step that the targets are computed anew
ROWS = 1024  # in one call, where there is no gradient


class Targets(NamedTuple):
    """Each member of the ensemble has a batch of its own."""

    features: Float[np.ndarray | Array, "E B features"]
    actions: Float[np.ndarray | Array, "E B columns"]
    returns: Float[np.ndarray | Array, "E B"]
    td_errors: Float[np.ndarray | Array, "E B"]


def value(weights: Weights, features: Float[Array, "*members B features"]) -> Float[Array, "E B"]:
    """Computes each member's V(s)."""
    return _mlp(scope(weights, "critic.value"), features)


def advantage(
    weights: Weights, features: Float[Array, "*members B features"], actions: Float[Array, "*members B columns"]
) -> Float[Array, "E B"]:
    """Computes each member's A(s, a), where a is the mean of a chunk's executed rows."""
    inputs = jnp.concatenate([features, ACTION_GAIN * actions], axis=-1)
    return ADVANTAGE_SIZE * _mlp(scope(weights, "critic.advantage"), inputs)


def loss(weights: Weights, targets: Targets) -> Float[Array, ""]:
    """Computes the squared error of V, plus the Huber loss of A if the critic has one."""
    features, actions, value_targets, td_errors = map(jnp.asarray, targets)
    total = jnp.mean((value(weights, features) - value_targets) ** 2)
    if scope(weights, "critic.advantage"):
        total += jnp.mean(optax.huber_loss((advantage(weights, features, actions) - td_errors) / ADVANTAGE_SIZE))
    return total


def _mlp(weights: Weights, x: Float[Array, "*members B inputs"]) -> Float[Array, "E B"]:
    for layer in range(LAYERS):
        x = jnp.matmul(x, weights[f"{layer}.kernel"], precision=EXACT) + weights[f"{layer}.bias"]
        if layer < LAYERS - 1:
            x = jax.nn.silu(jax.nn.standardize(x))  # normalising keeps bootstrapped values from running away
    return x[..., 0]


def _mlp_specs(name: str, config: CriticConfig, inputs: int) -> dict[str, ParameterSpec]:
    specs, sizes = {}, [inputs, *[config.width] * (LAYERS - 1), 1]
    for layer in range(LAYERS):
        rows, columns = sizes[layer : layer + 2]
        gain = 0.1 if layer == LAYERS - 1 else 1
        specs[f"{name}.{layer}.kernel"] = ParameterSpec((config.ensemble, rows, columns), gain * rows**-0.5)
        specs[f"{name}.{layer}.bias"] = ParameterSpec((config.ensemble, 1, columns))
    return specs


class Critic:
    """Trains and runs the critic. It is small, so every device gets the whole of each batch."""

    def __init__(self, config: CriticConfig, shapes: TaskShapes, has_advantage: bool, seed: int, mesh: Mesh) -> None:
        self._config, self._seed, self._mesh = config, seed, mesh
        self._specs = _mlp_specs("critic.value", config, shapes.features)
        if has_advantage:
            self._specs |= _mlp_specs("critic.advantage", config, shapes.features + shapes.columns)
        self._gradient = mesh.jit(jax.value_and_grad(loss), out_shardings=(mesh.replicated, None))
        self._values = self.by_rows(lambda weights, features: value(weights, features).mean(0))

    def parameter_group(self) -> ParameterGroup:
        config = OptimizerConfig(
            learning_rate=self._config.learning_rate, warmup_steps=0, weight_decay=0.05, beta2=0.999
        )
        return ParameterGroup.adamw(self._specs, config, publish=False)

    def by_rows(self, function: Callable[..., Array]) -> Callable[..., np.ndarray]:
        """Compile `function(weights, *arrays)` once, for arrays with any number of rows."""
        return functools.partial(_in_parts, self._mesh.jit(function, out_shardings=self._mesh.replicated))

    def advantages(self, weights: LearnerWeights, transitions: Transitions) -> tuple[PerDecision, Metrics]:
        """Returns GAE, and how well the critic has predicted these episodes' discounted returns."""
        config = self._config
        values, errors = self._values_and_errors(weights, transitions)
        discounted = values + returns.gae(transitions, errors, config.discount, 1.0)
        fit = {"value": float(values.mean()), "explained_variance": returns.explained_variance(discounted, values)}
        return returns.gae(transitions, errors, config.discount, config.trace), fit

    def gradients(
        self, step: int, transitions: Transitions, weights: LearnerWeights
    ) -> Iterator[tuple[Weights, Metrics]]:
        """Yield the gradient of each of the step's updates."""
        config = self._config
        generator = rng.generator(self._seed, rng.Stream.CRITIC, step, 0)
        batches = generator.integers(len(transitions.last), size=(config.updates, config.ensemble, config.batch))
        for part in np.array_split(batches, REFRESHES):
            values, errors = self._values_and_errors(weights, transitions)
            targets = values + returns.gae(transitions, errors, config.discount, config.trace)
            for rows in part:
                batch = Targets(transitions.features[rows], transitions.actions[rows], targets[rows], errors[rows])
                critic_loss, gradients = self._gradient(weights.masters(GROUP), batch)
                yield gradients, {"critic_loss": float(critic_loss)}

    def _values_and_errors(self, weights: LearnerWeights, transitions: Transitions) -> tuple[PerDecision, PerDecision]:
        masters = weights.masters(GROUP)
        values = self._values(masters, transitions.features)
        next_values = np.roll(values, -1)
        next_values[transitions.last] = self._values(masters, transitions.next_features[transitions.last])
        return values, returns.td_errors(transitions, values, next_values, self._config.discount)


def _in_parts(function: Callable[..., Array], weights: Weights, *arrays: np.ndarray) -> np.ndarray:
    count = len(arrays[0])
    parts = [first + padding.padded_indices(count - first, ROWS) for first in range(0, count, ROWS)]
    return np.concatenate([function(weights, *(array[rows] for array in arrays)) for rows in parts])[:count]
