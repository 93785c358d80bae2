"""Presets, TOML files and `key=value` overrides."""

import functools
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from egolap.config.base import Command
from egolap.config.codecs import FastConfig, OatConfig
from egolap.config.grid import GridConfig
from egolap.config.jobs import GrpoConfig, JobConfig, PretrainConfig
from egolap.config.provenance import Provenance, Sources
from egolap.config.task_rl import TaskRlConfig
from egolap.errors import UserError
from egolap.files import PathLike

# A wheel carries the repository's `configs` folder inside this package. A checkout has it at its root.
_PACKAGED = Path(__file__).parent / "presets"
PRESETS = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "configs"
COMMANDS = [schema.COMMAND for schema in (PretrainConfig, GrpoConfig, TaskRlConfig, FastConfig, OatConfig, GridConfig)]
STUDY_ARMS = ["paper", "control"]  # tables that only `study` reads

Table = dict[str, Any]


def load[Job: Command](schema: type[Job], source: PathLike, overrides: Iterable[str] = ()) -> Job:
    """Builds a config from the defaults, then the preset or file `source`, then the overrides."""
    tables = {file: _with_command(table, file, schema) for table, file in _lineage(source, PRESETS)}
    overrides = list(overrides)
    config = schema.parse(override(functools.reduce(_merge, tables.values()), overrides), str(source))

    presets = [file.stem for file in tables if file.parent == PRESETS]
    own_files = [table for file, table in tables.items() if file.parent != PRESETS]
    sources = Sources(preset=presets[-1] if presets else "", file=functools.reduce(_merge, own_files, {}))
    provenance = Provenance(sources=sources, overrides=override({}, overrides), loaded=config.model_dump())
    return config.with_provenance(provenance)


def read_extended(source: PathLike, presets: Path) -> Table:
    """Reads a preset or TOML file, merged over all that it extends."""
    return functools.reduce(_merge, (table for table, _ in _lineage(source, presets)))


def override(table: Table, overrides: Iterable[str]) -> Table:
    """Returns `table` with each `dotted.key=value` override applied."""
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
    """Returns the preset of that name, or else the file."""
    names = {file.stem: file for file in sorted(presets.glob("*.toml"))}
    file = names.get(str(source), beside / source)
    if not file.is_file():
        raise UserError(f"{source}: no such file or preset; the presets are {', '.join(names)}")
    return file


def read_toml(file: Path) -> Table:
    """Reads one TOML file, without following `extends`."""
    try:
        return _parse_toml(file.read_text(encoding="utf-8-sig"), str(file))
    except UnicodeDecodeError:
        raise UserError(f"{file}: not UTF-8 text; save it as UTF-8") from None


def _parse_toml(text: str, source: str) -> Table:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{source}: not valid TOML: {error}") from None


def _with_command(table: Table, file: Path, schema: type[Command]) -> Table:
    """Merges a file's top-level keys, which are for the training commands, with its table for this command.

    A schema that extends another command's reads that command's table first.
    """
    commands = [vars(kind)["COMMAND"] for kind in reversed(schema.__mro__) if "COMMAND" in vars(kind)]
    sections = {name: table.pop(name, {}) for name in dict.fromkeys([*COMMANDS, *STUDY_ARMS, *commands])}
    merged = table if issubclass(schema, JobConfig) else {}
    for command in commands:
        if not isinstance(sections[command], dict):
            raise UserError(f"{file}: '{command}' must be a table, written [{command}]")
        merged = _merge(merged, sections[command])
    return merged


def _lineage(source: PathLike, presets: Path) -> list[tuple[Table, Path]]:
    """Reads all that a file extends, and then the file."""
    found: list[tuple[Table, Path]] = []
    while source or not found:
        file = find(source, presets, found[0][1].parent if found else Path())
        if any(file.samefile(earlier) for _, earlier in found):
            raise UserError(f"{file}: 'extends' goes round in a circle")
        table = read_toml(file)
        source = str(table.pop("extends", ""))
        found.insert(0, (table, file))
    return found


def _merge(base: Any, top: Any) -> Any:
    """Tables merge key by key. Into a list, the keys are positions, as in `arms.0.down`."""
    if isinstance(base, list) and isinstance(top, dict) and top.keys() <= set(map(str, range(len(base)))):
        return [_merge(item, top[str(i)]) if str(i) in top else item for i, item in enumerate(base)]
    if isinstance(base, dict) and isinstance(top, dict):
        return base | {key: _merge(base.get(key), value) for key, value in top.items()}
    return top
