"""The head of a run's page: which checkpoint it serves, and how that does beside standing still and the start."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from egolap.config.jobs import JobConfig
from egolap.evaluation import success
from egolap.evaluation.paired import Difference
from egolap.evaluation.served import LEADING_ERRORS
from egolap.report import charts, simulation
from egolap.report.charts import Chart
from egolap.report.findings import LEVELS, Finding
from egolap.report.validation import Validations
from egolap.runs.folder import Row
from egolap.runs.sim_results import SimResult

TITLES = {
    "error_cm": "Error over the executed part, cm",
    "chunk_error_cm": "Error over the whole chunk, cm",
    "error_deg": "Error over the executed part, degrees",
    "chunk_error_deg": "Error over the whole chunk, degrees",
    "joint_error_deg": "Joints' error over the executed part, degrees",
    "chunk_joint_error_deg": "Joints' error over the whole chunk, degrees",
    "gripper_caught": "Gripper changes caught",
}


@dataclass(frozen=True, kw_only=True)
class Figure:
    """One measure of the served policy. Differences are the served policy's value minus the other's."""

    title: str
    value: float
    is_share: bool
    still: float | None = None
    from_still: Difference | None = None
    start: float | None = None
    from_start: Difference | None = None


@dataclass(frozen=True, kw_only=True)
class Served:
    step: int
    reason: str  # why this checkpoint
    figures: dict[str, Figure]  # success first


def describe(
    config: JobConfig,
    status: Mapping[str, Any],
    rows: Sequence[Row],
    validations: Validations,
    sim: Sequence[SimResult],
) -> Served | None:
    """Describe the checkpoint that commands take from a run, if it has one yet. `rows` begin with step 0."""
    is_best = status["best_step"] is not None
    step = status["best_step"] if is_best else status["checkpoint_step"]
    if step is None:
        return None
    figures = {}
    if result := simulation.leading(sim, step):
        figures["success"] = _success(result, simulation.start_of(result, sim))
    logged = next((row for row in rows if row["step"] == step), {}) | validations.row(step)
    start = rows[0] if step else {}
    for key, title in TITLES.items():
        if logged.get(f"heldout_{key}") is not None:
            figures[key] = Figure(
                title=title,
                value=logged[f"heldout_{key}"],
                is_share=key == "gripper_caught",
                still=logged.get(f"heldout_still_{key}", 0.0),  # standing still catches no gripper change
                from_still=validations.against_still(key, step),
                start=start.get(f"heldout_{key}"),
                from_start=validations.between(key, 0, step) if step else None,
            )
    if (false := logged.get("heldout_gripper_false")) is not None:  # a gripper that always changes catches them all
        title, before = "Gripper changes that are false", start.get("heldout_gripper_false")
        figures["gripper_false"] = Figure(title=title, value=false, is_share=True, start=before)
    return Served(step=step, reason=_reason(config, step, is_best), figures=figures)


def findings(served: Served) -> Iterator[Finding]:
    """Say whether the served policy succeeds, beats standing still, and beats the start."""
    if "success" in served.figures:
        yield _success_finding(served.figures["success"])
    if served.step == 0:
        advice = "The curves show how its steps did. Try a lower `optimizer.learning_rate`, or more steps."
        yield Finding("problem", "No step has beaten the start beyond noise, so the run serves its start.", advice)
    for key, unit in LEADING_ERRORS.items():
        if not (error := served.figures.get(key)):
            continue
        yield _still_finding(error, unit)
        if error.from_start:
            fact = f"Its error went from the start's {error.start:.2f}{unit} to {error.value:.2f}{unit}"
            fact += f" ({_interval(error.from_start, '+.2g')})."
            advice = "With `keep_best=true`, a run keeps its start unless a step beats it."
            level = LEVELS[error.from_start.verdict]
            yield Finding(level, fact, advice if level == "problem" and "success" not in served.figures else "")
    turn = served.figures.get("error_deg")
    if turn and turn.from_still and turn.from_still.verdict == "worse":
        yield Finding(
            "problem", f"Its turns are worse than standing still: {turn.value:.2f}° against {turn.still:.2f}°."
        )


def curves(rows: Sequence[Row], served: Served | None, sim: Sequence[SimResult]) -> list[Chart]:
    """Chart success and each error by step, with standing still dashed and the served step marked."""
    shown = [simulation.curve(sim)]
    for key, title in TITLES.items():
        if key == "gripper_caught":
            series = {"heldout_gripper_caught": "caught", "heldout_gripper_false": "false"}
            note = "Caught: of the recorded changes. False: of the served ones."
            shown.append(charts.curves("Gripper changes", note, rows, series, tickformat=".0%"))
            continue
        chart = charts.curves(title, "In validation.", rows, {f"heldout_{key}": "policy"})
        chart.data.extend(charts.standing_still(rows, key))
        shown.append(chart)
    if served:
        for chart in shown:
            charts.mark_step(chart, served.step, "served")
    return shown


def _reason(config: JobConfig, step: int, is_best: bool) -> str:
    if not is_best:
        cause = "no step has been chosen by success or validation" if config.keep_best else "keep_best is off"
        return f"It is the newest checkpoint, since {cause}."
    measure = "success in simulation" if config.sim.every else "validation error over the executed part"
    return f"It is the best checkpoint by {measure}." if step else f"No step has beaten it beyond noise in {measure}."


def _success(result: SimResult, start: SimResult | None) -> Figure:
    layouts = "" if result.purpose == "eval" else " kept for choosing"
    driver = "" if result.settings["control"] == "expert" else ", driven by language actions"
    title = f"Success in {len(result.episodes)} simulated episodes{layouts}{driver}"
    if not start:
        return Figure(title=title, value=result.success, is_share=True)
    difference = simulation.difference(success.summarise(result.episodes, start.episodes)[-1])
    return Figure(title=title, value=result.success, is_share=True, start=start.success, from_start=difference)


def _success_finding(figure: Figure) -> Finding:
    fact = f"The served policy succeeds in {figure.value:.0%} of simulated episodes"
    if not figure.from_start:
        return Finding("note" if figure.value else "problem", f"{fact}.")
    fact += f", and the start in {figure.start:.0%} ({_interval(figure.from_start, '+.0%')})."
    return Finding(LEVELS[figure.from_start.verdict] if figure.value else "problem", fact)


def _still_finding(error: Figure, unit: str) -> Finding:
    figures = f"{error.value:.2f}{unit} off over the executed part, against {error.still:.2f}{unit}"
    if error.from_still:
        figures += f" ({_interval(error.from_still, '+.2g')})"
        if error.from_still.verdict == "better":
            return Finding("good", f"The served policy beats standing still: {figures}.")
    elif error.still is not None and error.value < error.still:
        return Finding("note", f"The served policy is {figures} for standing still, which may be noise.")
    advice = "Pre-train for longer or on more data. `egolap eval` measures it on all held-out episodes."
    return Finding("problem", f"The served policy is no better than standing still: {figures}.", advice)


def _interval(difference: Difference, form: str) -> str:
    low, high = difference.interval
    return f"{difference.difference:{form}}; {low:{form}} to {high:{form}}: {difference.verdict}"
