"""LIBERO's four suites of ten tasks (Liu et al., 2023), under the protocol of openpi's evaluation."""

from egolap.benchmarks.benchmark import Benchmark

TASKS = 10  # in each suite
SUITES = {  # LIBERO's name for each, and its time limit in steps
    "spatial": ("libero_spatial", 220),
    "object": ("libero_object", 280),
    "goal": ("libero_goal", 300),
    "long": ("libero_10", 520),
}

LIBERO = Benchmark(
    name="libero",
    everything="all",
    groups={group: [f"{group}-{index}" for index in range(TASKS)] for group in SUITES},
    options={
        f"{group}-{index}": {"suite": suite, "index": index, "max_steps": max_steps}
        for group, (suite, max_steps) in SUITES.items()
        for index in range(TASKS)
    },
    # From MuJoCo 3.3.3 the floors are darker than in the demonstrations, and from 3.4 one task starts wrongly.
    requirements=["hf-libero==0.1.6", "mujoco==3.3.0", "gymnasium~=1.4.0", "huggingface-hub", "pyyaml"],
    excluded=["hydra-core", "thop", "transformers", "wandb"],
    pythons=">=3.11,<3.14",
    protocol={"replan_seconds": 0.25, "episodes": 50, "batch": 5},
)
