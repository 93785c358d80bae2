"""`egolap rl`."""

from typing import Any

from egolap import files
from egolap.algorithms.task_rl import TaskRl
from egolap.config.task_rl import TaskRlConfig
from egolap.orchestrator.rl import train


def rl(
    config: TaskRlConfig, out: files.PathLike, init: files.PathLike | None = None, fork: files.PathLike | None = None
) -> dict[str, Any]:
    """Train the checkpoint `init` on task success into the run at `out`, or resume that run. Returns its status."""
    return train(TaskRl, config, out, init, fork)
