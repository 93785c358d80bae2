"""Training, and sizing it."""

from typing import Annotated, Literal

import typer
from typer import Argument, Option

from egolap.cli.options import Config, Data, Fork, Init, Json, Out, Overrides, job_settings
from egolap.cli.output import show, show_checks

app = typer.Typer()


@app.command()
def demo(
    out: Annotated[str, Option(help="Where the data and runs go.")] = "egolap-demo", as_json: Json = False
) -> None:
    """Pre-train a simulated robot, adapt it to a new table by GRPO on local Ray, and compare its success."""
    from egolap.experiments.demo import run_demo

    show(run_demo(out), as_json)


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

    settings = job_settings(PretrainConfig, config, overrides, data)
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

    settings = job_settings(GrpoConfig, config, overrides, data)
    from egolap.orchestrator import grpo

    show(grpo.grpo(settings, out, init, fork), as_json)


@app.command()
def rl(
    config: Config,
    out: Out,
    overrides: Overrides = None,
    data: Annotated[str | None, Option(help="Demonstrations, for supervised.flow_weight.")] = None,
    init: Init = None,
    fork: Fork = None,
    as_json: Json = False,
) -> None:
    """Train a checkpoint's action expert on task success, in simulation."""
    from egolap.config.task_rl import TaskRlConfig

    settings = job_settings(TaskRlConfig, config, overrides, data)
    from egolap.orchestrator import task_rl

    show(task_rl.rl(settings, out, init, fork), as_json)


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

    shape = plan.SampleSize(cameras, prompt_tokens, text_tokens)
    pretraining = job_settings(PretrainConfig, config, overrides if job == "pretrain" else None, None)
    model = manifest.find(init).metadata.model if init else pretraining.model
    if job == "pretrain" or not init:
        model = pretraining.adapt.applied_to(model)
    if job == "pretrain":
        show(plan.plan_pretraining(pretraining, model, shape), as_json)
    else:
        show(plan.plan_grpo(job_settings(GrpoConfig, config, overrides, None), model, shape, sampler_speed), as_json)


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

    settings = list(overrides or ())
    if observations:
        settings.append(f"observations={observations}")
    show(bench.run(name, updates, settings), as_json)


@app.command()
def doctor(
    device: Annotated[
        Literal["auto", "cpu", "gpu", "tpu"], Option(help="The kind of device. By default, an accelerator if any.")
    ] = "auto",
    address: Annotated[
        str, Option(help="A Ray cluster, one of whose workers is checked in this machine's place.")
    ] = "",
    as_json: Json = False,
) -> None:
    """Check new hardware, in under eight minutes: precision, exact resumes, vLLM, memory and speed."""
    from egolap.doctor.examination import doctor

    result = doctor(device, address)
    show_checks(result, as_json)
    raise typer.Exit(0 if result["ok"] else 1)
