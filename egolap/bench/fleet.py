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
    """GRPO whose actors sleep in place of sampling."""

    def actor(self) -> Role:
        """Returns the stand-in sampler's role."""
        return Role(stand_ins.TimedSampler, (self.sampler_settings,))


class StandInJob(RlJob):
    """An RL job whose learner sleeps in place of training."""

    def learner_role(self, setup: LearnerSetup) -> Role:
        """Returns the stand-in learner's role."""
        return Role(stand_ins.TimedLearner, ())

    def begin(self, step: int) -> None:
        """Waits for every actor to come up before work begins, since start-up is not what is measured."""
        deadline = time.monotonic() + self.config.cluster.start_seconds
        while any(each["state"] != "up" for each in self.processes()) and time.monotonic() < deadline:
            time.sleep(0.2)
        super().begin(step)


def measure(updates: int, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Times updates on Ray, and compares them with the ideal of no orchestration overhead."""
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
    # With staleness, sampling and learning overlap.
    ideal = max(sampling, stand_ins.LEARN_SECONDS) if config.fleet.staleness else sampling + stand_ins.LEARN_SECONDS
    return {
        "actors": config.fleet.actors,
        "seconds_per_update": seconds,
        "ideal_seconds": ideal,
        "efficiency": ideal / seconds,
    }
