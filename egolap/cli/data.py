"""Making and checking sets."""

import functools
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from egolap.cli.options import Json, Overrides, Urdf
from egolap.cli.output import show, show_inspection, show_presets
from egolap.errors import UserError

app = typer.Typer()
data_app = typer.Typer(help="Turn recordings into training sets.", no_args_is_help=True)
app.add_typer(data_app, name="data")


@data_app.command()
def prepare(
    source: Annotated[str, Argument(help="Recordings: LeRobot, RLDS, EgoVerse, EgoDex or ABC. A folder or hub name.")],
    spec: Annotated[str, Option(help="A robot preset's name, or a TOML file.")],
    out: Annotated[str, Option(help="Where the set goes. Running the same command again resumes it.")],
    overrides: Overrides = None,
    urdf: Urdf = None,
    partial: Annotated[bool, Option("--partial", help="Leave out, and count, what is missing or unusable.")] = False,
    address: Annotated[str, Option(help="A Ray cluster whose nodes all see the source and --out.")] = "",
    as_json: Json = False,
) -> None:
    """Cut recordings into one-second windows with their language actions."""
    from egolap.data import prepare
    from egolap.data.spec import load_spec

    workers = prepare.on_this_machine
    if address:
        from egolap.orchestrator.preparing import on_cluster

        workers = functools.partial(on_cluster, address)
    show(prepare.prepare(source, load_spec(spec, overrides or ()), out, urdf, partial, workers).summary(), as_json)


@data_app.command()
def simulate(
    out: Annotated[str, Option(help="Where the set goes.")],
    episodes: Annotated[int, Option(min=1, help="In all. The tasks take turns.")] = 4200,
    tasks: Annotated[
        str, Option(help="Tasks or families, with commas between, or metaworld:mt50. pick@slate gives a look.")
    ] = "all",
    embodiment: Annotated[Literal["robot", "hand"], Option(help="Hands are seen from a moving head.")] = "robot",
    as_json: Json = False,
) -> None:
    """Make a set of scripted demonstrations in the simulated suite, or in Meta-World."""
    from egolap.envs.simulate import simulate

    worthwhile = episodes > 100  # a process takes a second to start
    show(simulate(episodes, out, tasks.split(","), embodiment, worthwhile).summary(), as_json)


@app.command()
def presets(
    name: Annotated[str | None, Argument(help="A preset to print. Without one, all are listed.")] = None,
    spec: Annotated[str | None, Option(help="A spec to print, where a config has the same name.")] = None,
    mixture: Annotated[str | None, Option(help="A mixture to print, likewise.")] = None,
    as_json: Json = False,
) -> None:
    """List the configs, robot specs and mixtures that come with egolap, or print one to copy."""
    from egolap.data.presets import list_presets, read_preset

    asked = [(each, kind) for each, kind in ((name, None), (spec, "spec"), (mixture, "mixture")) if each]
    if len(asked) > 1:
        raise UserError("give one preset at a time")
    if not asked:
        return show_presets(list_presets(), as_json)
    text = read_preset(*asked[0])
    return show({"toml": text}, as_json) if as_json else print(text, end="")


@app.command()
def install(benchmark: Annotated[str, Argument(help="metaworld or libero.")], as_json: Json = False) -> None:
    """Install a published benchmark's simulator, in a Python environment of its own."""
    from egolap.benchmarks.interpreters import install

    show({"python": install(benchmark)}, as_json)


@data_app.command()
def inspect(
    path: Annotated[str, Argument(help="Recordings, a prepared set, or a mixture's file.")],
    overrides: Overrides = None,
    spec: Annotated[str | None, Option(help="How to read recordings. By default, a spec is drafted.")] = None,
    urdf: Urdf = None,
    out: Annotated[str, Option(help="The picture sheet to write.")] = "sheet.html",
    as_json: Json = False,
) -> None:
    """Say what a source or set holds, and draw frames beside their language actions."""
    from egolap.report.inspection import inspect

    show_inspection(inspect(path, out, spec, overrides or (), urdf), as_json)


@app.command()
def annotate(
    source: Annotated[Path, Argument(help="A prepared set.")],
    out: Annotated[str, Option(help="Where the copy with rationales goes. Running the same command again resumes.")],
    model: Annotated[str, Option(help="The model's name at the endpoint.")],
    base_url: Annotated[str, Option(help="An OpenAI-compatible endpoint. Your images are sent to it.")],
    overrides: Overrides = None,
    key_variable: Annotated[str, Option(help="The environment variable that holds the API key.")] = "",
    as_json: Json = False,
) -> None:
    """Have a vision-language model write motion-level rationales, or subtasks and boxes."""
    from egolap.config.loading import override

    if not find_spec("openai"):
        raise UserError("annotate needs the openai package; install the `annotate` extra")
    from egolap.annotation.annotate import annotate
    from egolap.annotation.annotator import AnnotatorConfig

    settings = override({"model": model, "base_url": base_url, "key_variable": key_variable}, overrides or ())
    show(annotate(source, out, AnnotatorConfig.parse(settings, "annotate")), as_json)
