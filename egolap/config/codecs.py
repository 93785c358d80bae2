"""Settings of `egolap codec`."""

import math
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from egolap.config.base import Command, Decay
from egolap.config.optimizer import OptimizerConfig

MAX_CODES = 65_536
Chunks = Annotated[int, Field(ge=1, le=10_000_000)]


class FastConfig(Command):
    COMMAND = "fast"

    chunks: Chunks = 20_000
    """The most training chunks to fit to."""
    scale: Annotated[PositiveFloat, Field(le=1000)] = 10
    """DCT coefficients are multiplied by this, and rounded."""
    vocabulary: Annotated[int, Field(ge=2, le=MAX_CODES)] = 1024


class OatOptimizerConfig(OptimizerConfig):
    warmup_steps: NonNegativeInt = 100


class OatConfig(Command):
    COMMAND = "oat"

    chunks: Chunks = 500_000
    """The most training chunks to hold in memory, at 1.7 kB each."""
    steps: PositiveInt = 100_000
    batch_size: PositiveInt = 256
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    tokens: Annotated[int, Field(ge=1, le=256)] = 8
    """For each chunk."""
    levels: Annotated[list[Annotated[int, Field(ge=2)]], Field(min_length=1)] = [8, 8, 6, 5]
    """Of each of a token's scalars. Their product is the number of codes."""
    width: PositiveInt = 256
    heads: PositiveInt = 8
    encoder_layers: PositiveInt = 2
    decoder_layers: PositiveInt = 4
    dropout: Decay = 0.1
    optimizer: OatOptimizerConfig = OatOptimizerConfig()

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.width % self.heads or math.prod(self.levels) > MAX_CODES:
            raise ValueError(f"heads must divide width, and levels may give at most {MAX_CODES} codes")
        return self
