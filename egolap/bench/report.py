"""`egolap bench report`: the report of a run with ten million rollouts, and the cost of logging them."""

import math
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from egolap.algorithms import records
from egolap.bench import timing, workloads
from egolap.child import EGOLAP
from egolap.config.grpo import RewardConfig
from egolap.config.jobs import GrpoConfig
from egolap.config.model import Conventions
from egolap.data.mixture import Mixture
from egolap.language import grammar
from egolap.rewards.scoring import Scorer, TextGroup
from egolap.rollouts import Completions, Group, Target
from egolap.runs.folder import RunFolder
from egolap.runs.info import DataOrder, RunInfo
from egolap.runs.records import read_step, step_file, write_table

ROLLOUTS = 10_000_000
DISTINCT_STEPS = 8  # the run repeats these, since making rollouts is not what is measured
PHASES = ("seconds", "wait_seconds", "reward_seconds", "learn_seconds")


def measure(repeats: int, overrides: Iterable[str]) -> dict[str, Any]:
    """Writes a run of random rollouts, and times its report once, whatever `repeats`."""
    rng, config = np.random.default_rng(0), timing.options(GrpoConfig, overrides)
    size = config.observations * config.sampling.group_size
    with tempfile.TemporaryDirectory(prefix="egolap-bench-") as scratch:
        dataset = workloads.make_set(workloads.WORKLOADS["bench-small"], config.observations, Path(scratch, "set"))
        config = config.model_copy(update={"data": str(dataset.location), "steps": math.ceil(ROLLOUTS / size)})
        run = RunFolder(scratch)
        run.write_info(
            RunInfo(
                command="grpo", data_order=DataOrder(seed=0), config=config.model_dump(), data_digest=dataset.digest
            )
        )
        made, logging = [], []
        for _ in range(DISTINCT_STEPS):
            scored = _random_step(config, dataset, rng)
            start = time.perf_counter()
            records.write_rollouts(run, scored)
            row = records.summarise(scored)
            logging.append(time.perf_counter() - start)
            made.append((read_step(step_file(run, 1)), row | dict.fromkeys(PHASES, 1.0)))
        for step in range(1, config.steps + 1):
            table, row = made[step % DISTINCT_STEPS]
            table = table.set_column(0, "step", pa.array(np.full(size, step, np.int32)))
            write_table(step_file(run, step), table)
            run.append({"step": step} | row)

        start = time.perf_counter()
        command = [*EGOLAP, "report", scratch]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return {
            "rollouts": config.steps * size,
            "report_seconds": time.perf_counter() - start,
            "report_peak_rss_mib": timing.peak_mib(resource.RUSAGE_CHILDREN),
            "report_megabytes": Path(scratch, "report.html").stat().st_size / 1e6,
            "logging_seconds_per_observation": statistics.median(logging) / config.observations,
        }


def _random_step(config: GrpoConfig, dataset: Mixture, rng: np.random.Generator) -> records.ScoredStep:
    shape, grippers = (config.sampling.group_size, workloads.COMPLETION_TOKENS), [None, None]
    texts, groups = [], []
    for _ in range(config.observations):
        motions = rng.normal(0, 8, (2, 7)) + rng.normal(0, 2, (1 + shape[0], 2, 7))
        target, *sampled = (grammar.write(motion, grippers, Conventions()) for motion in motions)
        sampled = [text if rng.random() > 0.02 else text[:-3] for text in sampled]
        texts.append(TextGroup(target=Target(action=target, grippers=list(grippers)), texts=sampled, actions=sampled))
        tokens, logprobs = rng.integers(3, 300, shape, np.int32), -rng.random(shape, np.float32)
        samples = Completions(tokens=tokens, lengths=(tokens > 0).sum(1), finished=tokens[:, 0] > 0)
        groups.append(
            Group(
                completions=samples,
                features=logprobs,
                prompt=[],
                sampler_logprobs=logprobs,
                reference_logprobs=logprobs,
            )
        )
    return records.ScoredStep(
        step=1,
        version=0,
        samples=[dataset.train[i] for i in range(config.observations)],
        targets=[text.target for text in texts],
        groups=groups,
        scores=Scorer(RewardConfig()).score(texts),
    )
