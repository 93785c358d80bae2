"""Settings of the optimiser."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from egolap.config.base import Decay, Settings


class OptimizerConfig(Settings):
    learning_rate: PositiveFloat = 5e-5
    warmup_steps: NonNegativeInt = 2500
    decay_steps: NonNegativeInt = 0
    """The step at which a cosine decay reaches a twentieth of the rate. 0 keeps the rate constant."""
    beta1: Decay = 0.9
    beta2: Decay = 0.95
    epsilon: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 1e-4
    clip_norm: PositiveFloat = 1.0
    muon: bool = False
    """Orthogonalise each matrix's step, as Muon does. A model that starts from scratch learns to see much sooner."""
    lora_ratio: PositiveFloat = 1.0
    """The second matrix of each LoRA pair learns so many times faster, as in LoRA+ (Hayou et al., 2024)."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if 0 < self.decay_steps <= self.warmup_steps:
            raise ValueError("decay_steps must be 0 or more than warmup_steps")
        return self


class GrpoOptimizerConfig(OptimizerConfig):
    learning_rate: PositiveFloat = 1e-6
    warmup_steps: NonNegativeInt = 0
    schedule_unit: Literal["steps", "updates"] = "steps"
    """What `warmup_steps` and `decay_steps` count. A step has `update.minibatches` × `update.passes` updates."""
