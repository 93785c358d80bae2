"""`egolap grpo`."""

from typing import Any

from egolap import files
from egolap.algorithms.grpo import Grpo
from egolap.config.jobs import GrpoConfig
from egolap.orchestrator import rl


def grpo(
    config: GrpoConfig, out: files.PathLike, init: files.PathLike | None = None, fork: files.PathLike | None = None
) -> dict[str, Any]:
    """Post-train the checkpoint `init` with GRPO into the run at `out`, or resume that run. Returns its status."""
    return rl.train(Grpo, config, out, init, fork)
