"""Presets, TOML files and `key=value` overrides."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from egolap.config.jobs import GrpoConfig, JobConfig, PretrainConfig
from egolap.errors import UserError
from egolap.files import PathLike

PRESETS = Path(__file__).parent / "presets"
COMMANDS = (PretrainConfig.COMMAND, GrpoConfig.COMMAND)

Table = dict[str, Any]
Job = TypeVar("Job", bound=JobConfig)


def load(schema: type[Job], source: PathLike, overrides: Iterable[str] = ()) -> Job:
    """Defaults, then the preset or file `source`, then the overrides."""
    table = _command_table(find(source, PRESETS), schema.COMMAND, ())
    return schema.parse(override(table, overrides), str(source))


def override(table: Table, overrides: Iterable[str]) -> Table:
    for text in overrides:
        key, equals, typed = text.partition("=")
        if not equals or not key.strip():
            raise UserError(f"'{text}' is not an override; write key=value")
        # Scalars stay text for the schema to convert, so that a path such as `data=2024` remains a path.
        value: Any = typed.strip()
        if value.startswith(("[", "{", '"', "'")):
            value = _parse_toml(f"value = {value}", text)["value"]
        for part in reversed(key.strip().split(".")):
            value = {part: value}
        table = _merge(table, value)
    return table


def find(source: PathLike, presets: Path, beside: Path = Path()) -> Path:
    """The preset of that name, or else the file."""
    names = {file.stem: file for file in sorted(presets.glob("*.toml"))}
    file = names.get(str(source), beside / source)
    if not file.is_file():
        raise UserError(f"{source}: no such file or preset; the presets are {', '.join(names)}")
    return file


def read_toml(file: Path) -> Table:
    try:
        return _parse_toml(file.read_text(encoding="utf-8-sig"), str(file))
    except UnicodeDecodeError:
        raise UserError(f"{file}: not UTF-8 text; save it as UTF-8") from None


def _parse_toml(text: str, source: str) -> Table:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{source}: not valid TOML: {error}") from None


def _command_table(file: Path, command: str, seen: tuple[Path, ...]) -> Table:
    """What the file extends, then its top-level keys, then its table for this command."""
    if file.resolve() in seen:
        raise UserError(f"{file}: 'extends' goes round in a circle")
    table = read_toml(file)
    sections = {name: table.pop(name, {}) for name in COMMANDS}
    if not isinstance(sections[command], dict):
        raise UserError(f"{file}: '{command}' must be a table, written [{command}]")
    if "extends" in table:
        parent = find(str(table.pop("extends")), PRESETS, file.parent)
        table = _merge(_command_table(parent, command, (*seen, file.resolve())), table)
    return _merge(table, sections[command])


def _merge(base: Table, top: Table) -> Table:
    return base | {
        key: _merge(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in top.items()
    }
