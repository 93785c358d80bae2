"""Settings of `rl`, which trains the action expert on an environment's reward."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from egolap.config.base import Settings, Share
from egolap.config.closed_loop import EnvironmentConfig, SimConfig
from egolap.config.grpo import LoraConfig
from egolap.config.jobs import CheckpointConfig, RlConfig
from egolap.config.optimizer import OptimizerConfig
from egolap.config.supervised import UNAUGMENTED, AugmentationConfig, SupervisedConfig

Method = Literal["guided", "ppo", "group"]


class TrainingEnvironmentConfig(EnvironmentConfig):
    episodes_per_request: Annotated[int, Field(ge=1, le=4096)] = 16
    """Episodes in one actor's unit of work."""
    batch: Annotated[int, Field(ge=1, le=1024)] = 16
    """Episodes that each of an actor's devices runs together."""
    focus: Share = 0.7
    """The share of episodes that goes to the tasks that have been failing. The rest is spread evenly."""
    patience: Annotated[float, Field(ge=0)] = 2
    """Cut an episode short at this many times the length of its task's recent successes. 0 never does."""


class SelectionConfig(Settings):
    every: NonNegativeInt = 25
    """Steps between evaluations, by which the best checkpoint is chosen. 0 turns them off."""
    episodes: Annotated[int, Field(ge=1, le=100_000)] = 40
    """For each task, on layouts that neither training nor `eval` uses."""
    batch: Annotated[int, Field(ge=1, le=1024)] = 20
    """Episodes that a worker runs together."""
    workers: NonNegativeInt = 2
    """Ray workers, if the job has actors."""


class GuidedConfig(Settings):
    noise: PositiveFloat = 0.08
    """σ of the offset that explores, in normalised actions. Each episode has from 0.3 to 1.6 times this."""
    candidates: PositiveInt = 4
    """Offsets over which the critic's slope is averaged, for each decision."""
    gain: PositiveFloat = 20
    """How far a chunk moves, in σ, if one σ would add its whole value. It never moves more than 1.5 σ."""
    anchor: Share = 0
    """The share of the way back to the start's chunk by which each target moves. It keeps errors from adding up."""


class PpoConfig(Settings):
    noise: PositiveFloat = 0.5
    """Flow-SDE's noise level."""
    clip: PositiveFloat = 0.2
    """ε, the clip range of a chunk's ratio."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """Episodes on one layout, with `method=group`."""


class CriticConfig(Settings):
    privileged: bool = True
    """Read the true state, if every environment gives one. Otherwise the critic reads the trunk's features."""
    width: PositiveInt = 128
    ensemble: PositiveInt = 2
    discount: Annotated[float, Field(gt=0, le=1)] = 0.98
    """γ, for each decision."""
    trace: Share = 0.85
    """λ, of its targets and of GAE."""
    replay_steps: PositiveInt = 100
    """How many of the latest steps it learns from."""
    replay_decisions: PositiveInt = 8192
    """About how many decisions are drawn from those at each step, as whole episodes."""
    updates: PositiveInt = 100
    """In each step."""
    batch: PositiveInt = 256
    learning_rate: PositiveFloat = 1.5e-3
    warmup_steps: NonNegativeInt = 3
    """Steps in which only the critic learns."""


class ExpertUpdateConfig(Settings):
    batch: PositiveInt = 32
    """Decisions in one optimiser update."""
    microbatches: PositiveInt = 1
    """Parts in which an update's gradient is accumulated."""
    passes: PositiveInt = 1
    """Times that a step's decisions are trained on."""
    cache_gib: NonNegativeFloat = 2
    """Memory for the prefixes that a later pass will need."""
    mismatch_limit: PositiveFloat = 0.05
    """The largest mean gap between an actor's and the learner's normalised actions, at equal weights."""


