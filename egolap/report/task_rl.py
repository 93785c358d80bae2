"""The part of a run's page that is about RL from task success."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from egolap.config.task_rl import TaskRlConfig
from egolap.report import charts, findings, simulation
from egolap.report.charts import Chart
from egolap.report.findings import Finding
from egolap.runs import episodes, failures
from egolap.runs.folder import Row, RunFolder
from egolap.runs.sim_results import SimResult
from egolap.sim import tasks

SPENDING = ("episodes", "seconds")
POINTS = 20  # in a curve of training success; single steps are too noisy to read
PERCENT = {"tickformat": ".0%", "range": [0, 1.03]}


def spent(rows: Sequence[Row], axis: str) -> list[float]:
    """The episodes or seconds that have been used after each step, from step 0."""
    if axis == "episodes":
        return [0, *(row["episodes"] for row in rows)]
    return [0, *np.cumsum([row["seconds"] for row in rows]).tolist()]


def served_curve(rows: Sequence[Row], results: Sequence[SimResult], axis: str) -> tuple[list[float], list[float]]:
    """The served policy's success on the selection layouts, against what was spent."""
    used = spent(rows, axis)
    during = [each for each in simulation.during_run(results) if each.step < len(used)]
    return [used[each.step] for each in during], [each.success for each in during]


def training_curve(rows: Sequence[Row], axis: str) -> tuple[list[float], list[float]]:
    """Success in the training episodes, against what was spent."""
    return charts.condensed(spent(rows, axis)[1:], findings.column(rows, "success"), POINTS, np.mean)


def sections(run: RunFolder, rows: Sequence[Row], results: Sequence[SimResult]) -> dict[str, list[Chart]]:
    """Chart success, the critic's fit, the updates and the time."""

    def curves(title: str, note: str, series: dict[str, str], **style: Any) -> Chart:
        return charts.curves(title, note, rows, series, **style)

    fit_note = "Of new episodes' discounted returns, before the critic has learnt from them. 1 is perfect."
    roles = {"wait_seconds": "waiting for actors", "learn_seconds": "learner"}
    actors = {"simulation_seconds": "environments", "policy_seconds": "policy"}
    return {
        "Success": [*(_success(rows, results, axis) for axis in SPENDING), *_by_task(run, rows, results)],
        "The critic": [
            curves("Explained variance", fit_note, {"explained_variance": "explained"}, range=[-0.25, 1]),
            curves("Value", "The mean over new decisions. The largest total reward is 1.", {"value": "value"}),
            curves("Critic's loss", "On replay.", {"critic_loss": "loss"}),
        ],
        "Updates": [
            curves("How far chunks move", "From the actors' own, in σ of the exploration.", {"moved": "moved"}),
            curves("PPO", "For each chunk.", {"kl": "KL from the actors'", "clipped": "share clipped"}),
            curves("Flow loss", "On demonstrations.", {"flow_loss": "training"}),
            curves("Episode length", "In the environment's steps.", {"episode_steps": "steps"}),
        ],
        "System": [
            charts.curves("Where a step's time goes", "Seconds, without the first step.", rows[1:], roles, True),
            charts.curves("Where the actors' time goes", "Seconds, over all actors.", rows[1:], actors, True),
            curves("Sampler mismatch", "Mean |learner − actor| normalised action.", {"sampler_mismatch": "gap"}),
            curves("Gradient norm", "Before clipping.", {"gradient_norm": "policy", "critic_gradient_norm": "critic"}),
        ],
    }


def findings_of(run: RunFolder, config: TaskRlConfig, rows: Sequence[Row]) -> Iterator[Finding]:
    """Name the tasks that never succeed, a critic that does not fit, and episodes that were given up."""
    latest = [row["step"] for row in findings.ends(rows)[1]]
    if hopeless := [task for task, success in episodes.success_by_task(run, latest).items() if not success]:
        advice = "RL improves on what sometimes works. Pre-train for longer, or set `supervised.flow_weight`."
        yield Finding("problem", f"No recent training episode succeeded in {', '.join(hopeless)}.", advice)
    is_warm = len(rows) > 2 * config.critic.warmup_steps
    if is_warm and findings.recent(rows, "explained_variance") < 0 and findings.recent(rows, "success") < 0.9:
        advice = "Give the true state as `privileged` in the environment's info, or raise `critic.updates`."
        yield Finding("problem", "The critic predicts returns worse than a constant would.", advice)
    if count := sum(findings.column(rows, "given_up")):
        advice = "The `error` column of the rollouts says why."
        yield Finding("problem", f"The environment crashed or hung twice in {count} episode(s).", advice)
    yield from findings.of_updates(rows)


def failure_videos(run: RunFolder, config: TaskRlConfig) -> list[dict[str, Any]]:
    """The latest filmed failure of each task."""
    names = tasks.select(config.env.tasks)
    videos = [
        {"task": names[each.task], "step": each.step, "url": simulation.video_url(each.file)}
        for each in failures.find(run)
    ]
    return [video for video in videos if video["url"]]


def _success(rows: Sequence[Row], results: Sequence[SimResult], axis: str) -> Chart:
    lines = {"as served": served_curve(rows, results, axis), "in training": training_curve(rows, axis)}
    note = "Training explores, cuts episodes short, and favours the tasks that fail."
    data = [charts.line(name, *points) for name, points in lines.items() if points[0]]
    return Chart(f"By {axis}", note, data, charts.axes(axis, **PERCENT))


def _by_task(run: RunFolder, rows: Sequence[Row], results: Sequence[SimResult]) -> list[Chart]:
    used = np.array(spent(rows, "episodes"))
    outcomes = episodes.outcomes_by_task(run, [row["step"] for row in rows])
    during = [each for each in simulation.during_run(results) if each.step < len(used)]
    served, training = [], []
    for index, (task, (steps, successes)) in enumerate(outcomes.items()):
        style = {"line": charts.line_style(index)}
        x, y = charts.condensed(used[steps].tolist(), successes.tolist(), POINTS, np.mean)
        training.append(charts.line(task, x, y, **style))
        rates = [statistics.fmean(row["success"] for row in each.episodes if row["task"] == task) for each in during]
        served += [charts.line(task, [used[each.step] for each in during], rates, **style)] if rates else []
    layout = charts.axes("episodes", **PERCENT)
    return [
        Chart("Each task, as served", "On layouts kept for choosing.", served, layout, wide=True),
        Chart("Each task, in training", "", training, layout, wide=True),
    ]
