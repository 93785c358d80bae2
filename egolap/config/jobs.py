"""Settings that all training commands share, and those of `pretrain` and `grpo`.

The defaults are the paper's where it gives one.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from egolap.config.base import Command, Decay, Settings
from egolap.config.closed_loop import Names, PeriodicSimConfig, SimConfig
from egolap.config.grpo import LoraConfig, LossConfig, RewardConfig, SamplingConfig, UpdateConfig
from egolap.config.hardware import ClusterConfig, FleetConfig, LearnerConfig, RoleConfig
from egolap.config.model import AdaptConfig, Conventions, ModelConfig
from egolap.config.optimizer import GrpoOptimizerConfig, OptimizerConfig
from egolap.config.supervised import CoTrainingConfig, SupervisedConfig
from egolap.config.target import TargetConfig

UNCHANGED_IMAGES = "augmentation={crop=1, shift=0, rotation_deg=0, colour=0}"


class CheckpointConfig(Settings):
    every: PositiveInt = 1000
    keep: PositiveInt = 3
    """How many of the newest checkpoints stay."""
    keep_every: NonNegativeInt = 0
    """Checkpoints whose step is a multiple of this stay for good."""


class ValidationConfig(Settings):
    every: NonNegativeInt = 1000
    """Steps between evaluations on the validation episodes. 0 turns them off."""
    observations: PositiveInt = 256


class WandbConfig(Settings):
    project: str = ""
    """The Weights & Biases project to mirror the log to. Empty turns that off."""
    entity: str = ""
    samples_every: PositiveInt = 50
    """Steps between tables of completions, or of episodes."""


class JobConfig(Command):
    """What all training commands share."""

    # Keys, or tables, that a resumed run may change: they alter when and where work is done, never what is computed.
    RESULT_NEUTRAL: ClassVar[tuple[str, ...]] = (
        *("steps", "data", "checkpoint", "validation", "keep_best", "sim", "cluster", "wandb"),
        *("learner.cpus", "learner.memory_gib", "learner.resources", "learner.python"),
    )
    # These change the order of sums, and so the last bits. A job must be able to move, so they get a notice.
    HARDWARE: ClassVar[tuple[str, ...]] = ("learner", "sampler", "feature_cache_gib")

    steps: PositiveInt
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    data: str = ""
    """The prepared set; `--data` sets this."""
    simulated_episodes: NonNegativeInt = 0
    """With no `data`, simulate this many demonstrations into the run folder."""
    simulated_tasks: Names = ["block-on-plate"]
    """Of these tasks."""
    precision: Literal["float32", "bfloat16"] = "bfloat16"
    """Of the computation. Master weights and optimiser state are always float32."""
    learner: LearnerConfig = LearnerConfig()
    cluster: ClusterConfig = ClusterConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    validation: ValidationConfig = ValidationConfig()
    validation_episodes: NonNegativeInt = 64
    """The most training episodes of each dataset to set aside for validation, and at most a tenth of them."""
    keep_best: bool = True
    """Keep the best checkpoint, and serve that: by success if `sim.every` is set, and else by validation."""
    sim: PeriodicSimConfig = PeriodicSimConfig()
    wandb: WandbConfig = WandbConfig()

    @property
    def samples_per_step(self) -> int:
        """How far one step moves through the training data, if a fork must go on from there."""
        return 0

    @property
    def budget(self) -> str:
        """The setting that says how long the job is, for a message."""
        return f"steps is {self.steps}"

    @property
    def environment(self) -> dict[str, Any]:
        """What `eval --sim` takes from the run, unless it is given."""
        return {"tasks": self.sim.tasks}

    @property
    def selection(self) -> SimConfig:
        """How checkpoints are compared by success."""
        return self.sim

    def with_budget_of(self, other: Self) -> Self:
        """These settings, for a job as long as `other`."""
        return self.model_copy(update={"steps": other.steps})

    def due(self, step: int, every: int) -> bool:
        """Whether something that is done `every` so many steps, and after the last, is due after `step`."""
        return every > 0 and (step % every == 0 or step == self.steps)


class PretrainConfig(SupervisedConfig, JobConfig):
    COMMAND = "pretrain"

    steps: PositiveInt = 40_000
    base: str = ""
    """A PaliGemma or SmolVLM, by hub name or folder, to start from if there is no `--init`. Empty is random weights."""
    adapt: AdaptConfig = AdaptConfig()
    lora: LoraConfig = LoraConfig()
    freeze_vision: bool = False
    """Leave the vision encoder and its projector as they are."""
    feature_cache_gib: NonNegativeFloat = 0
    """If positive, each image's features are computed once, and so much of them is kept on disk for all later jobs."""
    ema_decay: Decay = 0.999
    target: TargetConfig = TargetConfig()
    model: ModelConfig = ModelConfig()
    conventions: Conventions = Conventions()
    optimizer: OptimizerConfig = OptimizerConfig()

    @property
    def samples_per_step(self) -> int:
        return self.batch_size

    @model_validator(mode="after")
    def _divides(self) -> Self:
        self.learner.check_batch("batch_size", self.batch_size, self.microbatches)
        if self.target.actions == "none" and self.insulation:
            raise ValueError("with target.actions=none the trunk learns only from the flow loss; set insulation=false")
        if self.feature_cache_gib and (not self.freeze_vision or self.augmentation.changes_images):
            raise ValueError(f"feature_cache_gib needs freeze_vision=true, and {UNCHANGED_IMAGES}")
        return self


