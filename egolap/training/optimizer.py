"""The optimiser as an optax chain, and its learning-rate schedule."""

import collections

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from egolap.config.optimizer import OptimizerConfig
from egolap.model.layers import Weights

FINAL_RATE = 0.05  # of the peak
MATRICES = (".kernel", ".lora_a", ".lora_b")
LARGEST_STACKED = 1 << 18  # elements; small matrices of one shape share their matmuls, for the price of a copy
ADAM_RMS = 0.2  # the usual size of an element of Adam's step


def adamw(config: OptimizerConfig) -> optax.GradientTransformation:
    """Clipping, Adam, optionally Muon and LoRA+, and decoupled weight decay. The learning rate is applied apart."""
    return optax.named_chain(
        ("clip", optax.clip_by_global_norm(config.clip_norm)),
        ("adam", optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)),
        ("muon", optax.stateless(_orthogonalise) if config.muon else optax.identity()),
        ("lora", optax.masked(optax.scale(config.lora_ratio), _second_of_lora_pairs)),
        ("decay", optax.add_decayed_weights(config.weight_decay)),
    )


def learning_rate(config: OptimizerConfig) -> optax.Schedule:
    """Linear warm-up, then a constant rate or a cosine decay. It ignores `steps`, so a run can be extended."""

    def schedule(done: Int[Array, ""]) -> Float[Array, ""]:
        rate = config.learning_rate * jnp.minimum(1, (done + 1) / max(1, config.warmup_steps))
        if not config.decay_steps:
            return rate
        decay = optax.cosine_decay_schedule(1.0, config.decay_steps - config.warmup_steps, FINAL_RATE)
        return rate * decay(jnp.maximum(0, done + 1 - config.warmup_steps))

    return schedule


def _second_of_lora_pairs(weights: Weights) -> dict[str, bool]:
    return {name: name.endswith(".lora_b") for name in weights}


def _orthogonalise(updates: Weights, _: Weights | None) -> Weights:
    """Muon (Jordan et al., 2024): make each matrix's singular values about equal, at the size of Adam's steps."""
    alike = collections.defaultdict(list)
    for name, update in updates.items():
        if name.endswith(MATRICES):
            alike[update.shape if update.size <= LARGEST_STACKED else name].append(name)
    stacks = [jnp.stack([updates[name] for name in names]) for names in alike.values()]
    axes = [optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)] * len(stacks)
    muon = optax.contrib.scale_by_muon(beta=0, nesterov=False, weight_dimension_numbers=axes)
    stacks, _ = muon.update(stacks, muon.init(stacks))
    return updates | {
        name: ADAM_RMS * max(matrix.shape) ** 0.5 * matrix
        for names, stack in zip(alike.values(), stacks, strict=True)
        for name, matrix in zip(names, stack, strict=True)
    }
