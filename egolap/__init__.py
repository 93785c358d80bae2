"""RL post-training for vision-language-action models.

Each name here is imported when it is first used, so that `import egolap` is instant.
"""

import pkgutil
from typing import Any

# `pretrain` and `report` are packages, so those two commands have longer names here.
_DEFINITIONS = {
    "GrpoConfig": "config.jobs:GrpoConfig",
    "JobError": "errors:JobError",
    "Observation": "data.observation:Observation",
    "Policy": "policy:Policy",
    "PretrainConfig": "config.jobs:PretrainConfig",
    "Request": "policy:Request",
    "SimConfig": "config.closed_loop:SimConfig",
    "UserError": "errors:UserError",
    "VLA": "vla:VLA",
    "annotate": "annotation.annotate:annotate",
    "compare": "experiments.comparison:compare",
    "evaluate": "evaluation.heldout:evaluate",
    "evaluate_in_simulation": "orchestrator.closed_loop:evaluate",
    "export_checkpoint": "conversion.convert:export_checkpoint",
    "grid": "experiments.grid:grid",
    "grpo": "orchestrator.grpo:grpo",
    "import_checkpoint": "conversion.convert:import_checkpoint",
    "load_config": "config.loading:load",
    "load_dataset": "data.mixture:load_dataset",
    "prepare": "data.prepare:prepare",
    "read_rollouts": "runs.records:read_rollouts",
    "retrieve": "evaluation.retrieval:retrieve",
    "run_demo": "experiments.demo:run_demo",
    "run_pretraining": "orchestrator.pretraining:pretrain",
    "serve": "serving.server:serve",
    "simulate": "sim.demonstrations:simulate",
    "status": "runs.status:status",
    "study": "experiments.study:study",
    "train_rl": "orchestrator.rl:train",
    "write_report": "report.run:report",
}
__all__ = list(_DEFINITIONS)


def __getattr__(name: str) -> Any:
    if name not in _DEFINITIONS:
        raise AttributeError(f"module 'egolap' has no attribute {name!r}")
    return pkgutil.resolve_name(f"egolap.{_DEFINITIONS[name]}")


def __dir__() -> list[str]:
    return __all__
