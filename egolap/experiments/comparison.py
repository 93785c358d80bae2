"""`egolap compare`: which arm of an experiment won, and is that more than noise?"""

import dataclasses
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from egolap import files
from egolap.checkpoints import manifest
from egolap.checkpoints.manifest import Checkpoint
from egolap.config.base import flatten
from egolap.config.closed_loop import SimConfig
from egolap.config.jobs import GrpoConfig
from egolap.config.task_rl import TaskRlConfig
from egolap.data import contract
from egolap.data.mixture import Mixture
from egolap.errors import UserError
from egolap.evaluation.paired import paired_difference
from egolap.experiments.conclusions import conclusions
from egolap.experiments.metrics import BY_TASK, METRICS, Protocol, Values
from egolap.orchestrator import closed_loop
from egolap.report import charts, page, task_rl
from egolap.report.validation import Validations
from egolap.runs import sim_results
from egolap.runs.folder import RunFolder
from egolap.runs.settings import within

OBSERVATIONS = 2048
START = "before RL"
IGNORED = (
    "seed",
    "simulated_episodes",
    *(key for key in (*GrpoConfig.RESULT_NEUTRAL, *TaskRlConfig.RESULT_NEUTRAL) if key != "steps"),
    *GrpoConfig.HARDWARE,
)
AXES = {"step": "step", "tokens": "sampled tokens", "seconds": "seconds"}
CURVES = {
    "heldout_error_cm": "During training: error in validation, cm",
    "heldout_joint_error_deg": "During training: joints' error in validation, degrees",
    "heldout_sampled_cost": "During training: sampled cost in validation",
    "cost": "During training: cost of valid completions",
    "text_loss": "During training: text loss",
}

Arms = Mapping[str, Sequence[RunFolder]]
Points = tuple[list[float], list[float]]
Measured = Sequence[Mapping[str, Values]]  # each metric, for each run of an arm


class Entry(NamedTuple):
    """A checkpoint to compare, and the run that holds it and keeps its measures."""

    run: RunFolder
    checkpoint: Checkpoint


def compare(
    runs: Sequence[files.PathLike],
    out: files.PathLike,
    data: files.PathLike | None = None,
    observations: int = OBSERVATIONS,
    sim: SimConfig | None = None,
    retrieval: files.PathLike | None = None,
) -> dict[str, Any]:
    """Compare runs. Those that differ only by seed form one arm, and the first run's arm is the baseline.

    If any is an `rl` run, they meet in its environments, and on a dataset only if `data` is given.
    """
    folders = list({os.path.realpath(run.path): run for run in map(RunFolder, runs)}.values())
    if len(folders) < 2:
        raise UserError("compare needs at least two different runs")
    on_tasks = next((run for run in folders if run.info().command == TaskRlConfig.COMMAND), None)
    if sim or on_tasks:
        sim = closed_loop.as_in_run(sim or SimConfig(), on_tasks)
    if not (on_tasks or data):
        if len({run.info().data_digest for run in folders}) > 1:
            raise UserError("these runs used different sets; pass --data DIR, to evaluate them all on one")
        data = folders[0].dataset().location
    protocol = Protocol(data=data, observations=observations, sim=sim, retrieval=retrieval)
    return compare_arms(group_runs(folders), out, protocol)


def group_runs(runs: Sequence[RunFolder]) -> Arms:
    """Group runs into arms, each named by the settings in which it differs from others of its command."""
    settings = [_settings(run) for run in runs]
    _tell_starts_apart(runs, settings)
    arms: dict[str, list[RunFolder]] = {}
    for run, own in zip(runs, settings, strict=True):
        peers = [other for other in settings if other["command"] == own["command"]]
        parts = [f"{key}={value}" for key, value in own.items() if any(other.get(key) != value for other in peers)]
        if not parts or len(peers) < len(runs):
            parts.insert(0, own["command"])
        arms.setdefault(", ".join(parts), []).append(run)
    return arms


def compare_arms(
    arms: Arms, out: files.PathLike, protocol: Protocol, start_of: RunFolder | None = None
) -> dict[str, Any]:
    """Measure what each run serves, write the page, and return each arm's means and paired differences.

    The baseline is the first arm, or else the checkpoint from which the run `start_of` began.
    """
    page.check_target(out)
    arms = {name: sorted(runs, key=_seed) for name, runs in arms.items()}
    entries = {name: [Entry(run, manifest.find(run.path)) for run in runs] for name, runs in arms.items()}
    if start_of:
        entries = {START: [Entry(start_of, dataclasses.replace(manifest.find(start_of.start), step=0))]} | entries
    everything = [entry for arm in entries.values() for entry in arm]
    found = iter(protocol.measure([each.run for each in everything], [each.checkpoint for each in everything]))
    measured = {name: [next(found) for _ in arm] for name, arm in entries.items()}

    baseline = next(iter(entries))
    episodes = measured[baseline][0]["flow_loss"].episodes if protocol.data else np.zeros(0, int)
    if len(set(episodes)) == 1:
        raise UserError(f"{protocol.data} has one held-out episode, which gives no interval; use a larger set")
    seeds = {name: [_seed(each.run) for each in arm] for name, arm in entries.items()}
    results = []
    for name, arm in entries.items():
        result: dict[str, Any] = {
            "name": name,
            "runs": [str(each.run.path if name in arms else each.checkpoint.folder) for each in arm],
            "steps": [each.checkpoint.step for each in arm],
        }
        against = measured[baseline] if name != baseline else []
        for key in METRICS:
            if key in measured[name][0]:
                result[key] = _cell(key, measured[name], against, seeds[name] == seeds[baseline])
        by_task = [key for key in measured[name][0] if key.startswith(BY_TASK)]
        if by_task:
            result["tasks"] = {
                key.removeprefix(BY_TASK): float(np.mean([run[key].values for run in measured[name]]))
                for key in by_task
            }
        results.append(result)

    summary = {"page": str(out), "observations": len(episodes), "episodes": len(set(episodes)), "arms": results}
    summary["caveats"] = _caveats(arms, Mixture(protocol.data) if protocol.data else None)
    titles = {key: metric.title for key, metric in METRICS.items() if any(key in result for result in results)}
    sections = _success_curves(arms)
    sections |= {title: [_overlay(arms, key, axis) for axis in AXES] for key, title in CURVES.items()}
    concluded = conclusions(results)
    page.write_page(
        "compare.html", out, sections, title="Comparison", result=summary, metrics=titles, conclusions=concluded
    )
    return summary | {"conclusions": [finding.fact for finding in concluded]}


