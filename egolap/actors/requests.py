"""What an actor is told and asked. This needs no JAX."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from egolap.config.grpo import SamplingConfig, UpdateConfig
from egolap.config.hardware import RoleConfig
from egolap.config.model import ModelConfig
from egolap.config.task_rl import Method, TrainingEnvironmentConfig
from egolap.data.embodiments import Embodiment
from egolap.data.observation import Observation
from egolap.trajectories import EpisodePlan, TaskShapes


@dataclass(frozen=True, kw_only=True)
class SamplerSettings:
    """The sampler's part of a job's config."""

    start: str  # the checkpoint with the first weights, which remain the reference
    robots: dict[str, Embodiment]  # by the name of each dataset
    prompt_length: int  # prompts are padded to this, so that a job has one shape
    sampling: SamplingConfig
    precision: str
    seed: int = 0
    hardware: RoleConfig = RoleConfig()
    scoring: UpdateConfig = UpdateConfig()  # the reference is scored in the learner's sizes
    lora_rank: int = 0
    feature_cache_gib: float = 0
    planned_gib: float = 0  # for each device

    @property
    def request_size(self) -> int:
        """Observations in one request."""
        return self.sampling.batch * self.hardware.devices


@dataclass(frozen=True, kw_only=True)
class RolloutRequest:
    """Observations to sample groups for. The result depends on this record and the weights, whoever computes it."""

    step: int
    indices: list[int]  # of the observations within the step; with the step, they seed the draws
    observations: list[Observation]
    cacheable: bool = False  # whether the job will come to these observations again


@dataclass(frozen=True, kw_only=True)
class EvalRequest:
    """Held-out observations. Each gets a greedy completion, and then `samples` drawn ones."""

    indices: list[int]  # of the observations within the held-out split, which seed the draws
    observations: list[Observation]
    actions: Float[np.ndarray, "B steps size"]  # normalised, for the flow loss
    samples: int


@dataclass(frozen=True, kw_only=True)
class ExplorerSettings:
    """The actor's part of the config, in RL from task success."""

    start: str  # the checkpoint with the first weights
    model: ModelConfig  # with the job's denoising steps
    env: TrainingEnvironmentConfig
    tasks: list[str]  # each by its own name
    shapes: TaskShapes
    method: Method
    noise: float  # σ of the offset, or Flow-SDE's noise level
    precision: str
    seed: int
    hardware: RoleConfig


@dataclass(frozen=True, kw_only=True)
class EpisodesRequest:
    """Episodes to run. The result depends on this record and the weights, whoever computes it."""

    step: int
    first: int  # the first one's index within the step; with the step, it seeds the exploration
    plans: list[EpisodePlan]
