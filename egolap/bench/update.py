"""`egolap bench bench-small` and `bench-paper`: whole GRPO updates, timed by the run's own log."""

import resource
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from egolap import plan
from egolap.bench import workloads
from egolap.config import loading
from egolap.config.jobs import GrpoConfig
from egolap.errors import UserError
from egolap.orchestrator.grpo import grpo
from egolap.runs.folder import RunFolder

PHASES = ("wait_seconds", "reward_seconds", "learn_seconds")
SAMPLED_TOGETHER = 4  # observations; one group alone gives the decoder too few rows for a quick matmul


def measure(name: str, updates: int, overrides: Iterable[str] = ()) -> dict[str, Any]:
    if name not in workloads.WORKLOADS:
        raise UserError(f"no benchmark '{name}'; there are {', '.join(workloads.WORKLOADS)}, fleet and report")
    workload = workloads.WORKLOADS[name]
    settings: dict[str, Any] = {
        "steps": 1 + updates,
        "observations": workload.observations,
        "precision": workload.precision,
        "fleet": {"actors": 0},
        "sampling": {"max_tokens": workloads.COMPLETION_TOKENS, "ignore_eos": True},
        "rewards": workloads.REWARDS,
    }
    config = GrpoConfig.parse(loading.override(settings, overrides), name)
    batch = min(SAMPLED_TOGETHER, config.observations // max(1, config.fleet.actors)) or 1
    settings["sampling"]["batch"] = batch
    config = GrpoConfig.parse(loading.override(settings, overrides), name)
    with tempfile.TemporaryDirectory(prefix="egolap-bench-") as scratch:
        dataset = workloads.make_set(workload, config.steps * config.observations, Path(scratch, "set"))
        card = workloads.make_checkpoint(workload, dataset, Path(scratch, "start"))
        prompt_tokens = len(card.encoder(dataset).observation(dataset.train[0]).prompt)
        grpo(config.model_copy(update={"data": str(dataset.location)}), Path(scratch, "run"), Path(scratch, "start"))
        first, *rows = RunFolder(Path(scratch, "run")).rows()
    peak = workloads.mebibytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    median = {key: statistics.median(row[key] for row in rows) for key in ("seconds", "tokens", *PHASES)}
    tokens = median["tokens"] / config.observations
    flops = sum(plan.grpo_flops(workload.model, plan.Shape(workload.cameras, prompt_tokens, tokens)).values())
    return {
        "seconds_per_update": median["seconds"],
        "seconds_per_observation": median["seconds"] / config.observations,
        "peak_rss_mib": peak,
        **{phase: median[phase] for phase in PHASES},
        "compile_seconds": max(0, first["seconds"] - median["seconds"]),
        "gflops": flops * config.observations / median["seconds"] / 1e9,
        "matmul_gflops": matmul_rate(config.precision) / 1e9,
        "observations": config.observations,
        "prompt_tokens": prompt_tokens,
        "completion_tokens": tokens / config.sampling.group_size,
        "distinct_completions": min(row["distinct_completions"] for row in rows),
        "actors": config.fleet.actors,
        "device": f"{jax.devices()[0].device_kind}, JAX {jax.__version__}",
    }


def matmul_rate(precision: str) -> float:
    """FLOP/s of one large square matmul, at the median of several."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    x, times = jax.random.normal(jax.random.key(0), (size, size), precision), []
    for _ in range(9):
        start = time.perf_counter()
        jnp.matmul(x, x).block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / statistics.median(times)
