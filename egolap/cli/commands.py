"""Each command: its arguments, one call into the library, and its output."""

import functools
import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from egolap.cli.output import show, show_comparison, show_success
from egolap.errors import UserError

app = typer.Typer(
    help="GRPO post-training for vision-language-action models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
data_app = typer.Typer(help="Turn recordings into training sets.", no_args_is_help=True)
app.add_typer(data_app, name="data")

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


@app.command()
def demo(
    out: Annotated[Path, Option(help="Where the data and runs go.")] = Path("egolap-demo"), as_json: Json = False
) -> None:
    """Simulate demonstrations, pre-train, run GRPO on local Ray, and compare held-out cost."""
    from egolap.demo import run_demo

    show(run_demo(out), as_json)


@data_app.command()
def prepare(
    source: Annotated[str, Argument(help="Recordings: LeRobot, RLDS, EgoVerse, EgoDex or ABC. A folder or hub name.")],
    spec: Annotated[str, Option(help="A robot preset's name, or a TOML file.")],
    out: Annotated[Path, Option(help="Where the set goes. Running the same command again resumes it.")],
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
    out: Annotated[Path, Option(help="Where the set goes.")],
    episodes: Annotated[int, Option(min=1, help="In all. The tasks take turns.")] = 4200,
    tasks: Annotated[str, Option(help="Tasks or families, with commas between.")] = "all",
    embodiment: Annotated[Literal["robot", "hand"], Option(help="Hands are seen from a moving head.")] = "robot",
    as_json: Json = False,
) -> None:
    """Make a set of scripted demonstrations in the simulated suite."""
    from egolap.sim import demonstrations

    show(demonstrations.simulate(episodes, out, tasks.split(","), embodiment).summary(), as_json)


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

    show(inspect(path, out, spec, overrides or (), urdf), as_json)


@app.command()
def annotate(
    source: Annotated[Path, Argument(help="A prepared set.")],
    out: Annotated[Path, Option(help="Where the copy with rationales goes. Running the same command again resumes.")],
    model: Annotated[str, Option(help="The model's name at the endpoint.")],
    base_url: Annotated[str, Option(help="An OpenAI-compatible endpoint. Your images are sent to it.")],
    overrides: Overrides = None,
    key_variable: Annotated[str, Option(help="The environment variable that holds the API key.")] = "",
    as_json: Json = False,
) -> None:
    """Have a vision-language model write motion-level rationales."""
    from egolap.config.loading import override

    if not find_spec("openai"):
        raise UserError("annotate needs the openai package; install the `annotate` extra")
    from egolap.annotation.annotate import annotate
    from egolap.annotation.annotator import AnnotatorConfig

    settings = override({"model": model, "base_url": base_url, "key_variable": key_variable}, overrides or ())
    show(annotate(source, out, AnnotatorConfig.parse(settings, "annotate")), as_json)


@app.command()
def pretrain(
    config: Config,
    out: Out,
    overrides: Overrides = None,
    data: Data = None,
    init: Init = None,
    fork: Fork = None,
    as_json: Json = False,
) -> None:
    """Train the supervised checkpoint that GRPO starts from."""
    from egolap.config.jobs import PretrainConfig

    settings = _settings(PretrainConfig, config, overrides, data)
    from egolap.orchestrator import pretraining

    show(pretraining.pretrain(settings, out, init, fork), as_json)


@app.command()
def grpo(
    config: Config,
    out: Out,
    overrides: Overrides = None,
    data: Data = None,
    init: Init = None,
    fork: Fork = None,
    as_json: Json = False,
) -> None:
    """Post-train a checkpoint with GRPO on language actions."""
    from egolap.config.jobs import GrpoConfig

    settings = _settings(GrpoConfig, config, overrides, data)
    from egolap.orchestrator import grpo

    show(grpo.grpo(settings, out, init, fork), as_json)


@app.command("import")
def import_weights(
    source: Annotated[str, Argument(help="PaliGemma, or an openpi-style checkpoint: a hub name or a folder.")],
    out: Annotated[Path, Option(help="Where the checkpoint goes.")],
    overrides: Overrides = None,
    like: Annotated[str | None, Option(help="The release whose conventions an openpi checkpoint follows.")] = None,
    tokenizer: Annotated[str | None, Option(help="A hub name, folder or file, if the source has none.")] = None,
    as_json: Json = False,
) -> None:
    """Make a checkpoint from released weights."""
    from egolap.conversion.convert import import_checkpoint

    show(import_checkpoint(source, out, like, tokenizer, overrides or ()), as_json)


@app.command()
def export(
    checkpoint: Checkpoint,
    out: Annotated[Path, Option(help="The folder to write.")],
    layout: Annotated[Literal["transformers", "openpi"], Option("--format", help="Whose layout.")] = "transformers",
    as_json: Json = False,
) -> None:
    """Write a checkpoint's weights for transformers or openpi."""
    from egolap.conversion.convert import export_checkpoint

    show(export_checkpoint(checkpoint, out, layout), as_json)


@app.command()
def serve(
    checkpoint: Checkpoint,
    host: Annotated[str, Option(help="Any address but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    embodiment: Annotated[str | None, Option(help="The robot, if the checkpoint knows several.")] = None,
    precision: Annotated[Literal["float32", "bfloat16"], Option(help="Of the computation.")] = "float32",
    seed: Annotated[int, Option(min=0, help="Of the expert's noise.")] = 0,
) -> None:
    """Serve the policy over openpi's websocket protocol. Clients must give EGOLAP_TOKEN, if it is set."""
    from egolap.serving.server import serve

    serve(checkpoint, host, port, os.environ.get("EGOLAP_TOKEN", ""), precision, seed, embodiment)


@app.command()
def score(
    file: Annotated[str, Argument(help="JSON lines with `target` and `completions`, or - for standard input.")],
    overrides: Overrides = None,
    as_json: Annotated[bool, Option("--json", help="The output is JSON lines either way.")] = True,
) -> None:
    """Rewards and advantages of groups of completions."""
    from egolap.config import jobs, loading
    from egolap.rewards.lines import score_lines

    config = jobs.GrpoConfig.parse(loading.override({}, overrides or ()), "overrides").rewards
    with Path("/dev/stdin" if file == "-" else file).open(encoding="utf-8-sig") as lines:
        try:
            for row in score_lines(lines, file, config):
                print(json.dumps(row))
        except UnicodeDecodeError:
            raise UserError(f"{file}: not UTF-8 text; save it as UTF-8") from None


@app.command("eval")
def evaluate(
    run: Annotated[str, Argument(help="A run folder, or a checkpoint.")],
    overrides: Annotated[list[str] | None, Argument(help="With --sim: tasks=, episodes=, control= and so on.")] = None,
    sim: Annotated[bool, Option("--sim", help="Measure success in simulation, in closed loop.")] = False,
    against: Annotated[str | None, Option(help="With --sim: a baseline to run on the same layouts.")] = None,
    address: Annotated[str, Option(help="With --sim: a Ray cluster for the workers.")] = "",
    data: Data = None,
    mode: Annotated[str | None, Option(help="action or reasoning. By default, as the run sampled.")] = None,
    samples: Annotated[int, Option(min=1, max=1024, help="Sampled completions for each observation.")] = 8,
    observations: Annotated[int | None, Option(min=1, help="Use only this many, evenly spaced.")] = None,
    as_json: Json = False,
) -> None:
    """Cost, invalid rate and flow loss on held-out episodes; or success in simulation."""
    if sim:
        from egolap.config import closed_loop, loading

        config = closed_loop.SimConfig.parse(loading.override({}, overrides or ()), "--sim")
        from egolap.orchestrator.closed_loop import evaluate

        return show_success(evaluate(run, config, against, address), as_json)
    if overrides or against or address:
        raise UserError("settings, --against and --address are for closed-loop evaluation; add --sim")
    from egolap.evaluation import heldout

    return show(heldout.evaluate(run, data, mode=mode, samples=samples, observations=observations), as_json)


@app.command()
def status(run: Run, as_json: Json = False) -> None:
    """Step, weights digest, health of the fleet and time left."""
    from egolap.runs import status

    show(status.status(run), as_json)


@app.command()
def report(
    run: Run,
    out: Annotated[str | None, Option(help="The page to write. By default, report.html in the run.")] = None,
    as_json: Json = False,
) -> None:
    """Write one offline HTML page about a run, finished or not."""
    from egolap.report.run import report

    show(report(run, out), as_json)


@app.command()
def compare(
    runs: Annotated[list[str], Argument(help="Run folders. The first is the baseline.")],
    out: Annotated[str, Option(help="The page to write.")] = "comparison.html",
    data: Data = None,
    observations: HeldOut = 2048,
    as_json: Json = False,
) -> None:
    """Group runs into arms, and give paired differences on held-out episodes."""
    from egolap import comparison

    show_comparison(comparison.compare(runs, out, data, observations), as_json)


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

    chosen: dict[str, list[str]] = {"pretrain": [], "grpo": []}
    for text in overrides or ():
        command, _, setting = text.partition(".")
        if command not in chosen:
            raise UserError(f"'{text}' must begin with pretrain. or grpo., to say which job it changes")
        chosen[command].append(setting)
    supervised, rl = (
        _settings(schema, config, chosen[schema.COMMAND], data) for schema in (PretrainConfig, GrpoConfig)
    )
    from egolap import study

    result = study.study(supervised, rl, out, range(supervised.seed, supervised.seed + seeds), observations)
    show_comparison(result, as_json)


@app.command()
def plan(
    config: Config,
    overrides: Overrides = None,
    job: Annotated[Literal["grpo", "pretrain"], Option(help="Which command to plan for.")] = "grpo",
    init: Annotated[str | None, Option(help="Take the model's size from this checkpoint, not from CONFIG.")] = None,
    cameras: Annotated[int, Option(min=1, max=3)] = 3,
    prompt_tokens: Annotated[int, Option(min=1)] = 62,
    text_tokens: Annotated[int, Option(min=1, help="In one completion or target.")] = 48,
    sampler_speed: Annotated[float, Option(min=1e-3, help="A sampler device's speed over a learner device's.")] = 1.0,
    as_json: Json = False,
) -> None:
    """Memory, FLOPs, bytes per sync and the fleet size that a job needs. Nothing is allocated."""
    from egolap import plan
    from egolap.checkpoints import manifest
    from egolap.config.jobs import GrpoConfig, PretrainConfig

    shape = plan.Shape(cameras, prompt_tokens, text_tokens)
    if job == "pretrain":
        settings = _settings(PretrainConfig, config, overrides, None)
        show(
            plan.plan_pretraining(settings, manifest.find(init).card.model if init else settings.model, shape), as_json
        )
    else:
        model = manifest.find(init).card.model if init else _settings(PretrainConfig, config, None, None).model
        show(plan.plan_grpo(_settings(GrpoConfig, config, overrides, None), model, shape, sampler_speed), as_json)


@app.command()
def bench(
    name: Annotated[str, Argument(help="Such as bench-small. An unknown name lists them all.")],
    overrides: Overrides = None,
    observations: Annotated[int | None, Option(min=1, help="Observations in one update.")] = None,
    updates: Annotated[int, Option(min=1, help="Timed updates or repeats, after one that compiles.")] = 3,
    as_json: Json = False,
) -> None:
    """Time GRPO updates, or any other part that users call, through the real code."""
    from egolap import bench

    show(
        bench.run(name, updates, [*(overrides or ()), *([f"observations={observations}"] if observations else [])]),
        as_json,
    )


def _settings(schema: Any, config: str, overrides: list[str] | None, data: str | None) -> Any:
    from egolap.config.loading import load

    settings = load(schema, config, overrides or ())
    return settings.model_copy(update={"data": data}) if data else settings
