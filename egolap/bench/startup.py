"""`egolap bench startup`: light commands, and the time to a first step, cold and on resuming."""

import functools
import json
import os
import subprocess
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from egolap.bench import timing
from egolap.child import EGOLAP
from egolap.errors import JobError
from egolap.runs.folder import RunFolder

GROUP = {"target": "move up 2 cm, open gripper", "completions": ["open gripper", "move up 1 cm, open gripper"]}


def measure(repeats: int, overrides: Iterable[str]) -> dict[str, Any]:
    """Times the light commands, and GRPO's first step in one process and on Ray."""

    def run(*arguments: Any) -> None:
        subprocess.run([*EGOLAP, *map(str, arguments)], capture_output=True, check=True)

    with timing.scratch() as scratch:
        (scratch / "group").write_text(json.dumps(GROUP))
        run("pretrain", "demo", "steps=1", "simulated_episodes=3", "--out", scratch / "sft")
        light = {"help": ["--help"], "score": ["score", f"{scratch}/group"], "status": ["status", f"{scratch}/sft"]}
        results: dict[str, Any] = {
            f"{name}_seconds": timing.seconds(functools.partial(run, *words), repeats) for name, words in light.items()
        }
        for name, actors in {"one_process": 0, "on_ray": 1}.items():
            job = ["grpo", "demo", "--init", str(scratch / "sft"), "--data", str(scratch / "sft/data"), *overrides]
            job += [f"fleet.actors={actors}", "validation.every=0"]
            cold, resumed = (_until_step(job, scratch / name, step) for step in (1, 2))
            results[name] = {"cold_seconds": cold, "resume_seconds": resumed, "ratio": resumed / cold}
    return results


def _until_step(job: list[str], folder: Path, step: int) -> float:
    """Returns the seconds until the job logs `step`. The compilation cache in `folder` starts out empty."""
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")}
    run = RunFolder(folder / "run")
    command = [*EGOLAP, *job, f"steps={step}", "--out", str(run.path)]
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while len(run.rows()) < step:
            if process.poll():
                raise JobError("the job that was being timed failed")
            time.sleep(0.05)
        return time.perf_counter() - start
