"""`egolap eval --sim`, and keeping the best checkpoint of a run."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

from etils import epath
from tqdm import tqdm

from egolap import files
from egolap.checkpoints import manifest
from egolap.checkpoints.manifest import Checkpoint
from egolap.cluster import ray_backend
from egolap.cluster.fleet import Fleet, FleetSpec
from egolap.cluster.workers import LOGS, Backend, Role
from egolap.config.closed_loop import SimConfig
from egolap.config.hardware import ClusterConfig
from egolap.envs.runner import EpisodeRequest, EpisodeRunner
from egolap.evaluation import success
from egolap.runs import trials
from egolap.runs.folder import RunFolder
from egolap.runs.trials import SimResult
from egolap.sim import tasks

# Demonstrations have the layouts below these. Choosing on the layouts that are reported would flatter the choice.
FIRST_SEEDS = {"eval": 1_000_000, "selection": 2_000_000}
UNIT_EPISODES = 100
log = logging.getLogger(__name__)


def evaluate(
    run: files.PathLike, config: SimConfig, against: files.PathLike | None = None, address: str = ""
) -> dict[str, Any]:
    """`against` meets the same layouts and noise."""
    results = measure_all(list(filter(None, (run, against))), config, address)
    *by_task, whole = success.summarise(*(each.episodes for each in results))
    whole.pop("task")
    return (
        {"tasks": by_task}
        | whole
        | {"control": config.control, "step": results[0].step, "videos": str(results[0].folder)}
    )


def measure_all(runs: Sequence[files.PathLike], config: SimConfig, address: str = "") -> list[SimResult]:
    """Of a run, its best checkpoint if it keeps one, and else its newest."""
    checkpoints = [manifest.find(each, best=True) for each in runs]
    settings, results = ClusterConfig(address=address), []
    tasks.select(config.tasks)
    with ray_backend.connect(settings) if config.workers else contextlib.nullcontext(Backend()) as backend:
        for checkpoint in checkpoints:
            holder = RunFolder.holding(checkpoint.folder)
            placed = (
                dataclasses.replace(checkpoint, step=0) if holder and checkpoint.folder == holder.start else checkpoint
            )
            results.append(measure(backend, settings, placed, config, holder.path if holder else placed.folder, "eval"))
    return results


def measure(
    backend: Backend, settings: ClusterConfig, checkpoint: Checkpoint, config: SimConfig, home: epath.Path, purpose: str
) -> SimResult:
    """The suite's results are kept, and not measured twice. Your own environment may have changed since."""
    folder, names = trials.place(home, checkpoint.weights_digest, purpose, config), tasks.select(config.tasks)
    if (folder / trials.EPISODES).exists() and all(map(tasks.is_builtin, names)):
        return trials.read(folder)
    folder.mkdir(parents=True, exist_ok=True)
    seeds = range(FIRST_SEEDS[purpose], FIRST_SEEDS[purpose] + config.episodes)
    units = [
        EpisodeRequest(
            task=name, seeds=list(seeds[first : first + UNIT_EPISODES]), record_video=first == 0 and purpose == "eval"
        )
        for name in names
        for first in range(0, len(seeds), UNIT_EPISODES)
    ]
    spec = FleetSpec(
        name="worker",
        role=Role(EpisodeRunner, (str(checkpoint.folder), SimConfig.model_validate(trials.settings_of(config)))),
        size=min(len(units), config.workers) if backend.remote and config.workers else 1,
        deadline_seconds=settings.step_seconds,
    )
    backend.logs = home / LOGS
    with Fleet(backend, settings, spec) as fleet:
        done = tqdm(fleet.map(EpisodeRunner.run, units), "tasks", len(units), disable=None, leave=False)
        outcomes = [vars(each) for unit in done for each in unit]
    outcomes.sort(key=lambda each: (names.index(each["task"]), each["seed"]))
    return trials.write(folder, checkpoint.step, purpose, config, outcomes)


def keep_best(backend: Backend, settings: ClusterConfig, run: RunFolder, config: SimConfig, step: int) -> None:
    """The holder is measured with today's settings too."""
    trial = functools.partial(measure, backend, settings, config=config, home=run.path, purpose="selection")
    folder = manifest.step_folder(run.path, step) if step else run.start
    candidate = dataclasses.replace(Checkpoint.open(folder), step=step)
    holder = manifest.find(run.path / manifest.BEST) if manifest.saved_steps(run.path / manifest.BEST) else None
    ours = trial(candidate)
    if step or not holder:
        log.info("step %d: %.1f%% of simulated episodes succeed", step, 100 * ours.success)
    if holder and (
        holder.step >= step or not success.displaces(ours.episodes, trial(holder).episodes, not holder.step)
    ):
        return
    candidate.copy(manifest.step_folder(run.path / manifest.BEST, step), state=False)
    if holder:
        manifest.remove(holder.folder)
