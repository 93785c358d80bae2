"""`run.json`: a run's record of its settings, its first weights and its data."""

import contextlib
import json
import uuid
from typing import Any

import numpy as np
import pydantic

from egolap.config.base import Settings
from egolap.config.jobs import GrpoConfig, JobConfig, PretrainConfig, RlConfig
from egolap.config.provenance import Sources
from egolap.config.task_rl import TaskRlConfig

FORMAT = 2


class DataOrder(Settings):
    """The order in which a run reads its samples.

    Step n trains on the samples from position `offset` + (n − 1) × batch size, in the shuffle with this seed.
    """

    seed: int
    offset: int = 0

    @classmethod
    def for_seed(cls, seed: int) -> "DataOrder":
        """Derives the order from a run's seed."""
        # Grain shuffles epoch e with seed + e, so consecutive seeds would share their epochs.
        return cls(seed=int(np.random.SeedSequence(seed).generate_state(1)[0] >> 1))


class Fork(Settings):
    """A point at which a run left its parent."""

    step: int
    changed: dict[str, Any] = {}
    """The parent's value of each setting that changed."""


class RunInfo(Settings):
    """The contents of `run.json`."""

    format: int = FORMAT
    command: str
    config: dict[str, Any]
    sources: Sources | None = None
    data_digest: str
    """Empty if the run reads no dataset."""
    data_order: DataOrder
    code_digest: str = ""
    """Of the user's own code that decides the result, such as a reward function."""
    start_digest: str = ""
    """Of the weights that `--init` gave."""
    start_config: dict[str, Any] = {}
    """The `history` of the run that made those weights."""
    forked_from: str = ""
    forks: list[Fork] = []
    id: str = pydantic.Field(default_factory=lambda: uuid.uuid4().hex[:12])

    @property
    def settings(self) -> JobConfig:
        """The config. Of an algorithm from outside the package, only what it shares with GRPO, or with all RL runs."""
        for schema in (PretrainConfig, GrpoConfig, TaskRlConfig):
            if self.command == schema.COMMAND:
                return schema.model_validate(self.config)
        with contextlib.suppress(KeyError, pydantic.ValidationError):  # unless it lacks or redefines one of GRPO's keys
            return GrpoConfig.model_validate({key: self.config[key] for key in GrpoConfig.model_fields})
        return RlConfig.model_validate({key: self.config[key] for key in self.config.keys() & RlConfig.model_fields})

    @property
    def fork_step(self) -> int:
        """The step after which the run's own training began."""
        return self.forks[-1].step if self.forks else 0

    def history(self, step: int) -> dict[str, Any]:
        """Describes how the weights of `step` came about: settings, data, any forks, and under `init` the start."""
        history = self.config | {"steps": step, "data_digest": self.data_digest[:8]}
        changes = [f"{fork.changed} to step {fork.step}" for fork in self.forks if fork.changed.keys() - {"seed"}]
        if changes:
            history["before"] = ", ".join(changes)
        if self.start_digest:
            history["init"] = self.start_config or {"weights": self.start_digest[:8]}
        return history


def parse(content: bytes) -> RunInfo:
    """Reads a record of this format or an earlier one. `format` stays as it was stored."""
    fields = json.loads(content)
    if fields["format"] == 1:
        _migrate_format_1(fields)
    return RunInfo.model_validate(fields)


def _migrate_format_1(fields: dict[str, Any]) -> None:
    """Say in today's terms what such a run did, so that it resumes as it would have."""
    config = fields["config"]
    config["validation_episodes"] = 0
    fields["data_order"] = {"seed": config["seed"]}
    if fields["forked_from"]:
        step = fields["forked_from"].rpartition("step-")[2]
        fields["forks"] = [{"step": int(step) if step.isdecimal() else 0}]
    if fields["command"] == "grpo" and config["update"]["minibatches"] * config["update"]["passes"] > 1:
        config["optimizer"]["schedule_unit"] = "updates"
