"""`egolap status`: where a run stands. It reads only, and needs no JAX."""

import contextlib
import json
import statistics
from typing import Any

from egolap import files
from egolap.checkpoints import manifest
from egolap.config.task_rl import TaskRlConfig
from egolap.runs import episodes, lock, sim_results
from egolap.runs.folder import Row, RunFolder

PROCESSES = "processes.json"
RECENT_STEPS = 20


def write_processes(run: RunFolder, processes: list[dict[str, Any]]) -> None:
    """Records the state of a job's workers, for `status` to show."""
    files.write_atomic(run.path / PROCESSES, json.dumps(processes, indent=1).encode())


def status(location: files.PathLike) -> dict[str, Any]:
    """Returns a run's state, progress, newest checkpoint and workers."""
    run = RunFolder(location)
    info, rows, running = run.info(), run.rows(), lock.is_held(run.path)
    steps, step = info.settings.steps, rows[-1]["step"] if rows else 0
    newest = _newest(run) or _newest(run)  # a running job may remove a checkpoint just as it is read
    finished = newest is not None and newest.step >= steps
    pace = statistics.median(row["seconds"] for row in rows[-RECENT_STEPS:]) if rows else None
    listed = running and (run.path / PROCESSES).exists()
    state = "finished" if finished else "stopped"
    return {
        "command": info.command,
        "state": "running" if running else state,
        "step": step,
        "steps": steps,
        "checkpoint_step": newest and newest.step,
        "weights_digest": newest and newest.weights_digest,
        "best_step": max(manifest.saved_steps(run.path / manifest.BEST), default=None),
        **(_task_rl(run, rows) if info.command == TaskRlConfig.COMMAND and rows else {}),
        "seconds_per_step": pace,
        "seconds_left": pace and round(pace * max(0, steps - step), 1),
        "processes": json.loads((run.path / PROCESSES).read_bytes()) if listed else [],
    }


def _task_rl(run: RunFolder, rows: list[Row]) -> dict[str, Any]:
    """The episodes so far, and how the recent ones went. Training explores, so the served policy does better."""
    recent = rows[-RECENT_STEPS:]
    fits = [row["explained_variance"] for row in recent if row.get("explained_variance") is not None]
    selections = [each for each in sim_results.read_all(run.path) if each.purpose == "selection"]
    by_task = episodes.success_by_task(run, [row["step"] for row in recent])
    return {
        "episodes": rows[-1]["episodes"],
        "seconds": round(sum(row["seconds"] for row in rows), 1),
        "served_success": [{"step": each.step, "success": each.success} for each in selections[-3:]],
        "training_success": [{"task": task, "success": success} for task, success in by_task.items()],
        "explained_variance": statistics.fmean(fits) if fits else None,
    }


def _newest(run: RunFolder) -> manifest.Checkpoint | None:
    for step in reversed(manifest.saved_steps(run.path)):
        with contextlib.suppress(manifest.DamagedError, manifest.PrunedError):
            return manifest.Checkpoint.open(manifest.step_folder(run.path, step))
    return None
