"""Settings of `pretrain` and `grpo`. The defaults are the paper's where it gives one."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from egolap.config.base import Command, Settings
from egolap.config.closed_loop import PeriodicSimConfig
from egolap.config.model import Conventions, ModelConfig
from egolap.config.target import TargetConfig

Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]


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


class RoleConfig(Settings):
    """The hardware that one process of a role gets."""

    device: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    """`auto` takes an accelerator if there is one. A named device must be present."""
    devices: PositiveInt = 1
    """Devices for each process."""
    attention: Literal["plain", "fused"] = "plain"
    """`fused` is cuDNN's kernel on a GPU in bfloat16, which has not been run. `bench-paper` checks it."""
    cpus: NonNegativeFloat = 0
    """CPUs that Ray reserves for each process."""
    resources: dict[str, PositiveFloat] = {}
    """Custom Ray resources, which tie the role to certain nodes."""
    python: str = ""
    """The interpreter that Ray starts the role with, if it has an environment of its own."""


class LearnerConfig(RoleConfig):
    hosts: PositiveInt = 1
    """Learner processes. More than one are placed by Ray and joined by `jax.distributed`."""
    fsdp: NonNegativeInt = 0
    """Devices over which each weight is split; the rest of the mesh is data parallel. 0 means all."""
    remat: bool = False
    """Recompute each block in the backward pass, to save memory."""

    @property
    def mesh_size(self) -> int:
        return self.hosts * self.devices

    @model_validator(mode="after")
    def _divides(self) -> Self:
        if self.fsdp and self.mesh_size % self.fsdp:
            raise ValueError(f"fsdp must divide hosts × devices, which is {self.mesh_size}")
        return self


class ClusterConfig(Settings):
    address: str = ""
    """An existing Ray cluster, as `host:port` or `auto`. Empty starts a private one on loopback."""
    start_seconds: PositiveFloat = 600
    """Deadline for a process to be placed and to load its model."""
    step_seconds: PositiveFloat = 3600
    """Deadline for one call to the learner, compilation included."""
    restarts: NonNegativeInt = 3
    """Failures in a row that a role may have before the job ends."""


class CheckpointConfig(Settings):
    every: PositiveInt = 1000
    keep: PositiveInt = 3
    """How many of the newest checkpoints stay."""
    keep_every: NonNegativeInt = 0
    """Checkpoints whose step is a multiple of this stay for good."""


class ValidationConfig(Settings):
    every: NonNegativeInt = 1000
    """Steps between evaluations on held-out episodes. 0 turns them off."""
    observations: PositiveInt = 256


class WandbConfig(Settings):
    project: str = ""
    """The Weights & Biases project to mirror the log to. Empty turns that off."""
    entity: str = ""
    samples_every: PositiveInt = 50
    """Steps between tables of completions."""


class JobConfig(Command):
    """What both training commands share."""

    # Keys, or tables, that a resumed run may change: they alter when and where work is done, never what is computed.
    RESULT_NEUTRAL: ClassVar[tuple[str, ...]] = (
        "steps", "data", "checkpoint", "validation", "cluster", "wandb", "learner.cpus", "learner.resources",
        "learner.python",
    )  # fmt: skip
    # These change the order of sums, and so the last bits. A job must be able to move, so they get a notice.
    HARDWARE: ClassVar[tuple[str, ...]] = ("learner", "sampler")

    steps: PositiveInt
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    data: str = ""
    """The prepared set; `--data` sets this."""
    simulated_episodes: NonNegativeInt = 0
    """With no `data`, simulate this many demonstrations into the run folder."""
    precision: Literal["float32", "bfloat16"] = "bfloat16"
    """Of the computation. Master weights and optimiser state are always float32."""
    learner: LearnerConfig = LearnerConfig()
    cluster: ClusterConfig = ClusterConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    validation: ValidationConfig = ValidationConfig()
    wandb: WandbConfig = WandbConfig()

    @property
    def samples_per_step(self) -> int:
        """How far one step moves through the training data."""
        raise NotImplementedError

    def due(self, step: int, every: int) -> bool:
        """What is done every so many steps is also done after the last."""
        return every > 0 and (step % every == 0 or step == self.steps)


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


class PretrainConfig(JobConfig):
    COMMAND = "pretrain"

    steps: PositiveInt = 40_000
    base: str = ""
    """A PaliGemma to start from if there is no `--init`, by hub name or folder. Empty starts from random weights."""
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
    ema_decay: Decay = 0.999
    target: TargetConfig = TargetConfig()
    model: ModelConfig = ModelConfig()
    conventions: Conventions = Conventions()
    optimizer: OptimizerConfig = OptimizerConfig()
    augmentation: AugmentationConfig = AugmentationConfig()

    @property
    def samples_per_step(self) -> int:
        return self.batch_size

    @model_validator(mode="after")
    def _divides(self) -> Self:
        parts = self.microbatches * self.learner.mesh_size
        if self.batch_size % parts:
            raise ValueError(f"batch_size must be a multiple of microbatches × learner devices, which is {parts}")
        if self.target.actions == "none" and self.insulation:
            raise ValueError("with target.actions=none the trunk learns only from the flow loss; set insulation=false")
        return self


