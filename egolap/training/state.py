"""The train state: float32 master weights in named parameter groups, each with an optimiser of its own."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int

from egolap.config.optimizer import OptimizerConfig
from egolap.model.layers import Weights
from egolap.model.weights import ParameterSpec
from egolap.training import optimizer
from egolap.training.mesh import Mesh

Metrics = dict[str, float]
LONGEST_DIRECTION = 1e9  # far above the norm of any that Adam gives
FORMAT_1_COUNT = "adam.count"  # such a checkpoint has one group, and this is its only counter


@dataclass(frozen=True, kw_only=True)
class ParameterGroup:
    """Weights that are clipped and stepped together, whatever happens to the other groups."""

    specs: Mapping[str, ParameterSpec]
    """Each weight's name and shape, and its initial value if the checkpoint lacks it."""
    optimizer: optax.GradientTransformation
    """From gradients to a direction, without the learning rate."""
    learning_rate: optax.Schedule
    schedule_counts_updates: bool = False
    """Whether the schedule advances with each update, and not with each training step."""
    publish: bool = True
    """Whether the actors get these weights."""

    @classmethod
    def adamw(cls, specs: Mapping[str, ParameterSpec], config: OptimizerConfig, **options: bool) -> Self:
        rate = optimizer.learning_rate(config)
        return cls(specs=specs, optimizer=optimizer.adamw(config), learning_rate=rate, **options)


class GroupState(NamedTuple):
    weights: Weights
    optimizer: optax.OptState
    updates: Int[Array, ""]  # that were applied


def update(
    group: ParameterGroup, state: GroupState, gradients: Weights, steps_done: Int[Array, ""]
) -> tuple[GroupState, dict[str, Array]]:
    """Make one update, or none if the gradient or the result would not be finite."""
    position = state.updates if group.schedule_counts_updates else jnp.minimum(state.updates, steps_done)
    rate = jnp.asarray(group.learning_rate(position))
    norm = optax.tree.norm(gradients)
    direction, optimizer_state = group.optimizer.update(gradients, state.optimizer, state.weights)
    weights = optax.apply_updates(state.weights, optax.tree.scale(-rate, direction))
    updated = GroupState(weights, optimizer_state, state.updates + 1)

    # The result is bounded by what is known before it. `optax.apply_if_finite` tests only the gradient, and its
    # branch would keep the update from being fused, which costs a copy of the weights.
    largest = optax.tree.norm(state.weights) * (1 + rate) + rate * LONGEST_DIRECTION
    finite = jnp.isfinite(norm) & jnp.isfinite(largest**2)
    metrics = {"gradient_norm": norm, "learning_rate": rate, "skipped": ~finite}
    return optax.tree.where(finite, updated, state), metrics


def cast(weights: Mapping[str, Any], precision: str) -> dict[str, Any]:
    return {name: weight.astype(precision) for name, weight in weights.items()}


def sum_gradients(
    accumulate: Callable[[Weights, Any], tuple[Weights, dict[str, Array]]], total: Weights, microbatches: Iterable[Any]
) -> tuple[Weights, Metrics]:
    """Sum gradients and metrics. `accumulate(total, microbatch)` adds one microbatch's gradient to `total`."""
    parts = []
    for microbatch in microbatches:
        total, metrics = accumulate(total, microbatch)
        parts.append(jax.device_get(metrics))
    return total, {name: sum(float(part[name]) for part in parts) for name in parts[0]}


class TrainState:
    """Holds the trainable weights and their optimiser states, sharded alike over the mesh."""

    def __init__(self, groups: Mapping[str, ParameterGroup], weights: Weights, saved: Weights, mesh: Mesh) -> None:
        """`saved` holds what `optimizer_arrays` returned, or nothing for a new run."""
        self.groups = groups
        self._zeros: dict[str, Callable[..., Any]] = {}
        self._states: dict[str, GroupState] = {}
        self._updates: dict[str, Callable[..., Any]] = {}
        for name, group in groups.items():
            state = _initial_state(name, group, {key: weights[key] for key in group.specs}, saved, mesh)
            shardings = mesh.shardings(state), mesh.replicated
            self._states[name] = state
            self._zeros[name] = jax.jit(optax.tree.zeros_like, out_shardings=shardings[0].weights, keep_unused=True)
            self._updates[name] = mesh.jit(functools.partial(update, group), donate_argnums=0, out_shardings=shardings)

    @property
    def weights(self) -> Weights:
        """The master weights of all groups. The next `apply` overwrites them."""
        return {name: weight for state in self._states.values() for name, weight in state.weights.items()}

    def zeros(self, *groups: str) -> Weights:
        """A float32 gradient of zeros for the weights of these groups."""
        return {
            name: zero for group in groups for name, zero in self._zeros[group](self._states[group].weights).items()
        }

    def apply(self, gradients: Weights, step: int) -> Metrics:
        """Update each group that has gradients. The metrics of all but the first are prefixed with its name."""
        metrics = {"skipped": 0.0}
        for index, (name, group) in enumerate(self.groups.items()):
            if not group.specs.keys() <= gradients.keys():
                continue
            own = {key: gradients[key] for key in group.specs}
            self._states[name], found = self._updates[name](self._states[name], own, step - 1)
            metrics["skipped"] = max(metrics["skipped"], float(found.pop("skipped")))
            prefix = f"{name}_" if index else ""
            metrics |= {prefix + key: float(value) for key, value in found.items()}
        return metrics

    def optimizer_arrays(self) -> dict[str, Array]:
        """All that is needed besides the weights to go on exactly, by name."""
        arrays: dict[str, Array] = {}
        for name, state in self._states.items():
            leaves = jax.tree.leaves_with_path(_without_weights(state))
            arrays |= {_saved_name(name, state, path): leaf for path, leaf in leaves}
        return arrays


def _initial_state(name: str, group: ParameterGroup, weights: Weights, saved: Weights, mesh: Mesh) -> GroupState:
    def new(weights: Weights) -> dict[str, Any]:
        return _without_weights(GroupState(weights, group.optimizer.init(weights), jnp.zeros((), np.int32)))

    abstract = jax.eval_shape(new, weights)
    template = GroupState(weights, **abstract)
    names = jax.tree.map_with_path(lambda path, _: _saved_name(name, template, path), abstract)
    if not any(each in saved for each in jax.tree.leaves(names)):
        return GroupState(weights, **jax.jit(new, out_shardings=mesh.shardings(abstract), keep_unused=True)(weights))
    restored = jax.tree.map(lambda each: saved[each] if each in saved else saved[FORMAT_1_COUNT].copy(), names)
    return GroupState(weights, **restored)


def _without_weights(state: GroupState) -> dict[str, Any]:
    return {"optimizer": state.optimizer, "updates": state.updates}


def _saved_name(group: str, state: GroupState, path: jax.tree_util.KeyPath) -> str:
    """Such as `adam.mu.trunk.norm` for what belongs to one weight, and `trunk.updates` for what the group shares."""
    parts = [jax.tree_util.keystr((key,), simple=True) for key in path]
    name = ".".join(parts).removeprefix("optimizer.")
    return name if parts[-1] in state.weights else f"{group}.{name}"
