"""Settings of the supervised loss on demonstrations."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveInt

from egolap.config.base import Settings, Share


class AugmentationConfig(Settings):
    crop: Annotated[float, Field(ge=0.5, le=1)] = 0.95
    rotation_deg: NonNegativeFloat = 5.0
    colour: Share = 0.2
    state_noise: NonNegativeFloat = 0
    """σ of noise on the normalised state. On a small set it keeps the model from memorising episodes."""
    wrist_dropout: Share = 0.1
    """Chance that a wrist camera is blanked and masked. A sample's only camera is never dropped."""
    show_blank: Share = 0.2
    """Chance that a blanked camera stays visible as a black image: the paper's "random camera masking"."""


UNAUGMENTED = AugmentationConfig(crop=1, rotation_deg=0, colour=0, wrist_dropout=0)


class SupervisedConfig(Settings):
    batch_size: PositiveInt = 2048
    microbatches: PositiveInt = 1
    """Parts in which a batch's gradient is accumulated."""
    text_weight: NonNegativeFloat = 0.8
    """λ of Eq. 2."""
    flow_weight: NonNegativeFloat = 1.0
    """0 leaves the expert out, and untrained."""
    insulation: bool = True
    """Keep the flow loss's gradient out of the trunk and the vision encoder."""
    reasoning_context: Share = 0.5
    """Chance that a sample's reasoning is in its target (Eq. 7)."""
    reasoning_loss: Share = 0.5
    """Chance that reasoning in the target gets loss (Eq. 7)."""
    augmentation: AugmentationConfig = AugmentationConfig()
