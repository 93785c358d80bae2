"""Settings of `egolap grid`."""

from typing import Annotated

from pydantic import Field, PositiveInt

from egolap.config.base import Command
from egolap.config.closed_loop import Names, SimConfig


class GridConfig(Command):
    COMMAND = "grid"

    arms: Names = []
    """Which to run, such as `language+rationale+human,fast`. The first is the baseline. By default, all 17."""
    seeds: PositiveInt = 1
    """How many, counted up from the config's."""
    in_domain: str = ""
    """The set that every arm is evaluated on, and the `in-domain` arm trained on. By default, the first robot's."""
    observations: Annotated[int, Field(ge=2)] = 2048
    """The most held-out observations to evaluate each run on."""
    closed_loop: bool = False
    """Also measure success in simulation."""
    sim: SimConfig = SimConfig()
    """With no `--data`, its tasks are also what is demonstrated."""
