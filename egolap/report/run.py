"""`egolap report`: how good is the policy that a run serves, and was its training healthy?"""

import contextlib
import datetime
from collections.abc import Sequence
from typing import Any

from egolap import files
from egolap.checkpoints.manifest import Checkpoint
from egolap.config.base import flatten
from egolap.config.jobs import GrpoConfig, PretrainConfig
from egolap.config.task_rl import TaskRlConfig
from egolap.data.mixture import Mixture
from egolap.errors import UserError
from egolap.report import charts, findings, groups, page, rollouts, served, simulation, task_rl
from egolap.report.charts import Chart
from egolap.report.validation import Validations
from egolap.runs import sim_results
from egolap.runs.folder import Row, RunFolder
from egolap.runs.status import status

SHARE: dict[str, Any] = {"tickformat": ".1~%"}
COMMAND_NAMES = {"grpo": "GRPO", "pretrain": "Pre-training", "rl": "RL from task success"}


def report(location: files.PathLike, out: files.PathLike | None = None) -> dict[str, Any]:
    """Write the page, by default into the run folder, or here if that is read-only. The run may be in progress."""
    run = RunFolder(location)
    info, rows = run.info(), run.rows()
    if not out:
        inside = run.path / "report.html"
        out = inside if files.is_writable(inside) else files.path(f"{run.path.name}-report.html")
    page.check_target(out)
    config, state = info.settings, status(location)
    validations, simulated = Validations(run), sim_results.read_all(run.path)
    from_start = [validations.row(0), *rows]

    policy = served.describe(config, state, from_start, validations, simulated)
    found = list(served.findings(policy)) if policy else []
    sections = {"The policy during training": served.curves(from_start, policy, simulated)}
    shown_groups, failures = [], []
    if isinstance(config, GrpoConfig):
        logged = run.rollout_files()[: len(rows)]
        spans = rollouts.summarise(logged)
        sections |= _grpo_sections(config, from_start, spans)
        found += findings.of_grpo(config, rows, spans, validations)
        reasons = config.sampling.mode == "reasoning"
        marker = Checkpoint.open(run.start).metadata.conventions.action_marker if reasons else ""
        shown_groups = groups.pick_groups(logged, _dataset(run), marker)
    elif isinstance(config, TaskRlConfig):
        sections = task_rl.sections(run, rows, simulated)
        found += task_rl.findings_of(run, config, rows)
        failures = task_rl.failure_videos(run, config)
    elif isinstance(config, PretrainConfig):
        sections |= _pretraining_sections(from_start)
        found += findings.of_pretraining(rows, validations)
    else:
        found += findings.of_updates(rows)
    if info.command not in COMMAND_NAMES:
        sections["The algorithm's metrics"] = _every_metric(from_start)

    before_and_after, evaluations = simulation.evaluations(simulated, policy.step if policy else None)
    page.write_page(
        "run.html",
        out,
        sections,
        title=run.path.name,
        command=COMMAND_NAMES.get(info.command, info.command),
        status=state,
        served=policy,
        findings=found,
        before_and_after=before_and_after,
        figures=_figures(rows),
        evaluations=evaluations,
        groups=shown_groups,
        failures=failures,
        has_data=bool(info.data_digest),
        settings=flatten(info.config),
    )
    return {"report": str(out), "step": policy and policy.step, "findings": [finding.fact for finding in found]}


def _dataset(run: RunFolder) -> Mixture | None:
    """Open the run's data, for camera images. A run that was copied without it still gets a report."""
    with contextlib.suppress(UserError):
        dataset = run.dataset()
        dataset.verify()
        return dataset
    return None


def _figures(rows: Sequence[Row]) -> dict[str, str]:
    """The costs and losses of the latest validation, and the time spent."""
    figures = {}
    for key, name, form in (
        ("episodes", "episodes", ","),
        ("heldout_greedy_cost", "validation greedy cost", ".4g"),
        ("heldout_sampled_cost", "validation sampled cost", ".4g"),
        ("heldout_invalid_rate", "validation invalid", ".2%"),
        ("heldout_text_loss", "validation text loss", ".3g"),
        ("heldout_flow_loss", "validation flow loss", ".3g"),
    ):
        if values := findings.column(rows, key):
            figures[name] = format(values[-1], form)
    seconds = round(sum(findings.column(rows, "seconds")))
    return figures | {"training time": str(datetime.timedelta(seconds=seconds))}


