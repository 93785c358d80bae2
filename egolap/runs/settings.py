"""The settings with which a run is resumed or forked: its own, changed only by what the user gives anew."""

import logging
from typing import Any

from egolap.config import provenance
from egolap.config.base import flatten
from egolap.config.jobs import JobConfig
from egolap.errors import UserError
from egolap.runs.folder import RunFolder

CRITIC_SHAPE = ("critic.width", "critic.ensemble", "critic.privileged", "env.tasks", "env.embodiment")
TRAINED_WEIGHTS = ("model", "adapt", "lora", "freeze_vision", "train")
FIXED_IN_FORKS = (*TRAINED_WEIGHTS, "conventions", "target", "method", "episodes_per_step", *CRITIC_SHAPE)
DERIVED = ("data", "sim.tasks")  # a run works these out, unless they are given
log = logging.getLogger(__name__)


def for_resume[Config: JobConfig](config: Config, run: RunFolder) -> Config:
    """Returns the run's settings with the user's changes. Raises if one of those would alter the result."""
    command = run.info().command
    if command != config.COMMAND:
        raise UserError(f"{run.path} holds a {command} run; choose another --out")
    remembered, resumed = _updated(config, run)
    for key, (old, new) in changes(remembered, resumed).items():
        if not within(key, (*config.RESULT_NEUTRAL, *config.HARDWARE)):
            raise UserError(
                f"{key} is {new!r}, but {run.path} was run with {old!r}; set it back, "
                f"or add --fork {run.path} and choose another --out"
            )
    return resumed


def for_fork[Config: JobConfig](config: Config, parent: RunFolder) -> tuple[Config, dict[str, Any]]:
    """Returns the parent's settings with the user's changes, and the old value of each that alters the result."""
    command = parent.info().command
    if command != config.COMMAND:
        raise UserError(f"--fork: {parent.path} is a {command} run; to start from its weights, use --init")
    remembered, forked = _updated(config, parent)
    before = {}
    for key, (old, _) in changes(remembered, forked).items():
        if within(key, FIXED_IN_FORKS):
            raise UserError(f"{key} differs from {parent.path}, and a fork cannot change it; set it back")
        if not within(key, (*config.RESULT_NEUTRAL, *config.HARDWARE)):
            before[key] = old
    return forked, before


def report(given: JobConfig, resumed: JobConfig, run: RunFolder) -> None:
    """Say where a resumed run differs from the command, and where its hardware changes."""
    kept = [f"{key}={value!r}" for key, (_, value) in changes(given, resumed).items() if key not in DERIVED]
    if kept:
        log.info("%s keeps its own %s", run.path, ", ".join(kept))
    for key, (old, new) in changes(type(resumed).model_validate(run.info().config), resumed).items():
        if not within(key, resumed.RESULT_NEUTRAL):
            log.warning("%s changes from %r to %r: the run goes on, equal up to rounding", key, old, new)


def is_given(config: JobConfig, key: str, run: RunFolder | None = None) -> bool:
    """Whether the user gives a top-level `key` anew, and it comes from neither a preset nor the run."""
    return (key,) in provenance.given_keys(config, config.provenance, run.info().sources if run else None)


def changes(old: JobConfig, new: JobConfig) -> dict[str, tuple[Any, Any]]:
    """Returns the old and new value of each dotted key that differs."""
    before, after = flatten(old.model_dump()), flatten(new.model_dump())
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}


def within(key: str, names: tuple[str, ...]) -> bool:
    """Whether a dotted key is one of `names`, or lies in one of those tables."""
    return any(f"{key}.".startswith(f"{name}.") for name in names)


def _updated[Config: JobConfig](config: Config, run: RunFolder) -> tuple[Config, Config]:
    info, schema = run.info(), type(config)
    remembered = schema.parse(info.config, str(run.path))
    given = provenance.given_keys(config, config.provenance, info.sources)
    values = provenance.updated(remembered.model_dump(), config.model_dump(), given)
    return remembered, schema.parse(values, f"with the settings that {run.path} remembers")
