"""`egolap eval --sim`: a checkpoint's success in closed loop."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from etils import epath
from tqdm import tqdm

from egolap import files
from egolap.benchmarks import catalogue
from egolap.checkpoints import manifest
from egolap.checkpoints.manifest import Checkpoint
from egolap.cluster import ray_backend
from egolap.cluster.fleet import Fleet, FleetSpec
from egolap.cluster.workers import LOGS, Backend, Role
from egolap.config.closed_loop import FIRST_SEEDS, SimConfig
from egolap.config.hardware import ClusterConfig
from egolap.envs.runner import EpisodeRequest, EpisodeRunner
from egolap.evaluation import published, success
from egolap.runs import sim_results
from egolap.runs.folder import RunFolder
from egolap.runs.sim_results import SimResult
from egolap.sim import tasks

EPISODES_PER_REQUEST = 100
log = logging.getLogger(__name__)


def evaluate(
    run: files.PathLike, config: SimConfig, against: files.PathLike | None = None, address: str = ""
) -> dict[str, Any]:
    """Measure a checkpoint's success, by task and in all. The baseline `against` meets the same layouts and noise.

    What `config` does not say of the environment, such as its tasks, is as the run had it.
    """
    config = as_in_run(config, RunFolder.holding(manifest.find(run).folder))
    results = measure_all(list(filter(None, (run, against))), config, address)
    *by_task, overall = success.summarise(*(each.episodes for each in results))
    overall.pop("task")
    return (
        {"tasks": by_task, "groups": published.summarise(*(each.episodes for each in results))}
        | overall
        | {"control": config.control, "step": results[0].step, "videos": str(results[0].folder)}
    )


def as_in_run(config: SimConfig, run: RunFolder | None) -> SimConfig:
    """Fill in what `config` does not say of the environment: from a run, and then from its benchmark's protocol."""
    known = (run.info().settings.environment if run else {}) | config.model_dump(exclude_unset=True)
    benchmark, *others = map(catalogue.benchmark_of, tasks.select(known.get("tasks", config.tasks)))
    if benchmark and all(other is benchmark for other in others):
        # A benchmark has its own horizon, and a run may have trained with a shorter one.
        known = benchmark.protocol | known | {"max_steps": config.max_steps}
    return config.model_copy(update=known)


def measure_all(runs: Sequence[files.PathLike], config: SimConfig, address: str = "") -> list[SimResult]:
    """Run several checkpoints, or those that runs serve, on the layouts that are reported."""
    checkpoints = [manifest.find(each) for each in runs]
    settings, results = ClusterConfig(address=address), []
    tasks.select(config.tasks)
    with ray_backend.connect(settings) if config.workers else contextlib.nullcontext(Backend()) as backend:
        for checkpoint in checkpoints:
            run = RunFolder.holding(checkpoint.folder)
            if run and checkpoint.folder == run.start:
                checkpoint = dataclasses.replace(checkpoint, step=0)
            home = run.path if run else checkpoint.folder
            if not files.is_writable(home / sim_results.FOLDER):  # someone else's run
                home = files.path(f"{home.name}-evaluation")
            results.append(measure(backend, settings, checkpoint, config, home, "eval"))
    return results


def measure(
    backend: Backend, settings: ClusterConfig, checkpoint: Checkpoint, config: SimConfig, home: epath.Path, purpose: str
) -> SimResult:
    """Run a checkpoint's episodes, and keep the result under `home`.

    The suite's and the benchmarks' results are not measured twice. Those of a user's environment or interpreter are,
    since it may have changed.
    """
    policy = f"{checkpoint.weights_digest} in {checkpoint.metadata.model.expert.denoising_steps} steps"
    folder, names = sim_results.place(home, policy, purpose, config), tasks.select(config.tasks)
    are_fixed = not config.python and all(tasks.is_builtin(name) or catalogue.benchmark_of(name) for name in names)
    if are_fixed and (folder / sim_results.EPISODES).exists():
        return sim_results.read(folder)
    folder.mkdir(parents=True, exist_ok=True)
    seeds = range(FIRST_SEEDS[purpose], FIRST_SEEDS[purpose] + config.episodes)
    requests = [
        EpisodeRequest(
            task=name,
            seeds=list(seeds[first : first + EPISODES_PER_REQUEST]),
            record_video=first == 0 and purpose == "eval",
        )
        for name in names
        for first in range(0, len(seeds), EPISODES_PER_REQUEST)
    ]
    own = SimConfig.model_validate(config.model_dump(include=set(SimConfig.model_fields)))  # without a run's keys
    spec = FleetSpec(
        name="worker",
        role=Role(EpisodeRunner, (str(checkpoint.folder), own)),
        size=min(len(requests), config.workers) if backend.remote and config.workers else 1,
        deadline_seconds=settings.step_seconds,
    )
    backend.logs = home / LOGS
    with Fleet(backend, settings, spec) as fleet:
        done = tqdm(fleet.map(EpisodeRunner.run, requests), "tasks", len(requests), disable=None, leave=False)
        outcomes = [vars(each) for reply in done for each in reply]
    for each in outcomes:
        if each["error"]:
            log.warning("%(task)s broke twice with the seed %(seed)d, which counts as a failure: %(error)s", each)
    return sim_results.write(folder, checkpoint.step, purpose, config, outcomes)
