"""`egolap compare`: which arm of an experiment won, and is that more than noise?"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from egolap import files
from egolap.checkpoints import manifest
from egolap.config.base import flatten
from egolap.config.jobs import GrpoConfig
from egolap.errors import UserError
from egolap.evaluation import heldout
from egolap.evaluation.paired import paired_difference
from egolap.report import charts, page
from egolap.runs.folder import RunFolder, within

METRICS = {
    "sampled_cost": "Held-out sampled cost",
    "greedy_cost": "Held-out greedy cost",
    "flow_loss": "Held-out flow loss",
}
OBSERVATIONS = 2048
IGNORED = ("seed", "simulated_episodes", *(key for key in GrpoConfig.FREE if key != "steps"), *GrpoConfig.HARDWARE)
AXES = {"step": "step", "tokens": "sampled tokens", "seconds": "seconds"}
CURVES = {
    "heldout_sampled_cost": "Held-out sampled cost",
    "cost": "Training cost of valid completions",
    "text_loss": "Text loss",
}

Arms = Mapping[str, Sequence[RunFolder]]


def compare(
    runs: Sequence[files.PathLike],
    out: files.PathLike,
    data: files.PathLike | None = None,
    observations: int = OBSERVATIONS,
) -> dict[str, Any]:
    """Runs that differ only by seed form one arm. The first run's arm is the baseline."""
    folders = list({str(run.path): run for run in map(RunFolder, runs)}.values())
    if len(folders) < 2:
        raise UserError("compare needs at least two different runs")
    return compare_arms(group_runs(folders), out, data, observations)


def group_runs(runs: Sequence[RunFolder]) -> Arms:
    """Each arm is named by the settings in which it differs from others of its command."""
    settings = [_settings(run) for run in runs]
    arms: dict[str, list[RunFolder]] = {}
    for run, own in zip(runs, settings, strict=True):
        peers = [other for other in settings if other["command"] == own["command"]]
        differing = [f"{key}={value}" for key, value in own.items() if any(other.get(key) != value for other in peers)]
        name = ", ".join(differing if differing and len(peers) == len(runs) else [own["command"], *differing])
        arms.setdefault(name, []).append(run)
    return arms


def compare_arms(arms: Arms, out: files.PathLike, data: files.PathLike | None, observations: int) -> dict[str, Any]:
    page.check_target(out)
    if not data and len({run.info().data_digest for runs in arms.values() for run in runs}) > 1:
        raise UserError("these runs used different sets; pass --data DIR, to evaluate them all on one")
    first = next(iter(arms.values()))[0]
    data = data or first.dataset(first.info().settings)
    arms = {name: sorted(runs, key=_seed) for name, runs in arms.items()}
    measured = {name: [heldout.measure_once(run, data, observations) for run in runs] for name, runs in arms.items()}
    base = next(iter(arms))
    episodes, results = measured[base][0]["episode"], []
    if len(set(episodes)) < 2:
        raise UserError(f"{data} has one held-out episode, which gives no interval; use a larger set")
    for name, runs in arms.items():
        result: dict[str, Any] = {"name": name, "runs": [str(run.path) for run in runs]}
        same_seeds = list(map(_seed, runs)) == list(map(_seed, arms[base]))
        for metric in (*METRICS, "invalid_rate"):
            ours, theirs = (np.stack([each[metric] for each in measured[arm]]) for arm in (name, base))
            paired = {} if name == base else dataclasses.asdict(paired_difference(ours, theirs, episodes, same_seeds))
            result[metric] = {"mean": float(ours.mean())} | paired
        results.append(result)
    summary = {"page": str(out), "observations": len(episodes), "episodes": len(set(episodes)), "arms": results}
    summary["caveats"] = _caveats(arms)
    sections = {title: [_overlay(arms, key, axis) for axis in AXES] for key, title in CURVES.items()}
    page.write_page("compare.html", out, sections, title="Comparison", result=summary, metrics=METRICS)
    return summary


def _settings(run: RunFolder) -> dict[str, Any]:
    """With those of the run that it started from, as `init.…`, and the step that it has reached."""
    info = run.info()
    settings = {key: value for key, value in flatten(info.config).items() if not within(key, IGNORED)}
    inherited = {f"init.{key}": value for key, value in flatten(info.start_config).items() if not within(key, IGNORED)}
    reached = max(manifest.saved_steps(run.path), default=0)
    return {"command": info.command} | settings | inherited | {"steps": reached, "data": info.data_digest[:8]}


def _seed(run: RunFolder) -> int:
    return run.info().settings.seed


def _caveats(arms: Arms) -> list[str]:
    single = [name for name, runs in arms.items() if len(set(map(_seed, runs))) == 1]
    return [
        f"{json.dumps(name, ensure_ascii=False)} has one seed, so its interval leaves out chance in training."
        for name in single
    ]


def _overlay(arms: Arms, key: str, axis: str) -> charts.Chart:
    """A line for each run, in its arm's colour."""
    data = []
    for index, (name, runs) in enumerate(arms.items()):
        style: dict[str, Any] = {
            "line": {"color": charts.COLOURS[index % len(charts.COLOURS)], "width": 1.5},
            "legendgroup": index,
        }
        for run in runs:
            rows = run.rows()
            spent = [1 if axis == "step" else row.get(axis, 0) for row in rows]
            points = [
                (x, row[key]) for x, row in zip(np.cumsum(spent), rows, strict=True) if x and row.get(key) is not None
            ]
            if points:
                data.append(charts.line(name, *zip(*points, strict=True), showlegend=run is runs[0], **style))
    return charts.Chart(f"By {AXES[axis]}", "", data, charts.axes(AXES[axis]) | {"hovermode": "closest", "height": 250})
