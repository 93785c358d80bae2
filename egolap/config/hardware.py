"""Settings of where the roles run."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from egolap.config.base import Settings


class RoleConfig(Settings):
    """The hardware that one process of a role gets."""

    device: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    """`auto` takes an accelerator if there is one. A named device must be present."""
    devices: PositiveInt = 1
    """Devices for each process."""
    memory_gib: NonNegativeFloat = 0
    """What one device holds. A job whose plan needs more is refused. 0 asks the device."""
    attention: Literal["plain", "fused"] = "plain"
    """`fused` is cuDNN's kernel on a GPU in bfloat16. For PaliGemma it needs Hopper or later. `doctor` checks it."""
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

    def check_batch(self, key: str, size: int, microbatches: int) -> None:
        """Raises a `ValueError`, for a validator, unless each device gets as many rows of each microbatch."""
        if size % (parts := microbatches * self.mesh_size):
            raise ValueError(f"{key} must be a multiple of microbatches × learner devices, which is {parts}")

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


class FleetConfig(Settings):
    actors: Annotated[int, Field(ge=0, le=4096)] = 1
    """Sampler processes. 0 runs every role in one process, without Ray."""
    staleness: Annotated[int, Field(ge=0, le=64)] = 0
    """Update n trains on samples from weights that are this many updates old."""
    deadline_seconds: PositiveFloat = 600
    """An actor that takes longer over one unit of work is replaced."""
    share_prefix: bool = False
    """With no actors, the learner takes over the sampler's prefixes. A whole step's activations are then held."""

    def sampled_version(self, step: int) -> int:
        """After how many training steps the weights are taken from which `step`, counted from 1, is sampled."""
        return max(0, step - 1 - self.staleness)
