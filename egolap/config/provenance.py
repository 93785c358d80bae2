"""Where a job's settings came from. It lets a run keep its own settings, apart from those that the user gives anew."""

import copy
from dataclasses import dataclass, field
from typing import Any

import pydantic

Table = dict[str, Any]
Key = tuple[str, ...]


class Sources(pydantic.BaseModel):
    """What a run records of the command that last ran it."""

    preset: str = ""
    file: Table = {}
    """What the user's own TOML files said."""


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """How a config was loaded. It plays no part when configs are compared."""

    sources: Sources = field(default_factory=Sources, compare=False)
    overrides: Table = field(default_factory=dict, compare=False)
    loaded: Table | None = field(default=None, compare=False)  # all values then; None if it was built in Python


def given_keys(config: pydantic.BaseModel, provenance: Provenance, before: Sources | None) -> set[Key]:
    """Returns the keys that the user gives anew, against the `Sources` that a run recorded, if it did.

    A preset's values are never new unless it is another preset, since they change from release to release.
    """
    now = provenance.sources
    if provenance.loaded is None or (before and before.preset != now.preset):
        return set(_leaves(config.model_dump(exclude_unset=True)))
    edited_in_file = _differing(before.file if before else {}, now.file)
    changed_in_python = _differing(provenance.loaded, config.model_dump())
    return set(_leaves(provenance.overrides)) | edited_in_file | changed_in_python


def updated(remembered: Table, values: Table, keys: set[Key]) -> Table:
    """Returns a copy of `remembered`, with each of `keys` taken from `values`."""
    result = copy.deepcopy(remembered)
    for key in keys:
        target, source = result, values
        for depth, part in enumerate(key, 1):
            if part not in source:
                target.pop(part, None)
                break
            if depth == len(key) or not isinstance(source[part], dict):
                target[part] = source[part]
                break
            target, source = target.setdefault(part, {}), source[part]
    return result


def _leaves(table: Table) -> dict[Key, Any]:
    found: dict[Key, Any] = {}
    for name, value in table.items():
        if isinstance(value, dict) and value:
            found |= {(name, *key): leaf for key, leaf in _leaves(value).items()}
        else:
            found[name,] = value
    return found


def _differing(first: Table, second: Table) -> set[Key]:
    ours, theirs = _leaves(first), _leaves(second)
    return {key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)}