class SamplingConfig(Settings):
    mode: Literal["action", "reasoning"] = "action"
    """Whether completions begin with a rationale."""
    backend: Literal["jax", "vllm"] = "jax"
    cache_gib: PositiveFloat = 8
    """The size of vLLM's key-value cache."""
    group_size: Annotated[int, Field(ge=2, le=4096)] = 64
    temperature: PositiveFloat = 1.0
    max_tokens: Annotated[int, Field(ge=1, le=4096)] = 128
    """Room for the action. A completion without EOS by the limit is invalid."""
    reasoning_tokens: Annotated[int, Field(ge=1, le=4096)] = 128
    """Further room in reasoning mode."""
    ignore_eos: bool = False
    """Always draw to the limit. For benchmarks: no such completion is valid."""
    batch: PositiveInt = 1
    """Observations for each sampler device in one unit of work."""
    merge: bool = True
    """Compute once what completions share, and nothing past their ends. False is for benchmarks."""
    reuse_gib: NonNegativeFloat = 1
    """Memory on each actor for image features and reference prefixes that a later epoch will need."""

    @property
    def limit(self) -> int:
        return self.max_tokens + (self.reasoning_tokens if self.mode == "reasoning" else 0)


class RewardConfig(Settings):
    translation_cm: PositiveFloat = 2.0
    """The translation error that costs one unit (Eq. 8)."""
    rotation_deg: PositiveFloat = 10.0
    """The rotation error that costs one unit."""
    gripper: NonNegativeFloat = 1.0
    """The cost of a wrong gripper command."""
    function: Annotated[str, Field(pattern=r"^([\w.]+:\w+)?$")] = ""
    """Your own cost, as `module:function`."""
    replace: bool = False
    """Use `function` in place of Eq. 8 and its validity rule, not in addition."""
    seconds: PositiveFloat = 120
    """Deadline for scoring one step."""

    @model_validator(mode="after")
    def _has_function(self) -> Self:
        if self.replace and not self.function:
            raise ValueError("replace needs a function")
        return self


class LossConfig(Settings):
    clip: PositiveFloat = 0.2
    """ε, the clip range of the token ratio."""
    kl_weight: NonNegativeFloat = 0.02
    """β, the weight of k3 against the starting checkpoint."""
    mismatch_cap: NonNegativeFloat = 0
    """If positive, weight tokens by learner over sampler probability, truncated here, and clip against the learner."""
    mismatch_limit: PositiveFloat = 0.5
    """Stop if sampler and learner log-probs differ by more than this on average, at equal weights."""


class UpdateConfig(Settings):
    minibatches: PositiveInt = 1
    """Optimiser steps into which one batch of groups is split."""
    passes: PositiveInt = 1
    """Times that each batch is trained on."""
    batch: PositiveInt = 1
    """Observations for each learner device in one pass through the model. The reference takes no more at a time."""
    chunk_tokens: PositiveInt = 384
    """Completion tokens of one observation that are scored at a time. Bounds the memory of logits and activations."""


class LoraConfig(Settings):
    rank: NonNegativeInt = 0
    """If positive, train low-rank adapters on the trunk's matrices in place of the trunk."""


class FleetConfig(Settings):
    actors: Annotated[int, Field(ge=0, le=4096)] = 1
    """Sampler processes. 0 runs every role in one process, without Ray."""
    staleness: Annotated[int, Field(ge=0, le=64)] = 0
    """Update n trains on samples from weights that are this many updates old."""
    deadline_seconds: PositiveFloat = 600
    """An actor that takes longer over one unit of work is replaced."""
    share_prefix: bool = False
    """With no actors, the learner takes over the sampler's prefixes. A whole step's activations are then held."""


class GrpoConfig(JobConfig):
    COMMAND = "grpo"
    RESULT_NEUTRAL = (
        *JobConfig.RESULT_NEUTRAL, "fleet.actors", "fleet.deadline_seconds", "rewards.seconds", "loss.mismatch_limit",
        "sampler.cpus", "sampler.resources", "sampler.python", "sampling.cache_gib",
        "sampling.reuse_gib", "sim",
    )  # fmt: skip

    steps: PositiveInt = 1000
    observations: PositiveInt = 32
    """Groups in one step."""
    sampling: SamplingConfig = SamplingConfig()
    rewards: RewardConfig = RewardConfig()
    loss: LossConfig = LossConfig()
    update: UpdateConfig = UpdateConfig()
    lora: LoraConfig = LoraConfig()
    optimizer: GrpoOptimizerConfig = GrpoOptimizerConfig()
    fleet: FleetConfig = FleetConfig()
    sampler: RoleConfig = RoleConfig()
    sim: PeriodicSimConfig = PeriodicSimConfig()

    def sampled_version(self, step: int) -> int:
        """How many updates the weights have had that update `step`, counted from 1, is sampled from."""
        return max(0, step - 1 - self.fleet.staleness)

    @property
    def samples_per_step(self) -> int:
        return self.observations

    @property
    def unit_size(self) -> int:
        """Observations in one unit of sampler work."""
        return self.sampling.batch * self.sampler.devices

    @property
    def pass_size(self) -> int:
        """Observations in one pass through the learner's model."""
        return self.update.batch * self.learner.mesh_size

    @model_validator(mode="after")
    def _divides(self) -> Self:
        if self.observations % self.update.minibatches:
            raise ValueError("observations must be a multiple of update.minibatches")
        if self.fleet.actors == 0 and (self.learner.hosts > 1 or self.cluster.address or self.sampler.python):
            raise ValueError("learner.hosts, cluster.address and sampler.python need Ray; raise fleet.actors from 0")
        together = (self.fleet.actors, self.fleet.staleness, self.sampling.batch % self.update.batch) == (0, 0, 0)
        single = {self.learner.devices, self.sampler.devices, self.update.minibatches} == {1}
        if self.fleet.share_prefix and not (together and single and self.sampling.backend == "jax"):
            raise ValueError(
                "fleet.share_prefix needs no actors, no staleness, one device, one minibatch, the jax back end, "
                "and a sampling.batch that is a multiple of update.batch"
            )
        if self.sampling.backend == "vllm" and (self.sampler.devices > 1 or self.sampler.device == "tpu"):
            raise ValueError("each vLLM actor takes one GPU; set sampler.device=gpu and sampler.devices=1")
        return self
