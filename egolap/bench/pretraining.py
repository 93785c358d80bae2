"""`egolap bench pretrain`: whole steps of `bench-small`'s model, on the text loss alone."""

import statistics
from collections.abc import Iterable
from typing import Any

from egolap import plan
from egolap.bench import timing, workloads
from egolap.config.jobs import PretrainConfig
from egolap.config.supervised import UNAUGMENTED
from egolap.orchestrator.pretraining import pretrain
from egolap.pretrain import examples
from egolap.runs.folder import RunFolder
from egolap.targets.target import make_target

SETTINGS = {
    "batch_size": 8,
    "microbatches": 8,
    "precision": "float32",
    "flow_weight": 0,
    "reasoning_context": 1,
    "reasoning_loss": 1,
    "augmentation": UNAUGMENTED.model_dump(),
    "validation": {"every": 0},
}


def measure(steps: int, overrides: Iterable[str]) -> dict[str, Any]:
    """Runs a pre-training job and times its steps. The first one compiles, and is not counted."""
    config = timing.options(PretrainConfig, overrides, steps=1 + steps, **SETTINGS)
    workload = workloads.WORKLOADS["bench-small"]
    with timing.scratch() as scratch:
        data = workloads.make_set(workload, 64, scratch / "set")
        metadata = workloads.make_checkpoint(workload, data, scratch / "start")
        processor = metadata.processor(data)
        target = make_target(config.target, processor, "")
        text = examples.ExampleMaker(config, processor, target, data).text_length
        prompt = processor.token_counts(data.train).prompt
        pretrain(config.model_copy(update={"data": str(data.location)}), scratch / "run", scratch / "start")
        seconds = statistics.median(row["seconds"] for row in RunFolder(scratch / "run").rows()[1:])
    shape = plan.SampleSize(workload.cameras, prompt, text)
    flops = 3 * (plan.vision_flops(workload.model, shape) + plan.trunk_flops(workload.model, shape))
    return {
        "seconds_per_step": seconds,
        "batch_size": config.batch_size,
        "text_tokens": text,
        "peak_rss_mib": timing.peak_mib(),
        "gflops": config.batch_size * flops / seconds / 1e9,
        "matmul_gflops": timing.matmul_gflops(config.precision),
        "device": timing.device(),
    }
