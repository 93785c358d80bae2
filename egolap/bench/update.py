"""`egolap bench bench-small` and its kin: whole GRPO updates, timed by the run's own log."""

import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from egolap import plan
from egolap.algorithms.grpo import Grpo
from egolap.bench import parity, timing, workloads
from egolap.config.jobs import GrpoConfig
from egolap.data.mixture import Mixture
from egolap.errors import JobError
from egolap.orchestrator.opening import open_run
from egolap.orchestrator.rl import RlJob, RlRequirements
from egolap.training.mesh import reserve_cpu_devices

PHASES = ("wait_seconds", "reward_seconds", "learn_seconds")


class UnsavedJob(RlJob):
    """An RL job that writes no checkpoints."""

    def save(self, step: int) -> None:
        """Save nothing. At the paper's size, that would take longer than the updates."""


def measure(name: str, updates: int, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Times the GRPO updates of the workload `name`, on random data."""
    workload = workloads.WORKLOADS[name]
    config = workloads.configure(workload, 1 + updates, overrides)
    reserve_cpu_devices(max(config.learner.devices, config.sampler.devices))  # before anything here starts JAX
    with timing.scratch() as scratch:
        data = workloads.make_set(workload, config.steps * config.observations, scratch / "set")
        make_checkpoint = workloads.make_released_checkpoint if workload.base else workloads.make_checkpoint
        make_checkpoint(workload, data, scratch / "start")
        result = time_updates(config, data, scratch / "start", scratch / "run")
        if config.precision == "bfloat16":
            result |= _checked_gaps(config, data, scratch / "start")
        if name == "bench-paper":
            from egolap.bench import policy  # Flax would count towards every update's memory

            result |= policy.latency(scratch / "start", config.precision, 20)
        return result


def _checked_gaps(config: GrpoConfig, data: Mixture, start: Path) -> dict[str, Any]:
    """Returns bfloat16's gaps from float32, and raises if those of an attention that the job uses are large."""
    found = parity.measure(data, start)
    for attention in {config.learner.attention, config.sampler.attention}:
        gaps = found[attention]
        if isinstance(gaps, str) or not gaps.is_small:
            raise JobError(f"with {attention} attention, bfloat16 does not match float32: {gaps}")
    measured = {attention: gaps for attention, gaps in found.items() if not isinstance(gaps, str)}
    logprobs = {f"bfloat16_gap_{attention}": gaps.logprob for attention, gaps in measured.items()}
    return logprobs | {f"bfloat16_gradient_gap_{attention}": gaps.gradient for attention, gaps in measured.items()}


def time_updates(config: GrpoConfig, data: Mixture, start: Path, out: Path) -> dict[str, Any]:
    """Run a GRPO job and time its updates. The first one compiles, and is not counted."""
    config = config.model_copy(update={"data": str(data.location)})
    before = timing.matmul_gflops(config.precision)
    with open_run(config, RlRequirements(Grpo), out, start) as run, UnsavedJob.started(Grpo, run) as job:
        job.train()
    first, *rows = run.folder.rows()
    peak, peak_on_device = timing.peak_mib(), timing.peak_device_gib()
    rate = (before + timing.matmul_gflops(config.precision)) / 2
    median = {key: statistics.median(row[key] for row in rows) for key in ("seconds", "tokens", *PHASES)}
    prompt_tokens = run.metadata.processor(data).token_counts(data.train).prompt
    tokens = median["tokens"] / config.observations
    shape = plan.SampleSize(data.cameras, prompt_tokens, tokens)
    work = {
        phase: flops * config.observations / 1e9 for phase, flops in plan.grpo_flops(run.metadata.model, shape).items()
    }
    return {
        "seconds_per_update": median["seconds"],
        "seconds_per_observation": median["seconds"] / config.observations,
        "peak_rss_mib": peak,
        "peak_device_gib": peak_on_device,
        "planned_gib": job.learner_gib(),
        **{phase: median[phase] for phase in PHASES},
        "compile_seconds": max(0, first["seconds"] - median["seconds"]),
        "gflops": sum(work.values()) / median["seconds"],
        "actor_gflops": (work["sample"] + work["reference"]) / statistics.median(row["actor_seconds"] for row in rows),
        "learner_gflops": work["learn"] / median["learn_seconds"],
        "matmul_gflops": rate,
        "share_of_matmul_rate": sum(work.values()) / median["seconds"] / rate,
        "observations": config.observations,
        "prompt_tokens": prompt_tokens,
        "completion_tokens": tokens / config.sampling.group_size,
        "distinct_completions": min(row["distinct_completions"] for row in rows),
        "invalid_rate": statistics.mean(row["invalid_rate"] for row in rows),
        "sampler_mismatch": max(row["sampler_mismatch"] for row in rows),
        "actors": config.fleet.actors,
        "device": timing.device(),
    }
