"""The random models and data that the checks run on."""

from pathlib import Path

from egolap.bench import workloads
from egolap.child import EGOLAP
from egolap.config.model import ExpertConfig, ModelConfig, TrunkConfig, VisionConfig
from egolap.data.mixture import Mixture

# PaliGemma's head sizes and sequence lengths, which decide the attention kernel, and a vocabulary of two blocks.
NARROW = workloads.Workload(
    model=ModelConfig(
        vision=VisionConfig(layers=1, width=144, mlp_width=288, heads=2),
        trunk=TrunkConfig(layers=2, width=128, mlp_width=512, heads=2, vocabulary=40_000),
        expert=ExpertConfig(width=32, mlp_width=64),
    )
)
TINY = workloads.Workload(
    model=ModelConfig(
        vision=VisionConfig(image_size=32, patch_size=16, layers=1, width=32, mlp_width=64, heads=2),
        trunk=TrunkConfig(layers=2, width=128, mlp_width=256, heads=2, head_size=64, vocabulary=2048),
        expert=ExpertConfig(width=32, mlp_width=64),
    )
)
TINY_JOB = f"""
observations = 4
fleet.actors = 0
validation.every = 0
validation_episodes = 0
optimizer.learning_rate = 1e-4
sampling = {{ group_size = 8, max_tokens = 48, ignore_eos = true }}
rewards = {{ function = "{workloads.REWARDS["function"]}", replace = true }}
"""


def narrow(scratch: Path) -> tuple[Mixture, Path]:
    """Returns a set and a checkpoint of the narrow model."""
    return Mixture(scratch / "narrow/set"), scratch / "narrow/start"


def tiny_job(scratch: Path) -> list[str]:
    """Returns the command for a GRPO job on the tiny model, less its `--out`."""
    (config := scratch / "tiny.toml").write_text(TINY_JOB)
    inputs = ["--data", str(scratch / "tiny/set"), "--init", str(scratch / "tiny/start")]
    return [*EGOLAP, "grpo", str(config), "--json", *inputs]


def make_all(scratch: Path) -> None:
    """Writes both. Writing a checkpoint opens the device, so a check that starts jobs cannot do it."""
    for name, workload in {"narrow": NARROW, "tiny": TINY}.items():
        data = workloads.make_set(workload, 16, scratch / name / "set")
        workloads.make_checkpoint(workload, data, scratch / name / "start")