class ExpertOptimizerConfig(OptimizerConfig):
    learning_rate: PositiveFloat = 1e-5
    warmup_steps: NonNegativeInt = 5
    weight_decay: NonNegativeFloat = 0


class DemonstrationConfig(SupervisedConfig):
    """The supervised loss beside RL, on one batch of demonstrations in each of the policy's updates."""

    batch_size: PositiveInt = 32
    text_weight: NonNegativeFloat = 0
    """If positive, a trunk that trains also keeps its language actions."""
    flow_weight: NonNegativeFloat = 0
    """If positive, the job needs a dataset."""
    insulation: bool = False
    """Keep the flow loss's gradient out of the trunk and the vision encoder."""
    augmentation: AugmentationConfig = UNAUGMENTED

    @property
    def is_on(self) -> bool:
        return self.text_weight > 0 or self.flow_weight > 0


class TaskRlConfig(RlConfig):
    COMMAND = "rl"
    RESULT_NEUTRAL = (
        *RlConfig.RESULT_NEUTRAL,
        *("episodes", "env.python", "env.seconds", "update.cache_gib", "update.mismatch_limit"),
    )

    episodes: PositiveInt = 6000
    """The budget. It is rounded up to whole steps."""
    episodes_per_step: PositiveInt = 32
    """All are run under one version of the weights."""
    method: Method = "guided"
    """`guided` follows a critic of chunks. `ppo` is πRL's Flow-SDE with GAE, and `group` that without a critic."""
    train: Literal["expert", "trunk", "all"] = "expert"
    """`trunk` adds the trunk, or its adapters, and `all` the vision encoder too."""
    denoising_steps: NonNegativeInt = 0
    """Euler steps in training, and in the checkpoints that result. 0 keeps the start's."""
    env: TrainingEnvironmentConfig = TrainingEnvironmentConfig()
    sim: SelectionConfig = SelectionConfig()  # type: ignore[assignment]  # the rest of it is `env`
    checkpoint: CheckpointConfig = CheckpointConfig(every=25)
    guided: GuidedConfig = GuidedConfig()
    ppo: PpoConfig = PpoConfig()
    critic: CriticConfig = CriticConfig()
    update: ExpertUpdateConfig = ExpertUpdateConfig()
    optimizer: ExpertOptimizerConfig = ExpertOptimizerConfig()
    lora: LoraConfig = LoraConfig()
    supervised: DemonstrationConfig = DemonstrationConfig()

    # Not a setting here, but worked out. Only a class variable takes an inherited field away.
    steps: ClassVar[Any] = property(lambda self: math.ceil(self.episodes / self.episodes_per_step))  # type: ignore[misc]

    @property
    def budget(self) -> str:
        return f"episodes is {self.episodes}, or {self.steps} steps"

    @property
    def environment(self) -> dict[str, Any]:
        return self.env.model_dump(include=set(EnvironmentConfig.model_fields))

    @property
    def selection(self) -> SimConfig:
        return SimConfig(**self.environment, **self.sim.model_dump(exclude={"every"}))

    @property
    def group_size(self) -> int:
        """Episodes on each layout."""
        return self.ppo.group_size if self.method == "group" else 1

    def with_budget_of(self, other: Self) -> Self:
        return self.model_copy(update={"episodes": other.episodes})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.episodes_per_step % self.group_size:
            raise ValueError("episodes_per_step must be a multiple of ppo.group_size")
        if self.lora.rank and self.train == "expert":
            raise ValueError("lora.rank is for the trunk; set train=trunk")
        if self.supervised.text_weight and self.train == "expert":
            raise ValueError("supervised.text_weight is for the trunk; set train=trunk")
        if self.fleet.share_prefix:
            raise ValueError("fleet.share_prefix is for grpo")
        self.learner.check_batch("update.batch", self.update.batch, self.update.microbatches)
        if self.supervised.is_on:
            self.learner.check_batch("supervised.batch_size", self.supervised.batch_size, self.supervised.microbatches)
        return self
