"""How the training episodes of an `rl` run went, task by task."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from egolap.runs import records
from egolap.runs.folder import RunFolder

Outcomes = tuple[Int[np.ndarray, " N"], Bool[np.ndarray, " N"]]  # each episode's step, and whether it succeeded


def outcomes_by_task(run: RunFolder, steps: Sequence[int]) -> dict[str, Outcomes]:
    """Reads these steps' episodes. It leaves out those that were given up, and steps whose files are gone."""
    found: dict[str, list[tuple[int, bool]]] = {}
    for step in steps:
        if (file := records.step_file(run, step)).exists():
            for row in records.read_step(file, ("task", "success", "error")).to_pylist():
                if not row["error"]:
                    found.setdefault(row["task"], []).append((step, row["success"]))
    return {task: (np.array(own)[:, 0], np.array(own, bool)[:, 1]) for task, own in sorted(found.items())}


def success_by_task(run: RunFolder, steps: Sequence[int]) -> dict[str, float]:
    """Returns each task's share of successes over these steps."""
    return {task: float(successes.mean()) for task, (_, successes) in outcomes_by_task(run, steps).items()}
