"""The checks. `python -m egolap.doctor.checks NAME SCRATCH` runs one on JAX's default device, and prints its findings.

A check that starts jobs must compute nothing itself, or it would hold the device.
"""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from egolap import child, files, process, wire
from egolap.bench import parity, timing
from egolap.checkpoints import manifest
from egolap.config.hardware import RoleConfig
from egolap.doctor import subjects
from egolap.doctor.finding import Finding, judge
from egolap.errors import JobError
from egolap.model.matmul import matmul

Findings = dict[str, Finding]
FLOAT32_ERROR = 1e-5  # of a product, relative; TF32 has 3e-4
PLAN_ERROR = 1.35
PROCESS_GIB = 1.0  # Python, JAX and the compiler, which on a CPU share the memory that is measured
STEPS = 12  # of the job that is killed


def device(scratch: Path) -> Findings:
    """Names the device, times its matmuls, and checks that float32 is not rounded to less."""
    # By name, since JAX passes over a platform in this list if the machine has no such device.
    first = jax.local_devices(backend=os.environ.get("JAX_PLATFORMS", "").partition(",")[0] or None)[0]
    x = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32)
    exact = x.astype(float) @ x.astype(float)
    error = np.linalg.norm(np.asarray(jax.jit(matmul)(x, x)) - exact) / np.linalg.norm(exact)
    (scratch / "platform").write_text(first.platform)
    subjects.make_all(scratch)
    rates = ", ".join(f"{timing.matmul_gflops(each):,.0f} in {each}" for each in ("float32", "bfloat16"))
    detail = f"{jax.local_device_count()} × {first.device_kind}; matmul GFLOP/s: {rates}; float32 error {error:.1g}"
    return {"device": judge(bool(error < FLOAT32_ERROR), detail, "unset NVIDIA_TF32_OVERRIDE and XLA_FLAGS")}


def precision(scratch: Path) -> Findings:
    """Compares bfloat16 with float32, forward and backward, with each kind of attention."""
    findings = {}
    for attention, gaps in parity.measure(*subjects.narrow(scratch)).items():
        cure = "set precision=float32" if attention == "plain" else "keep learner.attention and sampler.attention plain"
        if isinstance(gaps, str):
            findings[f"{attention} attention"] = Finding("skipped", gaps)
        else:
            detail = f"bfloat16 is off by {gaps.logprob:.2g} in log-prob, and {gaps.gradient:.1%} in the gradient"
            findings[f"{attention} attention"] = judge(gaps.is_small, detail, cure)
    return findings


def repeatability(scratch: Path) -> Findings:
    """Computes one gradient in two processes, which each compile it anew. On a GPU it also times determinism."""
    fresh = {"JAX_ENABLE_COMPILATION_CACHE": "0"}
    first, second = (_call("gradient", scratch, fresh) for _ in range(2))
    same = len({*first["digests"], *second["digests"]}) == 1
    detail = f"{2 * len(first['digests'])} gradients in two processes are {'the same' if same else 'not the same'}"
    if _platform(scratch) == "gpu":
        free = _call("gradient", scratch, {"XLA_FLAGS": f"{process.DETERMINISTIC}=false"})
        detail += (
            f"; that takes {first['seconds'] / free['seconds']:.2f} times as long as {process.DETERMINISTIC}=false"
        )
    cure = f"take {process.DETERMINISTIC} out of XLA_FLAGS; if it is not there, resumes on this device are not exact"
    return {"repeatable bits": judge(same, detail, cure)}


def resume(scratch: Path) -> Findings:
    """Kills a job once it has a checkpoint, resumes it, and compares its weights with an unbroken job's."""
    job = [*subjects.tiny_job(scratch), f"steps={STEPS}", "checkpoint.every=2", "--out"]
    unbroken = child.json_of([*job, str(scratch / "unbroken")])
    run = files.path(scratch / "killed")
    with subprocess.Popen([*job, str(run)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as victim:
        while victim.poll() is None and not manifest.saved_steps(run):
            time.sleep(0.005)
        victim.kill()
    saved = max(manifest.saved_steps(run), default=0)
    if not 0 < saved < STEPS:
        raise JobError(f"the job ended at step {saved} before it could be killed")
    same = child.json_of([*job, str(run)])["weights_digest"] == unbroken["weights_digest"]
    detail = f"killed after step {saved} of {STEPS}; the last weights are {'the same' if same else 'not the same'}"
    return {"kill and resume": judge(same, detail, "see that nothing in XLA_FLAGS turns determinism off")}


def update(scratch: Path) -> Findings:
    """Times GRPO updates, and compares the memory that they take with `egolap plan`'s."""
    name = "bench-small" if _platform(scratch) == "cpu" else "two-layers"
    result = child.json_of([*child.EGOLAP, "bench", name, "--updates", "2", "--json"])
    planned, used = result["planned_gib"], result["peak_device_gib"]
    allowed = PLAN_ERROR * planned + (PROCESS_GIB if _platform(scratch) == "cpu" else 0)
    speed = f"{result['seconds_per_update']:.3g} s, at {result['share_of_matmul_rate']:.0%} of the matmul rate"
    cure = f"allow {used / planned:.1f} times what `egolap plan` says, and report this table"
    return {
        "update": Finding("ok", f"`egolap bench {name}`: {speed}"),
        "plan": judge(used <= allowed, f"planned {planned:.2g} GiB, used {used:.2g}, allowed {allowed:.2g}", cure),
    }


def vllm(scratch: Path) -> Findings:
    """Trains for two steps on vLLM's samples. The job itself compares vLLM's log-probs with the learner's."""
    if not importlib.util.find_spec("vllm"):
        return {"vllm": Finding("skipped", "it is not installed")}
    if _platform(scratch) != "gpu":
        return {"vllm": Finding("skipped", "it needs a GPU")}
    settings = ["steps=2", "sampling.backend=vllm", "sampling.cache_gib=0.5"]
    child.json_of([*subjects.tiny_job(scratch), *settings, "--out", str(scratch / "vllm")])
    return {"vllm": Finding("ok", "it starts beside JAX, and its log-probs are the learner's")}


def gradient(scratch: Path) -> dict[str, Any]:
    """Computes one bfloat16 gradient three times. Returns its digests, and the least time."""
    compute = parity.probe(*subjects.narrow(scratch), "bfloat16", RoleConfig())
    digests, times = [], []
    for _ in range(3):
        start = time.perf_counter()
        gradients, _ = jax.block_until_ready(compute())
        times.append(time.perf_counter() - start)
        digests.append(wire.digest(gradients))
    return {"digests": digests, "seconds": min(times)}


def _platform(scratch: Path) -> str:
    return (scratch / "platform").read_text()


def _call(name: str, scratch: Path, environment: dict[str, str]) -> dict[str, Any]:
    return child.json_of([sys.executable, "-m", "egolap.doctor.checks", name, str(scratch)], environment)


if __name__ == "__main__":
    try:
        print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2])), default=dataclasses.asdict))
    except Exception as error:  # as one line, since JAX puts notes of its own after a traceback
        sys.exit(" ".join(str(error).split()) or type(error).__name__)
