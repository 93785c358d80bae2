"""The learner's side of an algorithm: which weights train, and their gradients."""

import abc
from collections.abc import Iterator
from typing import Any

from egolap.checkpoints.manifest import ModelMetadata
from egolap.learner.weights import LearnerWeights
from egolap.model.layers import Weights
from egolap.training.mesh import Mesh
from egolap.training.state import Metrics, ParameterGroup


class Objective[Batch](abc.ABC):
    """Each learner host builds one. Annotate `settings` and `batch`, since they arrive as the types named there."""

    @abc.abstractmethod
    def __init__(self, settings: Any, metadata: ModelMetadata, mesh: Mesh) -> None: ...

    @abc.abstractmethod
    def parameter_groups(self) -> dict[str, ParameterGroup]:
        """The weights that train. All others stay as they were at the start."""

    def prepare(self, step: int, weights: LearnerWeights) -> None:  # noqa: B027
        """Do any work for `gradients` that needs no batch. It is called first, while the actors make that batch."""

    @abc.abstractmethod
    def gradients(self, step: int, batch: Batch, weights: LearnerWeights) -> Iterator[tuple[Weights, Metrics]]:
        """Yield a gradient and its metrics for each optimiser update of the step.

        Each is applied before the next is asked for, so `weights` is then up to date.
        """
