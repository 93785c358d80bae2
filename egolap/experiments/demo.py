"""`egolap demo`: pre-train a robot in simulation, move it to a table that it has never seen, and adapt it by GRPO."""

import logging
from typing import Any

from egolap import files
from egolap.config.closed_loop import SimConfig
from egolap.config.jobs import GrpoConfig, PretrainConfig
from egolap.config.loading import load
from egolap.orchestrator import closed_loop
from egolap.orchestrator.grpo import grpo
from egolap.orchestrator.pretraining import pretrain
from egolap.report.run import report

EPISODES = 40  # of each task, before and after
log = logging.getLogger(__name__)


def run_demo(out: files.PathLike) -> dict[str, Any]:
    """Run the whole pipeline into the folder `out`, or resume it. Returns success before and after GRPO."""
    supervised, adapted = (files.local(out) / name for name in ("sft", "rl"))
    log.info("1/3 simulating demonstrations and pre-training, in %s", supervised)
    pretrain(load(PretrainConfig, "demo"), supervised)
    log.info("2/3 GRPO on local Ray, at a table that pre-training never saw, in %s", adapted)
    config = load(GrpoConfig, "demo")
    grpo(config, adapted, supervised)
    log.info("3/3 running the robot there, before and after")
    episodes = SimConfig(tasks=config.sim.tasks, episodes=EPISODES, workers=0)
    result = closed_loop.evaluate(adapted, episodes, against=adapted / "start")
    return {
        "tasks": " ".join(config.sim.tasks),
        "success": {"before": result["baseline"], "after": result["success"]},
        "gain": {"mean": result["difference"], "interval": [round(end, 3) for end in result["difference_interval"]]},
        "report": report(adapted)["report"],
    }
