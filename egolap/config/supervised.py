"""Settings of the supervised loss on demonstrations."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from egolap.config.base import Settings, Share
from egolap.config.optimizer import OptimizerConfig


class AugmentationConfig(Settings):
    crop: Annotated[float, Field(ge=0.5, le=1)] = 0.95
    shift: NonNegativeInt = 0
    """The most pixels by which the images are moved, each way. It costs far less than a crop."""
    rotation_deg: NonNegativeFloat = 5.0
    colour: Share = 0.2
    state_noise: NonNegativeFloat = 0
    """σ of noise on the normalised state. On a small set it keeps the model from memorising episodes."""
    wrist_dropout: Share = 0.1
    """Chance that a wrist camera is blanked and masked. A sample's only camera is never dropped."""
    show_blank: Share = 0.2
    """Chance that a blanked camera stays visible as a black image: the paper's "random camera masking"."""

    @property
    def changes_images(self) -> bool:
        return self.crop < 1 or any((self.shift, self.rotation_deg, self.colour))


UNAUGMENTED = AugmentationConfig(crop=1, rotation_deg=0, colour=0, wrist_dropout=0)


class SupervisedConfig(Settings):
    batch_size: PositiveInt = 2048
    microbatches: PositiveInt = 1
    """Parts in which a batch's gradient is accumulated."""
    text_weight: NonNegativeFloat = 0.8
    """The weight λ of the text loss."""
    flow_weight: NonNegativeFloat = 1.0
    """0 leaves the expert out, and untrained."""
    flow_samples: PositiveInt = 1
    """Draws of noise and time against each prefix."""
    insulation: bool = True
    """Keep the flow loss's gradient out of the trunk and the vision encoder."""
    reasoning_context: Share = 0.5
    """Chance that a sample's reasoning is in its target."""
    reasoning_loss: Share = 0.5
    """Chance that reasoning in the target gets loss."""
    augmentation: AugmentationConfig = AugmentationConfig()


class CoTrainingOptimizerConfig(OptimizerConfig):
    warmup_steps: NonNegativeInt = 0


class CoTrainingConfig(SupervisedConfig):
    """The supervised loss beside RL, on one batch of demonstrations a step. The paper's recipe has none."""

    batch_size: PositiveInt = 32
    text_weight: NonNegativeFloat = 0
    """If positive, the trunk also learns the demonstrated language action."""
    flow_weight: NonNegativeFloat = 0
    """If positive, the action expert trains too, and so keeps up with the trunk."""
    flow_samples: PositiveInt = 4
    """Draws of noise and time against each prefix."""
    vision: bool = False
    """Train the vision encoder too, on what reaches the trunk."""
    optimizer: CoTrainingOptimizerConfig = CoTrainingOptimizerConfig()
    """Of the expert and the vision encoder. The trunk has the job's own."""

    @property
    def is_on(self) -> bool:
        return self.text_weight > 0 or self.flow_weight > 0

    @property
    def reaches_trunk(self) -> bool:
        return self.text_weight > 0 or (self.flow_weight > 0 and not self.insulation)

    @model_validator(mode="after")
    def _vision_has_gradient(self) -> Self:
        if self.vision and not self.reaches_trunk:
            raise ValueError("vision needs a text_weight, or a flow_weight with insulation=false")
        return self
