"""`egolap bench fleet`: how the real orchestrator scales on Ray, with timed stand-ins for the accelerators."""

import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from egolap.algorithms.grpo import Grpo
from egolap.bench import stand_ins, workloads
from egolap.cluster.workers import Role
from egolap.config import loading
from egolap.config.jobs import GrpoConfig
from egolap.orchestrator.opening import open_run
from egolap.orchestrator.rl import RlJob, RlRequirements
from egolap.training.setup import LearnerSetup

SETTINGS = {
    "observations": 32,
    "precision": "float32",
    "fleet": {"actors": 32, "staleness": 1},
    "sampling": {"max_tokens": workloads.COMPLETION_TOKENS, "ignore_eos": True},
    "rewards": workloads.REWARDS,
    "validation": {"every": 0},
}
WARM_UP = 2  # steps, by which the queue is in its steady state


class StandInGrpo(Grpo):
    def actor(self) -> Role:
        return Role(stand_ins.TimedSampler, (self.sampler_settings,))


class StandInJob(RlJob):
    def learner_role(self, setup: LearnerSetup) -> Role:
        return Role(stand_ins.TimedLearner, ())

    def begin(self, step: int) -> None:
        """Start-up is not what is measured, so work begins when every actor has had its time to come up."""
        deadline = time.monotonic() + self.config.cluster.start_seconds
        while any(each["state"] != "up" for each in self.processes()) and time.monotonic() < deadline:
            time.sleep(0.2)
        super().begin(step)


def measure(updates: int, overrides: Iterable[str] = ()) -> dict[str, Any]:
    config = GrpoConfig.parse(loading.override(SETTINGS, overrides), "fleet")
    workload = workloads.WORKLOADS["bench-small"]
    with tempfile.TemporaryDirectory(prefix="egolap-bench-") as scratch:
        dataset = workloads.make_set(workload, config.observations, Path(scratch, "set"))
        workloads.make_checkpoint(workload, dataset, Path(scratch, "start"))
        # The last steps have less left to sample than the others, so they are not timed.
        steps = WARM_UP + updates + config.fleet.staleness
        config = config.model_copy(update={"data": str(dataset.location), "steps": steps})
        with (
            open_run(config, RlRequirements(Grpo), Path(scratch, "run"), Path(scratch, "start")) as run,
            StandInJob.started(StandInGrpo, run) as job,
        ):
            job.train()
        seconds = statistics.fmean(row["seconds"] for row in run.folder.rows()[WARM_UP : WARM_UP + updates])
    requests = config.observations / (config.sampling.batch * config.sampler.devices)
    sampling = stand_ins.REQUEST_SECONDS * requests / max(1, config.fleet.actors)
    ideal = (max if config.fleet.staleness else sum)([sampling, stand_ins.LEARN_SECONDS])
    return {
        "actors": config.fleet.actors,
        "seconds_per_update": seconds,
        "ideal_seconds": ideal,
        "efficiency": ideal / seconds,
    }
