"""`egolap demo`: the whole pipeline on simulated demonstrations."""

import logging
from typing import Any

from egolap import files
from egolap.config.jobs import GrpoConfig, PretrainConfig
from egolap.config.loading import load
from egolap.evaluation.heldout import evaluate
from egolap.orchestrator.grpo import grpo
from egolap.orchestrator.pretraining import pretrain
from egolap.report.run import report

log = logging.getLogger(__name__)


def run_demo(out: files.PathLike) -> dict[str, Any]:
    """Running it again resumes it."""
    supervised, tuned = (files.local(out) / name for name in ("sft", "rl"))
    log.info("1/3 simulating demonstrations and pre-training, in %s", supervised)
    pretrain(load(PretrainConfig, "demo"), supervised)
    log.info("2/3 GRPO on local Ray, in %s", tuned)
    grpo(load(GrpoConfig, "demo"), tuned, supervised)
    log.info("3/3 evaluating on held-out episodes")
    results = {"before": evaluate(supervised), "after": evaluate(tuned)}
    keys = ("sampled_cost", "valid_sampled_cost", "greedy_cost", "invalid_rate", "flow_loss")
    costs = {key: {when: result[key] for when, result in results.items()} for key in keys}
    return costs | {"report": report(tuned)["report"]}
