"""What every learner process is told as it starts."""

from dataclasses import dataclass

from egolap.checkpoints.manifest import ModelMetadata
from egolap.config.hardware import LearnerConfig
from egolap.config.jobs import CheckpointConfig


@dataclass(frozen=True, kw_only=True)
class LearnerSetup:
    run: str
    data: str
    start: str | None  # the checkpoint with the first weights
    resume: str | None  # the checkpoint to go on from
    metadata: ModelMetadata  # of the checkpoints that it saves
    seed: int
    precision: str
    hardware: LearnerConfig
    checkpoints: CheckpointConfig
    planned_gib: float = 0  # for each device
    rank: int = 0  # among the learner's hosts
    coordinator: str = ""  # the address at which they meet
    start_seconds: float = 600
