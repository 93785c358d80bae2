"""Benchmarks of the interfaces that users call, through the real code."""

import pkgutil
from collections.abc import Sequence
from typing import Any

from egolap import child
from egolap.errors import UserError

UPDATES = (
    "bench-small",
    "bench-paper",
    "two-layers",
    "bench-smolvlm",
    "group-8",
    "group-256",
    "one-camera",
    "reasoning",
    "ragged",
)
OTHERS = {
    "trained": "trained:measure",
    "pretrain": "pretraining:measure",
    "sampling": "roles:sampling",
    "reward": "roles:reward",
    "sync": "roles:weight_sync",
    "checkpoint": "roles:checkpoint",
    "publish": "paper_size:publishing",
    "save": "paper_size:saving",
    "policy": "policy:measure",
    "prepare": "data:preparing",
    "loader": "data:loading",
    "startup": "startup:measure",
    "fleet": "fleet:measure",
    "rl": "task_rl:measure",
    "report": "report:measure",
}
# They need a GPU, a download, your recordings, or much memory.
NOT_IN_ALL = ("bench-paper", "two-layers", "bench-smolvlm", "trained", "prepare", "publish", "save")


def run(name: str, repeats: int, overrides: Sequence[str]) -> dict[str, Any]:
    """Runs one benchmark by name, or `all` of them, and returns the measurements."""
    if name == "all":
        return {each: _in_subprocess(each, repeats) for each in (*UPDATES, *OTHERS) if each not in NOT_IN_ALL}
    if name in UPDATES:
        return pkgutil.resolve_name(f"{__name__}.update:measure")(name, repeats, overrides)
    if name not in OTHERS:
        raise UserError(f"no benchmark '{name}'; there are {', '.join([*UPDATES, *OTHERS])} and all")
    return pkgutil.resolve_name(f"{__name__}.{OTHERS[name]}")(repeats, overrides)


def _in_subprocess(name: str, repeats: int) -> dict[str, Any]:
    """Runs a benchmark in a process of its own, so that its peak memory is its own."""
    return child.json_of([*child.EGOLAP, "bench", name, "--updates", str(repeats), "--json"])
