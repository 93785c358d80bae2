"""What is known of a benchmark without importing its simulator."""

from typing import Any, NamedTuple


class Benchmark(NamedTuple):
    """A published set of tasks. A task's full name is `benchmark:task`."""

    name: str
    everything: str  # the name of all its tasks together
    groups: dict[str, list[str]]  # its published average is the plain mean of these
    options: dict[str, dict[str, Any]]  # by task, the arguments of its adapter
    requirements: list[str]
    pythons: str  # the versions for which those have builds
    protocol: dict[str, Any]  # the defaults of `eval --sim`
    excluded: list[str] = []  # what the requirements ask for only to train policies of their own
    has_experts: bool = False
    is_light: bool = False  # whether a process can keep many environments of every task
    shorter_horizon: int = 0  # in steps, if results are also published for a shorter time limit
