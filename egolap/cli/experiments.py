"""Comparing runs, and the paper's baselines."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

from egolap.cli.options import Config, Data, HeldOut, Json, Out, Overrides, Run, job_settings, sim_settings
from egolap.cli.output import show, show_comparison
from egolap.errors import UserError

app = typer.Typer()
codec_app = typer.Typer(help="Make and measure the baselines' action tokens.", no_args_is_help=True)
app.add_typer(codec_app, name="codec")

Chunks = Annotated[str, Option(help="A prepared set, or a mixture's file.")]
CodecOut = Annotated[str, Option(help="Where the codec goes. Running the same command again resumes it.")]


@app.command()
def compare(
    runs: Annotated[list[str], Argument(help="Run folders. The first is the baseline.")],
    out: Annotated[str, Option(help="The page to write.")] = "comparison.html",
    data: Data = None,
    observations: HeldOut = 2048,
    sim: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Also in simulation, as in --sim tasks=all. Repeatable.")
    ] = None,
    retrieval: Annotated[str | None, Option(help="Also by retrieval, in this mixture of robots and people.")] = None,
    as_json: Json = False,
) -> None:
    """Group runs into arms, and give paired differences on held-out episodes."""
    closed_loop = sim_settings(sim) if sim else None
    from egolap.experiments import comparison

    show_comparison(comparison.compare(runs, out, data, observations, closed_loop, retrieval), as_json)


@app.command()
def study(
    config: Config,
    out: Out,
    overrides: Annotated[list[str] | None, Argument(help="Settings, as pretrain.KEY=VALUE or grpo.KEY=VALUE.")] = None,
    data: Data = None,
    seeds: Annotated[int, Option(min=1, help="How many seeds, counted up from the config's.")] = 3,
    observations: HeldOut = 2048,
    as_json: Json = False,
) -> None:
    """Compare reasoning-sampled RL, action-only RL and more supervised training."""
    from egolap.config.jobs import GrpoConfig, PretrainConfig

    supervised, rl = _settings(config, overrides, data, PretrainConfig, GrpoConfig)
    from egolap.experiments import study

    result = study.study(supervised, rl, out, range(supervised.seed, supervised.seed + seeds), observations)
    show_comparison(result, as_json)


@app.command()
def grid(
    config: Config,
    out: Out,
    overrides: Annotated[list[str] | None, Argument(help="Settings, after grid., pretrain., fast. or oat.")] = None,
    data: Annotated[str | None, Option(help="A mixture of robots and people. By default, one is simulated.")] = None,
    as_json: Json = False,
) -> None:
    """Pre-train the paper's systems by one recipe, and compare them."""
    from egolap.config.codecs import FastConfig, OatConfig
    from egolap.config.grid import GridConfig
    from egolap.config.jobs import PretrainConfig

    own, recipe, fast, oat = _settings(config, overrides, data, GridConfig, PretrainConfig, FastConfig, OatConfig)
    from egolap.experiments import grid

    show_comparison(grid.grid(own, recipe, fast, oat, out), as_json)


@app.command()
def retrieve(
    run: Run,
    data: Data = None,
    observations: Annotated[int, Option(min=2, help="The most held-out observations of each kind of body.")] = 1024,
    as_json: Json = False,
) -> None:
    """How well a robot's features find a person doing the same thing, and the reverse."""
    from egolap.evaluation import retrieval

    show(retrieval.retrieve(run, data, observations), as_json)


@codec_app.command()
def fast(config: Config, data: Chunks, out: CodecOut, overrides: Overrides = None, as_json: Json = False) -> None:
    """Fit FAST's byte-pair encoding, and measure it."""
    from egolap.config.codecs import FastConfig

    show(_make(job_settings(FastConfig, config, overrides, None), data, out), as_json)


@codec_app.command()
def oat(config: Config, data: Chunks, out: CodecOut, overrides: Overrides = None, as_json: Json = False) -> None:
    """Train OAT's autoencoder, and measure it."""
    from egolap.config.codecs import OatConfig

    show(_make(job_settings(OatConfig, config, overrides, None), data, out), as_json)


@codec_app.command()
def measure(
    codec: Annotated[str, Argument(help="A codec's folder, or a released FAST tokenizer's hub name.")],
    data: Chunks,
    as_json: Json = False,
) -> None:
    """Tokens for each chunk, and the error of held-out chunks after a round trip."""
    from egolap.targets import codecs

    show(codecs.measure(codec, data), as_json)


def _make(config: Any, data: str, out: str) -> dict[str, Any]:
    from egolap.targets import codecs

    codecs.make(config, data, out)
    return {"codec": out} | codecs.measure(out, data)


def _settings(config: str, overrides: list[str] | None, data: str | None, *schemas: Any) -> list[Any]:
    """Of several jobs, from one file. Each override begins with its job's name."""
    chosen: dict[str, list[str]] = {schema.COMMAND: [] for schema in schemas}
    for text in overrides or ():
        command, _, setting = text.partition(".")
        if command not in chosen:
            raise UserError(f"'{text}' must begin with {'. or '.join(chosen)}., to say which job it changes")
        chosen[command].append(setting)
    return [
        job_settings(each, config, chosen[each.COMMAND], data if "data" in each.model_fields else None)
        for each in schemas
    ]