def _cell(key: str, arm: Measured, baseline: Measured, same_seeds: bool) -> dict[str, Any]:
    """An arm's mean of one metric, with standing still's and the difference from the baseline where there are any."""
    ours, theirs = (np.array([run[key].values for run in runs if key in run]) for runs in (arm, baseline))
    first = arm[0][key]
    cell = {"mean": float(ours.mean())}
    if first.still is not None:
        cell["still"] = first.still
    if not len(theirs) or len(set(first.episodes)) < 2:
        return cell
    difference = paired_difference(ours, theirs, first.episodes, same_seeds, METRICS[key].higher_is_better)
    return cell | dataclasses.asdict(difference)


def _settings(run: RunFolder) -> dict[str, Any]:
    """List all that sets a run's weights apart from another seed's. The history of its start is under `init.`."""
    info = run.info()
    reached = max(manifest.saved_steps(run.path), default=0)
    history = flatten(info.model_copy(update={"config": info.settings.model_dump()}).history(reached))
    own_key = {key: re.sub(r"^(init\.)+", "", key) for key in history}
    settings = {key: value for key, value in history.items() if not within(own_key[key], IGNORED)}
    if info.start_config:  # format 1 recorded the steps that were planned
        settings["init.steps"] = Checkpoint.open(run.start).step
    return {"command": info.command} | {key.replace("data_digest", "data"): value for key, value in settings.items()}


def _tell_starts_apart(runs: Sequence[RunFolder], settings: Sequence[dict[str, Any]]) -> None:
    """Add the first weights to the `settings` of runs that seem alike, unless another seed explains those weights."""
    infos = [run.info() for run in runs]
    histories = [flatten(info.start_config) for info in infos]
    seeds = [[value for key, value in history.items() if key.split(".")[-1] == "seed"] for history in histories]
    unexplained = any(
        settings[i] == settings[j] and seeds[i] == seeds[j] and infos[i].start_digest != infos[j].start_digest
        for i, j in itertools.combinations(range(len(runs)), 2)
    )
    if unexplained:
        for own, info in zip(settings, infos, strict=True):
            own["init.weights"] = info.start_digest[:8]


def _seed(run: RunFolder) -> int:
    return run.info().settings.seed


def _caveats(arms: Arms, data: Mixture | None) -> list[str]:
    """What a reader must know to trust the table."""
    single = [json.dumps(name, ensure_ascii=False) for name, runs in arms.items() if len(set(map(_seed, runs))) == 1]
    if len(single) >= max(3, len(arms)):
        single = ["Each variant"]
    caveats = [f"{name} has one seed, so its interval leaves out chance in training." for name in single]
    if not data:
        return caveats
    scales = set()
    for runs in arms.values():
        embodiments = manifest.find(runs[0].path).metadata.embodiments
        robots = contract.robots_for_datasets(embodiments, data, trained_on=True)
        scales.add(repr([robot.statistics.actions for robot in robots.values()]))
    if len(scales) > 1:
        caveats.append("The variants normalise actions differently, so their flow losses are not on one scale.")
    return caveats


def _success_curves(arms: Arms) -> dict[str, list[charts.Chart]]:
    """Chart the `rl` runs' success against what they have spent."""

    def curve(served: bool, axis: str, run: RunFolder) -> Points:
        if run.info().command != TaskRlConfig.COMMAND:
            return [], []
        if served:
            return task_rl.served_curve(run.rows(), sim_results.read_all(run.path), axis)
        return task_rl.training_curve(run.rows(), axis)

    titles = {"Success as served, on layouts kept for choosing": True, "Success in training": False}
    return {
        title: [_lines(arms, functools.partial(curve, served, axis), axis) for axis in task_rl.SPENDING]
        for title, served in titles.items()
    }


def _overlay(arms: Arms, key: str, axis: str) -> charts.Chart:
    """Chart a logged metric against what was spent."""

    def curve(run: RunFolder) -> Points:
        rows = [Validations(run).row(0), *run.rows()]
        spent = [row["step"] for row in rows] if axis == "step" else np.cumsum([row.get(axis, 0) for row in rows])
        if not spent[-1]:  # pre-training samples no tokens
            return [], []
        known = [i for i, row in enumerate(rows) if row.get(key) is not None]
        return [spent[i] for i in known], [rows[i][key] for i in known]

    return _lines(arms, curve, AXES[axis])


def _lines(arms: Arms, curve: Callable[[RunFolder], Points], axis: str) -> charts.Chart:
    """Chart a line for each run, in its arm's colour."""
    lines = []
    for index, (name, runs) in enumerate(arms.items()):
        for run in runs:
            x, y = curve(run)
            style = {"showlegend": run is runs[0], "line": charts.line_style(index), "legendgroup": index}
            lines += [charts.line(name, x, y, **style)] if x else []
    return charts.Chart(f"By {axis}", "", lines, charts.axes(axis) | {"hovermode": "closest", "height": 250})
