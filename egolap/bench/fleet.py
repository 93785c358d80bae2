"""`egolap bench fleet`: how the real orchestrator scales on Ray, with timed stand-ins for the accelerators."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from egolap.bench import stand_ins, workloads
from egolap.config import loading
from egolap.config.jobs import GrpoConfig
from egolap.orchestrator.grpo import GrpoJob, GrpoRequirements, placed
from egolap.orchestrator.opening import open_run

SETTINGS = {
    "observations": 32,
    "precision": "float32",
    "fleet": {"actors": 32, "staleness": 1},
    "sampling": {"max_tokens": workloads.COMPLETION_TOKENS, "ignore_eos": True},
    "rewards": workloads.REWARDS,
    "validation": {"every": 0},
}
WARM_UP = 2  # steps, by which the queue is in its steady state


class TimedJob(GrpoJob):
    LEARNER = stand_ins.TimedLearner
    SAMPLER = stand_ins.TimedSampler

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
            open_run(config, GrpoRequirements(), Path(scratch, "run"), Path(scratch, "start"), None) as run,
            placed(config) as (site, config),
            contextlib.closing(TimedJob(config, run, site)) as job,
        ):
            job.train()
        seconds = statistics.fmean(row["seconds"] for row in run.folder.rows()[WARM_UP : WARM_UP + updates])
    sampling = stand_ins.UNIT_SECONDS * config.observations / config.unit_size / max(1, config.fleet.actors)
    ideal = (max if config.fleet.staleness else sum)([sampling, stand_ins.LEARN_SECONDS])
    return {
        "actors": config.fleet.actors,
        "seconds_per_update": seconds,
        "ideal_seconds": ideal,
        "efficiency": ideal / seconds,
    }
