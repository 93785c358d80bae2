"""What runs are compared by. Every run meets the same observations, layouts and random numbers."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from egolap import files
from egolap.checkpoints.manifest import Checkpoint
from egolap.config.closed_loop import SimConfig
from egolap.data.mixture import Mixture
from egolap.evaluation import heldout, retrieval
from egolap.evaluation.served import Measures
from egolap.orchestrator import closed_loop
from egolap.report import served
from egolap.report.validation import gripper_outcomes
from egolap.runs.folder import RunFolder


class Metric(NamedTuple):
    title: str
    higher_is_better: bool = False


BY_TASK = "success/"  # and then a task's name, for the success in that task alone
METRICS = {
    "success": Metric("Success in simulation", True),
    "progress": Metric("Progress in simulation", True),
    **{key: Metric(title, key == "gripper_caught") for key, title in served.TITLES.items()},
    "sampled_cost": Metric("Held-out sampled cost"),
    "greedy_cost": Metric("Held-out greedy cost"),
    "invalid_rate": Metric("Held-out invalid rate"),
    "flow_loss": Metric("Held-out flow loss"),
    "robot_to_human_r1": Metric("Robot to human R@1", True),
    "robot_to_human_mrr": Metric("Robot to human MRR", True),
    "human_to_robot_r1": Metric("Human to robot R@1", True),
    "human_to_robot_mrr": Metric("Human to robot MRR", True),
}


class Values(NamedTuple):
    """One metric of one checkpoint, for each observation, simulated episode or gripper change."""

    values: Float[np.ndarray, " N"]
    episodes: Int[np.ndarray, " N"]  # values that share one are not independent
    still: float | None = None  # the mean of a robot that stands still


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """How each run is measured."""

    data: files.PathLike | None  # None leaves only the simulation
    observations: int
    sim: SimConfig | None = None
    retrieval: files.PathLike | None = None  # a mixture of robots and people

    def measure(self, runs: Sequence[RunFolder], checkpoints: Sequence[Checkpoint]) -> list[dict[str, Values]]:
        """Measure one checkpoint of each run by every metric that applies to it."""
        results = []
        for run, checkpoint in zip(runs, checkpoints, strict=True):
            metrics: dict[str, Values] = {}
            if self.data:
                metrics |= _held_out_values(heldout.measure_once(run, checkpoint, self.data, self.observations))
            if self.retrieval:
                metrics |= _retrieval(run, checkpoint, self.retrieval, min(self.observations, retrieval.OBSERVATIONS))
            results.append(metrics)
        if self.sim:
            simulated = closed_loop.measure_all([checkpoint.folder for checkpoint in checkpoints], self.sim)
            for metrics, result in zip(results, simulated, strict=True):
                layouts = np.array([each["seed"] for each in result.episodes])  # much the same in all tasks of a seed
                for key in ("success", "progress"):
                    metrics[key] = Values(np.array([float(each[key]) for each in result.episodes]), layouts)
                tasks = np.array([each["task"] for each in result.episodes])
                for task in dict.fromkeys(tasks.tolist()):
                    own = tasks == task
                    metrics[f"{BY_TASK}{task}"] = Values(metrics["success"].values[own], layouts[own])
        return results


def _held_out_values(measures: Measures) -> dict[str, Values]:
    """Turn the measures of each observation into metrics."""
    metrics = {}
    for key in METRICS.keys() & measures.keys():
        applies = ~np.isnan(measures[key])
        still = float(measures[f"still_{key}"][applies].mean()) if f"still_{key}" in measures else None
        metrics[key] = Values(measures[key][applies], measures["episode"][applies], still)
    if "gripper_changes" in measures and measures["gripper_changes"].any():
        episodes = np.repeat(measures["episode"], measures["gripper_changes"])
        metrics["gripper_caught"] = Values(gripper_outcomes(measures), episodes, still=0.0)
    return metrics


def _retrieval(run: RunFolder, checkpoint: Checkpoint, data: files.PathLike, observations: int) -> dict[str, Values]:
    measure = functools.partial(retrieval.measure, checkpoint, Mixture(data), observations)
    cached = heldout.cached(run, checkpoint, data, f"retrieval-{observations}", measure)
    return {
        f"{direction}_{key}": Values(values, measures["episode"])
        for direction, measures in retrieval.by_direction(cached).items()
        for key, values in measures.items()
        if f"{direction}_{key}" in METRICS
    }