def _grpo_sections(config: GrpoConfig, rows: Sequence[Row], spans: Sequence[rollouts.Span]) -> dict[str, list[Chart]]:
    def curves(title: str, note: str, series: dict[str, str], **style: Any) -> Chart:
        return charts.curves(title, note, rows, series, **style)

    terms = {f"{term}_cost": term for term in ("translation", "rotation", "gripper")}
    heldout = {
        "heldout_sampled_cost": "sampled",
        "heldout_valid_sampled_cost": "sampled, valid",
        "heldout_greedy_cost": "greedy",
    }
    kinds = {"flat_groups": "flat", "flattened_groups": "flattened", "clipped_groups": "clipped"}
    kinds_note = "Flat: equal rewards. Flattened: by an invalid completion. Clipped: at ±4."
    roles = {"wait_seconds": "waiting for actors", "reward_seconds": "reward service", "learn_seconds": "learner"}
    norms = {"gradient_norm": "trunk", "expert_gradient_norm": "expert", "vision_gradient_norm": "vision"}
    mismatch_note = "Mean |learner − sampler| log-prob. Staleness adds to it."

    flow, flow_note = (
        {"heldout_flow_loss": "validation"},
        "The expert is not trained, while the trunk under it changes.",
    )
    if config.supervised.flow_weight:
        flow, flow_note = {"flow_loss": "training"} | flow, "The expert trains on demonstrations at each step."
    text = {"text_loss": "training"} if config.supervised.text_weight else {}
    return {
        "Reward": [charts.reward_bands(spans), charts.reward_histogram(spans)] if spans else [],
        "Where the cost is": [
            curves("Validation cost", "An invalid completion counts at its penalty.", heldout),
            curves(
                "Cost by term", "The three terms of the reward, as means over valid completions.", terms, stacked=True
            ),
            charts.invalid_reasons(spans),
            charts.cost_by_arm(spans),
            charts.cost_by("Cost by task", spans, "instruction"),
            charts.cost_by("Cost by dataset", spans, "dataset"),
        ],
        "Learning signal": [
            curves("Groups", kinds_note, kinds, **SHARE),
            curves("Advantage spread", "σ over a step's completions. A healthy group has 1.", {"advantage_std": "σ"}),
            curves("Distinct completions", "In each group.", {"distinct_completions": "distinct"}),
            curves("Entropy", "Nats for each sampled token.", {"entropy": "entropy"}),
            curves("KL from the start", "k3, for each token.", {"kl": "KL"}),
        ],
        "Supervised losses": [
            curves("Flow loss", flow_note, flow),
            curves("Text loss", "Of the demonstrated language action.", text),
        ],
        "System": [
            charts.curves("Where a step's time goes", "Seconds, without the first step.", _warm(rows), roles, True),
            curves("Sampler mismatch", mismatch_note, {"sampler_mismatch": "gap"}),
            curves("Gradient norm", "Before clipping.", norms),
        ],
    }


def _pretraining_sections(rows: Sequence[Row]) -> dict[str, list[Chart]]:
    def loss(title: str, note: str, key: str) -> Chart:
        return charts.curves(title, note, rows, {key: "training", f"heldout_{key}": "validation"}, **charts.LOG)

    return {
        "Loss": [
            loss("Text loss", "Cross-entropy, for each token of the language action.", "text_loss"),
            loss("Flow loss", "The action expert's squared error in flow matching.", "flow_loss"),
        ],
        "Optimiser": [
            charts.curves("Gradient norm", "Before clipping.", rows, {"gradient_norm": "norm"}),
            charts.curves("Learning rate", "", rows, {"learning_rate": "rate"}),
            charts.curves("Seconds for each step", "Without the first.", _warm(rows), {"seconds": "seconds"}),
        ],
    }


def _every_metric(rows: Sequence[Row]) -> list[Chart]:
    """Chart each number that an algorithm from outside the package logs, apart from the served policy's."""
    keys = dict.fromkeys(key for row in rows for key, value in row.items() if isinstance(value, int | float))
    shown_above = ("heldout_still_", "heldout_gripper_", *(f"heldout_{key}" for key in served.TITLES))
    return [
        charts.curves(key, "", rows, {key: key}) for key in keys if key != "step" and not key.startswith(shown_above)
    ]


def _warm(rows: Sequence[Row]) -> list[Row]:
    """Leave out the first step, which includes compilation."""
    return [row for row in rows if row["step"] > 1]
