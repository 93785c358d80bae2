"""Judging runs and completions."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from egolap.cli.options import Data, Json, Overrides, Run, sim_settings
from egolap.cli.output import show, show_evaluation, show_success
from egolap.errors import UserError

app = typer.Typer()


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
    """The served policy's error and its words' cost on held-out episodes; or its success in simulation."""
    if sim:
        config = sim_settings(overrides or ())
        from egolap.orchestrator.closed_loop import evaluate

        return show_success(evaluate(run, config, against, address), as_json)
    if overrides or against or address:
        raise UserError("settings, --against and --address are for closed-loop evaluation; add --sim")
    from egolap.evaluation import heldout

    return show_evaluation(heldout.evaluate(run, data, mode=mode, samples=samples, observations=observations), as_json)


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
