"""`egolap bench rl`: episodes a second on the simulated suite, where the time goes, and how a fleet scales."""

import collections
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import jax

from egolap.algorithms.task_rl import TaskRl
from egolap.bench import fleet, stand_ins, timing
from egolap.bench.update import UnsavedJob
from egolap.cluster.workers import Role
from egolap.config.jobs import PretrainConfig
from egolap.config.loading import load
from egolap.config.task_rl import TaskRlConfig
from egolap.orchestrator.opening import open_run
from egolap.orchestrator.pretraining import pretrain
from egolap.orchestrator.rl import RlJob, RlRequirements
from egolap.runs.folder import Row
from egolap.sim import camera
from egolap.training.mesh import Mesh

SETTINGS = ["env.tasks=pick", "sim.every=0", "critic.warmup_steps=0"]
# The `tabletop` model, barely trained. An update costs the same whatever the weights are.
START = ["steps=1", "simulated_episodes=6", "simulated_tasks=pick", "validation.every=0", "sim.every=0"]
ACTORS = 32


class StandInTaskRl(TaskRl):
    """RL whose actors sleep, and then return episodes of the usual size."""

    def actor(self) -> Role:
        return Role(stand_ins.TimedExplorer, super().actor().arguments)


def measure(updates: int, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Times whole steps in one process, and then the orchestrator on Ray with stand-in actors and learner."""
    overrides = list(overrides)
    with timing.scratch() as scratch:
        pretrain(load(PretrainConfig, "tabletop", START), scratch / "start")
        config = load(TaskRlConfig, "tabletop", [*SETTINGS, *overrides, "fleet.actors=0"])
        return _profile(config, updates, scratch) | _scaling(updates, scratch)


def _profile(config: TaskRlConfig, updates: int, scratch: Path) -> dict[str, Any]:
    """The overhead is whatever is neither in an environment nor in a compiled function."""
    seconds: dict[str, float] = collections.defaultdict(float)
    marks = []

    class Job(UnsavedJob):
        def step(self, step: int) -> Row:
            marks.append(dict(seconds))
            return super().step(step)

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments)
            if name == "compiled":
                jax.block_until_ready(result)
            seconds[name] += time.perf_counter() - started
            return result

        return call

    jit = Mesh.jit
    with (
        mock.patch.object(camera, "render", timed("rendering", camera.render)),
        mock.patch.object(Mesh, "jit", lambda *args, **options: timed("compiled", jit(*args, **options))),
    ):
        rows = _run(Job, TaskRl, config, fleet.WARM_UP + updates, scratch, "timed")[fleet.WARM_UP :]
    rendering, compiled = (seconds[name] - marks[fleet.WARM_UP][name] for name in ("rendering", "compiled"))
    total, environments, policy = (
        sum(row[f"{name}seconds"] for row in rows) for name in ("", "simulation_", "policy_")
    )
    decisions = sum(row["decisions"] for row in rows)
    parts = {"simulation": environments - rendering, "rendering": rendering, "policy": policy}
    parts |= {"learning": compiled - policy, "overhead": total - environments - compiled}
    return {
        "episodes_per_second": len(rows) * config.episodes_per_step / total,
        "decisions_per_episode": decisions / (len(rows) * config.episodes_per_step),
        **{f"{name}_ms_per_decision": 1000 * part / decisions for name, part in parts.items()},
        "overhead": parts["overhead"] / (environments + compiled),
        "device": timing.device(),
    }


def _scaling(updates: int, scratch: Path) -> dict[str, Any]:
    per_step = ACTORS * stand_ins.EPISODES_PER_REQUEST
    fleet_settings = [f"fleet.actors={ACTORS}", "fleet.staleness=1", f"episodes_per_step={per_step}"]
    settings = [*SETTINGS, *fleet_settings, f"env.episodes_per_request={stand_ins.EPISODES_PER_REQUEST}"]
    config = load(TaskRlConfig, "tabletop", settings)
    # The last step has nothing left to sample, so it is not timed.
    rows = _run(fleet.StandInJob, StandInTaskRl, config, fleet.WARM_UP + updates + 1, scratch, "fleet")
    seconds = statistics.fmean(row["seconds"] for row in rows[fleet.WARM_UP : -1])
    return {"stand_in_actors": ACTORS, "stand_in_efficiency": stand_ins.REQUEST_SECONDS / seconds}


def _run(
    job: type[RlJob], algorithm: type[TaskRl], config: TaskRlConfig, steps: int, scratch: Path, name: str
) -> list[Row]:
    config = config.model_copy(update={"episodes": steps * config.episodes_per_step})
    with (
        open_run(config, RlRequirements(algorithm), scratch / name, scratch / "start") as run,
        job.started(algorithm, run) as started,
    ):
        started.train()
    return run.folder.rows()
