"""Finds benchmarks and their tasks by name."""

import difflib
from typing import Any

from egolap.benchmarks.benchmark import Benchmark
from egolap.benchmarks.libero import LIBERO
from egolap.benchmarks.metaworld import METAWORLD
from egolap.errors import UserError

BENCHMARKS = {benchmark.name: benchmark for benchmark in (METAWORLD, LIBERO)}


def benchmark_of(name: str) -> Benchmark | None:
    """The benchmark that a name such as `metaworld:reach` begins with, if any."""
    prefix, colon, _ = name.partition(":")
    return BENCHMARKS.get(prefix) if colon else None


def expand(benchmark: Benchmark, name: str) -> list[str]:
    """Expands the full name of a task, a group or the whole benchmark into the full names of tasks."""
    stem = name.partition(":")[2].lower().replace("_", "-").removesuffix("-v3")  # as the benchmarks spell them
    sets = {benchmark.everything: list(benchmark.options)} | benchmark.groups
    known = sets | {task: [task] for task in benchmark.options}
    if stem not in known:
        closest = difflib.get_close_matches(stem, benchmark.options, n=1, cutoff=0)[0]
        raise UserError(
            f"no task '{name}'; after {benchmark.name}: give {', '.join(sets)}, or a task such as {closest}"
        )
    return [f"{benchmark.name}:{task}" for task in known[stem]]


def environment(benchmark: Benchmark, name: str) -> tuple[str, dict[str, Any]]:
    """A task's Gymnasium id in its benchmark's interpreter, and the options to make it with."""
    return f"egolap_{benchmark.name}:{benchmark.name}-v0", benchmark.options[name.partition(":")[2]]
