"""Comparing runs, and the paper's baselines."""

import json
from typing import Annotated, Any

import typer
from typer import Argument, Option

from egolap.cli.options import Config, Data, HeldOut, Json, Out, Overrides, Run, job_settings, sim_settings
from egolap.cli.output import show, show_comparison
from egolap.errors import UserError

app = typer.Typer()
codec_app = typer.Typer(help="Make and measure the baselines' action tokens.", no_args_is_help=True)
app.add_typer(codec_app, name="codec")

Sim = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="Also in simulation, as in --sim tasks=all. Repeatable.")
]
Chunks = Annotated[str, Option(help="A prepared set, or a mixture's file.")]
CodecOut = Annotated[str, Option(help="Where the codec goes. Running the same command again resumes it.")]


@app.command()
def compare(
    runs: Annotated[list[str], Argument(help="Run folders. The first is the baseline.")],
    out: Annotated[str, Option(help="The page to write.")] = "comparison.html",
    data: Data = None,
    observations: HeldOut = 2048,
    sim: Sim = None,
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
    overrides: Annotated[
        list[str] | None, Argument(help="Settings, after pretrain., grpo., paper. or control.")
    ] = None,
    data: Data = None,
    init: Annotated[
        str | None, Option(help="Pre-train nothing, and start every arm from this checkpoint or run.")
    ] = None,
    seeds: Annotated[int, Option(min=1, help="How many seeds, counted up from the config's.")] = 3,
    observations: HeldOut = 2048,
    sim: Sim = None,
    as_json: Json = False,
) -> None:
    """Compare the paper's GRPO, with and without reasoning, the config's own GRPO, and more supervised training."""
    from egolap.config.jobs import GrpoConfig, PretrainConfig

    given = _by_prefix(overrides, ["pretrain", "grpo", "paper", "control"])
    supervised = job_settings(PretrainConfig, config, given["pretrain"], data)
    rl = job_settings(GrpoConfig, config, given["grpo"], data)
    paper, control = (_table_as_overrides(config, name) + given[name] for name in ("paper", "control"))
    closed_loop = sim_settings(sim) if sim else None
    from egolap.experiments import study

    chosen = range(supervised.seed, supervised.seed + seeds)
    result = study.study(
        supervised, rl, out, chosen, observations, init=init, sim=closed_loop, paper=paper, control=control
    )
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
    """Load several jobs' settings from one file. Each override begins with its job's name."""
    given = _by_prefix(overrides, [schema.COMMAND for schema in schemas])
    return [
        job_settings(schema, config, given[schema.COMMAND], data if "data" in schema.model_fields else None)
        for schema in schemas
    ]


def _by_prefix(overrides: list[str] | None, prefixes: list[str]) -> dict[str, list[str]]:
    """Sort `PREFIX.KEY=VALUE` overrides by their prefix, and remove it."""
    given: dict[str, list[str]] = {prefix: [] for prefix in prefixes}
    for text in overrides or ():
        prefix, _, setting = text.partition(".")
        if prefix not in given:
            raise UserError(f"'{text}' must begin with {'. or '.join(given)}., to say which job it changes")
        given[prefix].append(setting)
    return given


def _table_as_overrides(config: str, name: str) -> list[str]:
    """The entries of one table of a config file, each as `KEY=VALUE`."""
    from egolap.config import base, loading

    table = loading.read_extended(config, loading.PRESETS).get(name, {})
    if not isinstance(table, dict):
        raise UserError(f"{config}: '{name}' must be a table, written [{name}]")
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in base.flatten(table).items()]
