"""RL post-training for vision-language-action models.

Each name here is imported when it is first used, so that `import egolap` is instant.
"""

import pkgutil
from typing import Any

# A command that shares its name with a module, such as `pretrain` or `plan`, has a longer name here.
_DEFINITIONS = {
    "AnnotatorConfig": "annotation.annotator:AnnotatorConfig",
    "Client": "client:Client",
    "FastConfig": "config.codecs:FastConfig",
    "GridConfig": "config.grid:GridConfig",
    "GrpoConfig": "config.jobs:GrpoConfig",
    "JobError": "errors:JobError",
    "OatConfig": "config.codecs:OatConfig",
    "Observation": "data.observation:Observation",
    "Policy": "policy:Policy",
    "PretrainConfig": "config.jobs:PretrainConfig",
    "Request": "policy:Request",
    "SampleSize": "plan:SampleSize",
    "SimConfig": "config.closed_loop:SimConfig",
    "TaskRlConfig": "config.task_rl:TaskRlConfig",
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
    "inspect": "report.inspection:inspect",
    "install_benchmark": "benchmarks.interpreters:install",
    "list_presets": "data.presets:list_presets",
    "load_config": "config.loading:load",
    "load_dataset": "data.mixture:load_dataset",
    "load_spec": "data.spec:load_spec",
    "make_codec": "targets.codecs:make",
    "measure_codec": "targets.codecs:measure",
    "plan_grpo": "plan:plan_grpo",
    "plan_pretraining": "plan:plan_pretraining",
    "prepare": "data.prepare:prepare",
    "read_preset": "data.presets:read_preset",
    "read_rollouts": "runs.records:read_rollouts",
    "retrieve": "evaluation.retrieval:retrieve",
    "rl": "orchestrator.task_rl:rl",
    "run_benchmark": "bench:run",
    "run_demo": "experiments.demo:run_demo",
    "run_doctor": "doctor.examination:doctor",
    "run_pretraining": "orchestrator.pretraining:pretrain",
    "score_lines": "rewards.lines:score_lines",
    "serve": "serving.server:serve",
    "simulate": "envs.simulate:simulate",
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
