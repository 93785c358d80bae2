"""`egolap data simulate`: a set of scripted demonstrations, of the suite's tasks or a benchmark's."""

from collections.abc import Sequence

from egolap import files
from egolap.benchmarks import catalogue
from egolap.config.closed_loop import FIRST_SEEDS
from egolap.data.dataset import SIMULATED_TASKS, Dataset
from egolap.envs import experts
from egolap.errors import UserError
from egolap.sim import tasks

MAX_EPISODES = min(FIRST_SEEDS.values())  # later layouts are kept for evaluation


def simulate(
    episodes: int,
    out: files.PathLike,
    names: Sequence[str] = ("block-on-plate",),
    embodiment: str = "robot",
    processes: bool = False,
) -> Dataset:
    """Writes a set of demonstrations to `out`, in which the named tasks take turns.

    For the suite, `processes` are quicker than threads, but they import the main module again.
    """
    chosen, note = tasks.select(list(names)), SIMULATED_TASKS + " ".join(names)
    if not 0 < episodes <= MAX_EPISODES:
        raise UserError(f"simulate from 1 to {MAX_EPISODES} episodes")
    for name in chosen:
        benchmark = catalogue.benchmark_of(name)
        if not (benchmark.has_experts if benchmark else tasks.is_builtin(name)):
            raise UserError(f"there is no demonstrator for {name}; choose metaworld:mt50, or {', '.join(tasks.TASKS)}")
        if benchmark != catalogue.benchmark_of(chosen[0]):
            raise UserError(f"{chosen[0]} and {name} have different robots; make a set for each")
    if benchmark is None:
        from egolap.sim import demonstrations  # only this needs MuJoCo

        return demonstrations.record(chosen, embodiment, episodes, out, note, processes)
    if embodiment != "robot":
        raise UserError(f"{benchmark.name} has no hands; leave the embodiment out")
    return experts.record(benchmark.name, chosen, episodes, out, note)
