"""Settings of closed-loop evaluation."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from egolap.config.base import COMMAS, Settings

# Demonstrations have the layouts below these, and RL those above. Choosing on the layouts that are reported would
# flatter the choice.
FIRST_SEEDS = {"eval": 1_000_000, "selection": 2_000_000}
Names = Annotated[list[str], COMMAS]


class EnvironmentConfig(Settings):
    """What evaluation and RL both need to know of the environments."""

    tasks: Names = ["all"]
    """Tasks of the suite, their families (pick, place, colour, stack), a benchmark's such as `metaworld:mt50`, or
    Gymnasium ids such as `module:Name-v0`.

    `sim.tasks` defaults to those of a run's simulated data, and `eval` to the run's own."""
    replan_seconds: Annotated[float, Field(gt=0, le=1)] = 0.3
    """How much of a chunk is followed before the next. A language action is followed whole."""
    embodiment: str = ""
    """The robot, if the checkpoint knows several that fit."""
    max_steps: PositiveInt = 1000
    """For an environment that never ends an episode itself."""
    python: str = ""
    """The interpreter of your own environments, if they need another. It must have Gymnasium."""
    seconds: PositiveFloat = 60
    """Deadline for one of your environments to reset, or to take one chunk of actions."""


class SimConfig(EnvironmentConfig):
    episodes: Annotated[int, Field(ge=1, le=100_000)] = 100
    """For each task."""
    control: Literal["expert", "language"] = "expert"
    """What drives the robot: the expert's chunks, or the likeliest language action."""
    noise: NonNegativeFloat | None = None
    """The scale of the noise from which the expert starts. By default, the checkpoint's `model.expert.noise`."""
    batch: Annotated[int, Field(ge=1, le=1024)] = 20
    """Episodes that a worker runs together."""
    workers: NonNegativeInt = 2
    """Ray workers. 0 runs in this process."""


class PeriodicSimConfig(SimConfig):
    every: NonNegativeInt = 0
    """Steps between evaluations, by which the best checkpoint is then chosen. 0 turns them off."""
    episodes: Annotated[int, Field(ge=1, le=100_000)] = 20
    """For each task, on other layouts than `eval` uses."""
