"""Keeping a run's best checkpoint."""

from egolap.cluster.workers import Backend
from egolap.orchestrator.opening import OpenRun


def offer(backend: Backend, run: OpenRun, step: int) -> None:
    """If `sim.every` asks for it, keep the best of the start and the checkpoints so far."""
    config = run.config
    if config.sim.every:
        from egolap.orchestrator.closed_loop import keep_best  # only this needs Gymnasium

        keep_best(backend, config.cluster, run.folder, config.sim, 0)
        if step and config.due(step, config.sim.every):
            keep_best(backend, config.cluster, run.folder, config.sim, step)
