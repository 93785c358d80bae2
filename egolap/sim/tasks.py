"""The suite: what is on the table in each task, and what must end up where."""

from typing import NamedTuple

from egolap.benchmarks import catalogue
from egolap.errors import UserError
from egolap.sim import looks


class Shape(NamedTuple):
    """The geometry of a thing, which the arms move, or of a place, on which things are put."""

    kind: str  # MuJoCo's geom type
    half_size: tuple[float, float, float]  # in metres
    colour: str = "1 1 1"  # of a place; things are painted at each reset
    rim: float = 0.0  # the height of a wall around it


THINGS = {
    "block": Shape("box", (0.02, 0.02, 0.02)),
    "can": Shape("cylinder", (0.02, 0.02, 0.028)),
    "ball": Shape("sphere", (0.021, 0.021, 0.021)),
    "sponge": Shape("box", (0.035, 0.019, 0.015)),
    "towel": Shape("box", (0.04, 0.021, 0.014)),  # folded, and rigid: cloth is too slow on a CPU
}
PLACES = {
    "plate": Shape("cylinder", (0.065, 0.065, 0.003)),
    "tray": Shape("box", (0.065, 0.065, 0.003), "0.85 0.75 0.95", rim=0.018),
    "stand": Shape("box", (0.06, 0.06, 0.015), "0.95 0.9 0.55"),
    "mat": Shape("box", (0.065, 0.065, 0.002), "0.6 0.9 0.9"),
}
COLOURS = {"red": (0.9, 0.1, 0.1), "green": (0.1, 0.8, 0.2), "blue": (0.15, 0.3, 0.95)}


class Task(NamedTuple):
    """What is on the table, the instruction, and a goal for each thing that is not a distractor."""

    family: str
    instruction: str  # `{0}` is the first thing's colour, and `{1}` the second's
    things: tuple[str, ...]
    goals: tuple[str | int | None, ...]  # for the first things, in turn: a place, an earlier thing, or None to lift it

    @property
    def place(self) -> str | None:
        """The task's place, if it has one."""
        return next((goal for goal in self.goals if isinstance(goal, str)), None)

    @property
    def max_steps(self) -> int:
        """The time limit: about three times what the demonstrator takes."""
        return sum(70 if goal is None else 110 for goal in self.goals)


TASKS = {
    "pick-block": Task("pick", "pick up the {0} block", ("block",), (None,)),
    "pick-can": Task("pick", "pick up the {0} can", ("can",), (None,)),
    "pick-ball": Task("pick", "pick up the {0} ball", ("ball",), (None,)),
    "block-on-plate": Task("place", "put the {0} block on the plate", ("block",), ("plate",)),
    "can-on-plate": Task("place", "put the {0} can on the plate", ("can",), ("plate",)),
    "block-in-tray": Task("place", "put the {0} block in the tray", ("block",), ("tray",)),
    "can-in-tray": Task("place", "put the {0} can in the tray", ("can",), ("tray",)),
    "ball-in-tray": Task("place", "put the {0} ball in the tray", ("ball",), ("tray",)),
    "block-on-stand": Task("place", "put the {0} block on the stand", ("block",), ("stand",)),
    "sponge-on-mat": Task("place", "put the {0} sponge on the mat", ("sponge",), ("mat",)),
    "both-in-tray": Task("place", "put the block and the ball in the tray", ("block", "ball"), ("tray", "tray")),
    "pick-by-colour": Task("colour", "pick up the {0} block", ("block",) * 3, (None,)),
    "place-by-colour": Task("colour", "put the {0} block on the plate", ("block",) * 3, ("plate",)),
    "stack-towels": Task("stack", "lay the {0} towel on the mat and the {1} one on top", ("towel",) * 2, ("mat", 0)),
}


def select(names: list[str]) -> list[str]:
    """Expands families and `all` into task names, without repeats.

    A suffix such as `@slate` gives a look, and stays on each task. A name such as `metaworld:mt50` is a
    benchmark's, and any other with a colon or a version is a Gymnasium id.
    """
    chosen = [task for name in names for task in _expand(name)]
    if not chosen:
        raise UserError("no task is named; give at least one")
    return list(dict.fromkeys(chosen))


def split_look(name: str) -> tuple[str, str]:
    """Splits `pick-block@slate` into the task and the look. Without a suffix, the look is the standard one."""
    task, separator, look = name.partition("@")
    return task, look if separator else looks.STANDARD


def is_builtin(name: str) -> bool:
    """Tells whether a name from `select` is one of the suite's tasks, in any look, and not a Gymnasium id."""
    task, _ = split_look(name)
    return task in TASKS


def _expand(name: str) -> list[str]:
    if benchmark := catalogue.benchmark_of(name):
        return catalogue.expand(benchmark, name)
    stem, look = split_look(name)
    found = [each for each, task in TASKS.items() if stem in (each, task.family, "all")]
    if found:
        looks.select(look)  # refuses an unknown look before any work starts
        suffix = "" if look == looks.STANDARD else f"@{look}"
        return [each + suffix for each in found]
    if ":" not in stem and "-v" not in stem:
        raise UserError(
            f"no task '{stem}'; give all, a family, a Gymnasium id, metaworld:mt50, or one of {', '.join(TASKS)}"
        )
    if stem != name:
        raise UserError(f"a Gymnasium id takes no look; give {stem}, or one of the suite's tasks with @{look}")
    return [name]
