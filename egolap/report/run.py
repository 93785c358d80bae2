"""`egolap report`: is this run healthy, and where does its reward go?"""

import contextlib
import datetime
import functools
from collections.abc import Sequence
from typing import Any

from egolap import files
from egolap.config.base import flatten
from egolap.config.jobs import GrpoConfig
from egolap.data.mixture import Mixture
from egolap.errors import UserError
from egolap.report import charts, findings, groups, page, rollouts, simulation
from egolap.report.charts import Chart
from egolap.runs.folder import Row, RunFolder
from egolap.runs.status import status

SHARE: dict[str, Any] = {"tickformat": ".1~%"}


def report(location: files.PathLike, out: files.PathLike | None = None) -> dict[str, Any]:
    """Write the page, by default into the run folder, or here if that is read-only. The run may be in progress."""
    run = RunFolder(location)
    info, rows = run.info(), run.rows()
    if not out:
        inside = run.path / "report.html"
        out = inside if files.is_writable(inside) else files.path(f"{run.path.name}-report.html")
    page.check_target(out)
    shown: list[dict[str, Any]] = []
    if isinstance(config := info.settings, GrpoConfig):
        logged = run.rollout_files()[: len(rows)]
        spans = rollouts.summarise(logged)
        sections, found = _grpo_sections(rows, spans), list(findings.of_grpo(config, rows, spans))
        shown = groups.pick_groups(logged, _dataset(run))
    else:
        sections, found = _pretraining_sections(rows), list(findings.of_pretraining(rows))
    curves, evaluations = simulation.describe(run)
    page.write_page(
        "run.html", out, {"Closed loop": curves} | sections, evaluations=evaluations,
        title=run.path.name, status=status(location), figures=_figures(rows),
        findings=found, groups=shown, settings=flatten(info.config),
    )  # fmt: skip
    return {"report": str(out), "findings": [finding.fact for finding in found]}


def _dataset(run: RunFolder) -> Mixture | None:
    """For camera images. A run that was copied without its set still gets a report."""
    with contextlib.suppress(UserError):
        dataset = run.dataset()
        dataset.verify()
        return dataset
    return None


def _figures(rows: Sequence[Row]) -> dict[str, str]:
    figures = {}
    for key, name, form in (
        ("heldout_greedy_cost", "held-out greedy cost", ".4g"),
        ("heldout_sampled_cost", "held-out sampled cost", ".4g"),
        ("heldout_invalid_rate", "held-out invalid", ".2%"),
        ("heldout_text_loss", "held-out text loss", ".3g"),
        ("heldout_flow_loss", "held-out flow loss", ".3g"),
    ):
        if values := findings.column(rows, key):
            figures[name] = format(values[-1], form)
    return figures | {"training time": str(datetime.timedelta(seconds=round(sum(findings.column(rows, "seconds")))))}


def _grpo_sections(rows: Sequence[Row], spans: Sequence[rollouts.Span]) -> dict[str, list[Chart]]:
    def curves(title: str, note: str, series: dict[str, str], **style: Any) -> Chart:
        return charts.curves(title, note, rows, series, **style)

    terms = {f"{term}_cost": term for term in ("translation", "rotation", "gripper")}
    heldout = {
        "heldout_sampled_cost": "sampled",
        "heldout_valid_sampled_cost": "sampled, valid",
        "heldout_greedy_cost": "greedy",
    }
    kinds = {"flat_groups": "flat", "flattened_groups": "flattened", "clipped_groups": "clipped"}
    roles = {"wait_seconds": "waiting for actors", "reward_seconds": "reward service", "learn_seconds": "learner"}
    return {
        "Reward": [charts.reward_bands(spans), charts.reward_histogram(spans)] if spans else [],
        "Where the cost is": [
            curves("Held-out cost", "An invalid completion counts at its penalty.", heldout),
            curves("Cost by term", "Eq. 8, mean over valid completions.", terms, stacked=True),
            charts.invalid_reasons(spans),
            charts.cost_by_arm(spans),
            charts.cost_by("Cost by task", spans, "instruction"),
            charts.cost_by("Cost by dataset", spans, "dataset"),
        ],
        "Learning signal": [
            curves(
                "Groups", "Flat: equal rewards. Flattened: by an invalid completion. Clipped: at ±4.", kinds, **SHARE
            ),
            curves("Advantage spread", "σ over a step's completions. A healthy group has 1.", {"advantage_std": "σ"}),
            curves("Distinct completions", "In each group.", {"distinct_completions": "distinct"}),
            curves("Entropy", "Nats for each sampled token.", {"entropy": "entropy"}),
            curves("KL from the start", "k3, for each token.", {"kl": "KL"}),
            curves(
                "Held-out flow loss", "The frozen expert, on the changing trunk.", {"heldout_flow_loss": "flow loss"}
            ),
        ],
        "System": [
            charts.curves("Where a step's time goes", "Seconds, without the first step.", rows[1:], roles, True),
            curves(
                "Sampler mismatch",
                "Mean |learner − sampler| log-prob. Staleness adds to it.",
                {"sampler_mismatch": "gap"},
            ),
            curves("Gradient norm", "Before clipping.", {"gradient_norm": "norm"}),
        ],
    }


def _pretraining_sections(rows: Sequence[Row]) -> dict[str, list[Chart]]:
    curves = functools.partial(charts.curves, rows=rows)
    losses = [
        curves(title, note, series={key: "training", f"heldout_{key}": "held-out"}, type="log")
        for title, key, note in (
            ("Text loss", "text_loss", "Held-out: the averaged weights, on the action alone."),
            ("Flow loss", "flow_loss", "Eq. 6."),
        )
    ]
    return {
        "Loss": losses,
        "Optimiser": [
            curves("Gradient norm", "Before clipping.", series={"gradient_norm": "norm"}),
            curves("Learning rate", "", series={"learning_rate": "rate"}),
            charts.curves("Seconds for each step", "Without the first.", rows[1:], {"seconds": "seconds"}),
        ],
    }
