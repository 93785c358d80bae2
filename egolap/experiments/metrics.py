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
from egolap.runs.folder import RunFolder


class Metric(NamedTuple):
    title: str
    higher_is_better: bool = False


METRICS = {
    "success": Metric("Success in simulation", True),
    "progress": Metric("Progress in simulation", True),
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
    values: Float[np.ndarray, " N"]
    episodes: Int[np.ndarray, " N"]  # values that share one are not independent


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """How each run is measured."""

    data: files.PathLike
    observations: int
    sim: SimConfig | None = None
    retrieval: files.PathLike | None = None  # a mixture of robots and people

    def measure(self, runs: Sequence[RunFolder], checkpoints: Sequence[Checkpoint]) -> list[dict[str, Values]]:
        """Every metric of one checkpoint of each run."""
        found = []
        for run, checkpoint in zip(runs, checkpoints, strict=True):
            found.append(_named(heldout.measure_once(run, checkpoint, self.data, self.observations)))
            if self.retrieval:
                observations = min(self.observations, retrieval.OBSERVATIONS)
                found[-1] |= _retrieval(run, checkpoint, self.retrieval, observations)
        if self.sim:
            for result, own in zip(
                closed_loop.measure_all([each.folder for each in checkpoints], self.sim), found, strict=True
            ):
                column = {
                    key: np.array([each[key] for each in result.episodes]) for key in ("success", "progress", "seed")
                }
                # The tasks of one seed have much the same layout.
                own |= {key: Values(1.0 * column[key], column["seed"]) for key in ("success", "progress")}
        return found


def _retrieval(run: RunFolder, checkpoint: Checkpoint, data: files.PathLike, observations: int) -> dict[str, Values]:
    measure = functools.partial(retrieval.measure, checkpoint, Mixture(data), observations)
    found = retrieval.by_direction(heldout.cached(run, checkpoint, data, f"retrieval-{observations}", measure))
    return {key: each for name, measures in found.items() for key, each in _named(measures, f"{name}_").items()}


def _named(measures: Measures, prefix: str = "") -> dict[str, Values]:
    return {
        prefix + key: Values(each, measures["episode"]) for key, each in measures.items() if prefix + key in METRICS
    }
