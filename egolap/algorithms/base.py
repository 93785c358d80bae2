"""The interface between an algorithm and the RL loop."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from egolap.checkpoints.manifest import Checkpoint, ModelMetadata
from egolap.cluster.workers import Backend, Role
from egolap.config.jobs import RlConfig
from egolap.data.mixture import Mixture
from egolap.evaluation.served import Measures
from egolap.learner.objective import Objective
from egolap.runs.folder import Row, RunFolder

# Has the actors call one of their methods on each request, with the latest weights, and gives the results.
AskActors = Callable[[Callable[..., Any], Sequence[Any]], list[Any]]


@dataclass(frozen=True, kw_only=True)
class RunContext[Config: RlConfig]:
    """What an algorithm is given of its run."""

    config: Config
    folder: RunFolder
    data: Mixture | None
    metadata: ModelMetadata
    backend: Backend  # for any workers of its own, such as a reward service

    @property
    def dataset(self) -> Mixture:
        """The data of an algorithm that needs some."""
        assert self.data is not None
        return self.data


@dataclass(frozen=True, kw_only=True)
class Experience:
    """One step's rollouts, ready to learn from."""

    batch: Any
    """The argument of the objective's `gradients`."""
    record: Callable[[], Row] = field(default=dict)
    """Writes whatever is kept of the step, and returns its metrics. It runs while the learner works."""


class Algorithm[Config: RlConfig](abc.ABC):
    """The driver's side of an algorithm. It names an actor and an objective, which run in processes of their own.

    Step n goes: `requests(n)` → the actor's `rollout` → `experience` → the objective's `gradients`. The run is exact,
    on any fleet and after any kill, if each of these depends only on its arguments, the config and the weights.
    """

    PROGRESS: ClassVar[tuple[str, ...]] = ()
    """The metrics that the progress bar shows."""

    def __init__(self, run: RunContext[Config]) -> None:
        self.run = run
        self.config = run.config

    @classmethod
    def needs_data(cls, config: Config) -> bool:
        """Whether the job reads a dataset. If not, it is given None."""
        return True

    @classmethod
    def metadata(cls, config: Config, start: ModelMetadata) -> ModelMetadata:
        """The metadata of the checkpoints that the job saves."""
        return start

    @classmethod  # noqa: B027
    def check(cls, config: Config, data: Mixture | None, start: Checkpoint, trained_on: bool) -> None:
        """Raise a `UserError` if the job cannot work. It is called before anything is written.

        `trained_on` says that `start` comes from a run on this very data.
        """

    @classmethod
    def code_digest(cls, config: Config) -> str:
        """Identify the user's code that the result depends on. A run does not resume if this changes."""
        return ""

    @abc.abstractmethod
    def actor(self) -> Role:
        """The actors' class and its arguments. It needs the methods `load(update)` and `rollout(request)`."""

    @abc.abstractmethod
    def objective(self) -> tuple[type[Objective], Any]:
        """The learner's objective, and the settings that it is built from."""

    @abc.abstractmethod
    def requests(self, step: int) -> Sequence[Any]:
        """The work items of a step. It is called on another thread, at least one step ahead."""

    @abc.abstractmethod
    def experience(self, step: int, version: int, results: Sequence[Any]) -> Experience:
        """Score a step's rollouts. `results` answer its requests, and come from the weights after step `version`."""

    def learner_gib(self) -> float:
        """The memory that each of the learner's devices will need, or 0 if that is not known."""
        return 0

    def validate(self, ask_actors: AskActors) -> Measures:
        """Measure the latest weights on each validation observation. The best checkpoint is chosen by these."""
        return {}

    def processes(self) -> list[dict[str, Any]]:
        """The algorithm's own workers, for `egolap status`."""
        return []

    def close(self) -> None:  # noqa: B027
        """Stop the algorithm's own workers."""
