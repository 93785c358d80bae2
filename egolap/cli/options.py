"""Arguments that several commands take."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Config = Annotated[str, Argument(help="A preset's name, or a TOML file.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings to change.")]
Out = Annotated[str, Option(help="The run folder. Running the same command again resumes it.")]
Run = Annotated[str, Argument(help="A run folder.")]
Checkpoint = Annotated[str, Argument(help="A checkpoint, or a run for its newest.")]
Urdf = Annotated[Path | None, Option(help="The robot's kinematics, as URDF or MJCF.")]
Data = Annotated[
    str | None, Option(help="A prepared set, or a mixture's file. By default, the one that the run or its source used.")
]
Init = Annotated[str | None, Option(help="The checkpoint, or run, whose weights to start from.")]
Fork = Annotated[str | None, Option(help="A checkpoint, or run, to continue in --out with changed settings.")]
HeldOut = Annotated[int, Option(min=2, help="The most held-out observations to evaluate each run on.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def job_settings(schema: Any, config: str, overrides: list[str] | None, data: str | None) -> Any:
    """Loads a command's config, with `--data` applied."""
    from egolap.config.loading import load

    settings = load(schema, config, overrides or ())
    return settings.model_copy(update={"data": data}) if data else settings


def sim_settings(overrides: Iterable[str]) -> Any:
    """Parses the overrides of a closed-loop evaluation."""
    from egolap.config import closed_loop, loading

    return closed_loop.SimConfig.parse(loading.override({}, overrides), "--sim")
