"""Accounting for every tensor of a source, before any is read."""

from collections.abc import Collection, Mapping
from pathlib import Path

from egolap.errors import UserError

Shapes = Mapping[str, tuple[int, ...]]
SHOWN = 4


def check(source: Path, found: Shapes, expected: Shapes) -> None:
    """Refuses a source whose tensors' names or shapes are not exactly those expected."""
    if unknown := found.keys() - expected.keys():
        raise UserError(f"{source} has tensors that egolap's model has no place for: {_some(unknown)}")
    if missing := expected.keys() - found.keys():
        raise UserError(f"{source} lacks tensors: {_some(missing)}; complete the download")
    for name, shape in expected.items():
        if found[name] != shape:
            raise UserError(f"{source}: {name} has shape {found[name]}, but the model's sizes give {shape}")


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:SHOWN]) + (f" and {len(names) - SHOWN} more" if len(names) > SHOWN else "")