class RlConfig(JobConfig):
    """What the RL loop needs, whichever algorithm it runs."""

    RESULT_NEUTRAL = (
        *JobConfig.RESULT_NEUTRAL,
        *("fleet.actors", "fleet.deadline_seconds"),
        *("sampler.cpus", "sampler.memory_gib", "sampler.resources", "sampler.python"),
    )

    steps: PositiveInt = 1000
    fleet: FleetConfig = FleetConfig()
    sampler: RoleConfig = RoleConfig()

    @model_validator(mode="after")
    def _has_ray(self) -> Self:
        if self.fleet.actors == 0 and (self.learner.hosts > 1 or self.cluster.address or self.sampler.python):
            raise ValueError("learner.hosts, cluster.address and sampler.python need Ray; raise fleet.actors from 0")
        return self


class GrpoConfig(RlConfig):
    COMMAND = "grpo"
    RESULT_NEUTRAL = (
        *RlConfig.RESULT_NEUTRAL,
        *("rewards.seconds", "loss.mismatch_limit", "sampling.cache_gib", "sampling.reuse_gib"),
    )

    observations: PositiveInt = 32
    """Prompts in one step. Each gets a group of completions."""
    sampling: SamplingConfig = SamplingConfig()
    rewards: RewardConfig = RewardConfig()
    loss: LossConfig = LossConfig()
    update: UpdateConfig = UpdateConfig()
    lora: LoraConfig = LoraConfig()
    feature_cache_gib: NonNegativeFloat = 0
    """If positive, each image's features are computed once, and so much of them is kept on disk for all later jobs."""
    supervised: CoTrainingConfig = CoTrainingConfig()
    optimizer: GrpoOptimizerConfig = GrpoOptimizerConfig()

    @property
    def samples_per_step(self) -> int:
        return self.observations

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.observations % self.update.minibatches:
            raise ValueError("observations must be a multiple of update.minibatches")
        if self.supervised.is_on:
            self.learner.check_batch("supervised.batch_size", self.supervised.batch_size, self.supervised.microbatches)
        trains_on_pixels = self.supervised.vision or self.supervised.augmentation.changes_images
        if self.feature_cache_gib and self.supervised.is_on and trains_on_pixels:
            raise ValueError(f"feature_cache_gib needs supervised.vision=false, and supervised.{UNCHANGED_IMAGES}")
        if self.fleet.share_prefix and not self._can_share_prefix():
            raise ValueError(
                "fleet.share_prefix needs no actors, no staleness, one device, one minibatch, the jax back end, "
                "and a sampling.batch that is a multiple of update.batch"
            )
        if self.sampling.backend == "vllm" and (self.sampler.devices > 1 or self.sampler.device == "tpu"):
            raise ValueError("each vLLM actor takes one GPU; set sampler.device=gpu and sampler.devices=1")
        if self.sampling.grammar and self.sampling.backend == "vllm":
            raise ValueError("the vLLM back end cannot sample under the grammar; set sampling.grammar=false")
        if self.sampling.grammar and self.sampling.ignore_eos:
            raise ValueError("sampling.ignore_eos draws past the grammar's end; set sampling.grammar=false")
        return self

    def _can_share_prefix(self) -> bool:
        in_step = self.fleet.actors == 0 and self.fleet.staleness == 0 and self.update.minibatches == 1
        one_device = self.learner.devices == 1 and self.sampler.devices == 1
        aligned = self.sampling.batch % self.update.batch == 0
        return in_step and one_device and aligned and self.sampling.backend == "jax"
