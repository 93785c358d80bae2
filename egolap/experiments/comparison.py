"""`egolap compare`: which arm of an experiment won, and is that more than noise?"""

import dataclasses
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from egolap import files
from egolap.checkpoints import manifest
from egolap.config.base import flatten
from egolap.config.closed_loop import SimConfig
from egolap.config.jobs import GrpoConfig
from egolap.data import contract
from egolap.data.mixture import Mixture
from egolap.errors import UserError
from egolap.evaluation.paired import paired_difference
from egolap.experiments.metrics import METRICS, Protocol, Values
from egolap.report import charts, page
from egolap.runs.folder import RunFolder
from egolap.runs.settings import within

OBSERVATIONS = 2048
IGNORED = (
    "seed",
    "simulated_episodes",
    *(key for key in GrpoConfig.RESULT_NEUTRAL if key != "steps"),
    *GrpoConfig.HARDWARE,
)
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
    sim: SimConfig | None = None,
    retrieval: files.PathLike | None = None,
) -> dict[str, Any]:
    """Runs that differ only by seed form one arm. The first run's arm is the baseline."""
    folders = list({os.path.realpath(run.path): run for run in map(RunFolder, runs)}.values())
    if len(folders) < 2:
        raise UserError("compare needs at least two different runs")
    if not data and len({run.info().data_digest for run in folders}) > 1:
        raise UserError("these runs used different sets; pass --data DIR, to evaluate them all on one")
    data = data or folders[0].dataset().location
    return compare_arms(
        group_runs(folders), out, Protocol(data=data, observations=observations, sim=sim, retrieval=retrieval)
    )


def group_runs(runs: Sequence[RunFolder]) -> Arms:
    """Each arm is named by the settings in which it differs from others of its command."""
    settings = [_settings(run) for run in runs]
    _tell_starts_apart(runs, settings)
    arms: dict[str, list[RunFolder]] = {}
    for run, own in zip(runs, settings, strict=True):
        peers = [other for other in settings if other["command"] == own["command"]]
        differing = [f"{key}={value}" for key, value in own.items() if any(other.get(key) != value for other in peers)]
        name = ", ".join(differing if differing and len(peers) == len(runs) else [own["command"], *differing])
        arms.setdefault(name, []).append(run)
    return arms


def compare_arms(arms: Arms, out: files.PathLike, protocol: Protocol) -> dict[str, Any]:
    page.check_target(out)
    arms = {name: sorted(runs, key=_seed) for name, runs in arms.items()}
    checkpoints = {run: manifest.find(run.path) for runs in arms.values() for run in runs}
    found = iter(protocol.measure(list(checkpoints), list(checkpoints.values())))
    measured, base = {name: [next(found) for _ in runs] for name, runs in arms.items()}, next(iter(arms))
    episodes, results = measured[base][0]["flow_loss"].episodes, []
    if len(set(episodes)) < 2:
        raise UserError(f"{protocol.data} has one held-out episode, which gives no interval; use a larger set")
    for name, runs in arms.items():
        same_seeds = list(map(_seed, runs)) == list(map(_seed, arms[base]))
        baseline = measured[base] if name != base else []
        cells = {key: _cell(key, measured[name], baseline, same_seeds) for key in METRICS if key in measured[name][0]}
        steps = [checkpoints[run].step for run in runs]
        results.append({"name": name, "runs": [str(run.path) for run in runs], "steps": steps} | cells)
    titles = {key: metric.title for key, metric in METRICS.items() if any(key in each for each in results)}
    summary = {"page": str(out), "observations": len(episodes), "episodes": len(set(episodes)), "arms": results}
    summary["caveats"] = _caveats(arms, Mixture(protocol.data))
    sections = {title: [_overlay(arms, key, axis) for axis in AXES] for key, title in CURVES.items()}
    page.write_page("compare.html", out, sections, title="Comparison", result=summary, metrics=titles)
    return summary


def _cell(
    key: str, arm: Sequence[Mapping[str, Values]], baseline: Sequence[Mapping[str, Values]], same_seeds: bool
) -> dict[str, Any]:
    """The mean; and the difference, if the baseline has this metric over more than one episode."""
    ours, theirs = (np.array([run[key].values for run in runs if key in run]) for runs in (arm, baseline))
    episodes, cell = arm[0][key].episodes, {"mean": float(ours.mean())}
    if not len(theirs) or len(set(episodes)) < 2:
        return cell
    return cell | dataclasses.asdict(
        paired_difference(ours, theirs, episodes, same_seeds, METRICS[key].higher_is_better)
    )


def _settings(run: RunFolder) -> dict[str, Any]:
    """All that sets a run's weights apart from another seed's. The history of its start is under `init.`."""
    info = run.info()
    reached = max(manifest.saved_steps(run.path), default=0)
    history = flatten(info.model_copy(update={"config": info.settings.model_dump()}).history(reached))
    own_key = {key: re.sub(r"^(init\.)+", "", key) for key in history}
    settings = {key: value for key, value in history.items() if not within(own_key[key], IGNORED)}
    if info.start_config:  # format 1 recorded the steps that were planned
        settings["init.steps"] = manifest.Checkpoint.open(run.start).step
    return {"command": info.command} | {key.replace("data_digest", "data"): value for key, value in settings.items()}


def _tell_starts_apart(runs: Sequence[RunFolder], settings: Sequence[dict[str, Any]]) -> None:
    """Add the first weights to the `settings` of runs that seem alike, unless another seed explains those weights."""
    infos = [run.info() for run in runs]
    seeds = [[v for k, v in flatten(info.start_config).items() if k.split(".")[-1] == "seed"] for info in infos]
    unexplained = any(
        settings[i] == settings[j] and seeds[i] == seeds[j] and infos[i].start_digest != infos[j].start_digest
        for i, j in itertools.combinations(range(len(runs)), 2)
    )
    if unexplained:
        for own, info in zip(settings, infos, strict=True):
            own["init.weights"] = info.start_digest[:8]


def _seed(run: RunFolder) -> int:
    return run.info().settings.seed


def _caveats(arms: Arms, data: Mixture) -> list[str]:
    single = [json.dumps(name, ensure_ascii=False) for name, runs in arms.items() if len(set(map(_seed, runs))) == 1]
    caveats = [
        f"{name} has one seed, so its interval leaves out chance in training."
        for name in (single if len(single) < max(3, len(arms)) else ["Each arm"])
    ]
    all_metadata = [manifest.find(runs[0].path).metadata for runs in arms.values()]
    robots = [contract.robots_for_datasets(metadata.embodiments, data, trained_on=True) for metadata in all_metadata]
    if len({repr([robot.statistics.actions for robot in each.values()]) for each in robots}) > 1:
        caveats.append("The arms normalise actions differently, so their flow losses are not on one scale.")
    return caveats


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
