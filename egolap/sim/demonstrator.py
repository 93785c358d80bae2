"""A scripted demonstrator. It acts on the present state alone, so it recovers from wherever it finds itself."""

import numpy as np
from jaxtyping import Float

from egolap.sim.scene import ARMS
from egolap.sim.tabletop import HOME, Tabletop, as_state

Tool = Float[np.ndarray, " 5"]  # position, yaw and opening
STRIDE, TURN = 0.022, 0.08  # the most in one step: metres and radians
GAIN = 0.55  # of the way that is left, in one step
HOVER, CARRY = 0.1, 0.07  # metres above a thing, and above where it belongs
CLOSING = 0.17  # of the opening, in one step


def act(world: Tabletop) -> tuple[Float[np.ndarray, " 20"], str]:
    """An action, and the reason for it, written from the simulator's state."""
    arms = world.arms
    targets = np.stack([_withdraw(tool, home) for tool, home in zip(arms, HOME, strict=True)])
    if (index := _next(world)) is None:
        return as_state(targets), "everything is placed, so the grippers withdraw"
    side = world.sides[index]
    targets[side], why = (_carry if world.holds(side, index) else _grasp)(world, index, arms[side])
    return as_state(targets), why.format(**_names(world, index))


def subtask(world: Tabletop) -> str:
    if (index := _next(world)) is None:
        return "withdraw"
    if not world.holds(world.sides[index], index):
        return "grasp {thing}".format(**_names(world, index))
    words = "lift {thing}" if world.task.goals[index] is None else "carry {thing} to {place}"
    return words.format(**_names(world, index))


def _next(world: Tabletop) -> int | None:
    """The first thing that is not yet where it belongs."""
    return next((i for i, goal in enumerate(world.task.goals) if goal is None or world.stage(i) < 1), None)


def _names(world: Tabletop, index: int) -> dict[str, str]:
    goal, arm = world.task.goals[index], ARMS[world.sides[index]]
    place = goal if isinstance(goal, str) else "pile"
    return {"hand": f"the {arm} gripper", "thing": f"the {world.task.things[index]}", "place": f"the {place}"}


def _grasp(world: Tabletop, index: int, tool: Tool) -> tuple[Tool, str]:
    thing, boxy = world.things[index], world.task.things[index] not in ("can", "ball")
    level, away = max(thing[2], 0.016), np.linalg.norm(thing[:2] - tool[:2])
    yaw = (thing[3] + np.pi / 4) % (np.pi / 2) - np.pi / 4 if boxy else 0
    if tool[4] < 0.5:
        return _toward(tool, [*tool[:2], tool[2] + 0.02], tool[3], 1), "{hand} has closed on nothing, so it opens again"
    # The way down is a funnel. From outside it, the fingers rise before they cross.
    height = min(HOVER, 2.5 * max(away - 0.01, 0))
    across = np.clip((tool[2] - level) / 0.05, 0, 1) ** 2 if away > 0.03 else 1
    goal = np.append(tool[:2] + across * (thing[:2] - tool[:2]), level + height)
    if away < 0.012 and tool[2] - level < 0.012:
        return _toward(tool, goal, yaw, tool[4] - CLOSING), "{thing} is between the fingers, so {hand} closes"
    why = (
        "{hand} is open above {thing}, so it descends"
        if away < 0.04
        else "{hand} is away from {thing}, so it moves over it"
    )
    return _toward(tool, goal, yaw, 1), why


def _carry(world: Tabletop, index: int, tool: Tool) -> tuple[Tool, str]:
    thing, rest = world.things[index, :3], world.rest(index)
    lifted = thing[2] - world.halves[index, 2]
    rise = 0.01 + max(lifted, 0)  # gently at first
    if rest is None:
        return _toward(tool, [*tool[:2], min(0.2, tool[2] + rise)], tool[3], 0), "{hand} holds {thing}, so it lifts it"
    shared = world.task.goals.count(world.task.goals[index]) > 1  # then each takes its own end of the place
    offset = rest[0] + [shared * (0.05 * index - 0.025), 0, 0.008] - thing
    away = np.linalg.norm(offset[:2])
    if away < 0.015 and offset[2] > -0.012:
        return np.append(tool[:4], 1), "{thing} is just above {place}, so {hand} opens"
    across = np.clip(lifted / 0.05, 0, 1) if away > 0.08 else 1
    goal = tool[:3] + np.append(across * offset[:2], min(rise, offset[2] + min(CARRY, 1.5 * max(away - 0.01, 0))))
    side = "left" if offset[1] > 0 else "right"
    why = (
        "{thing} is over {place}, so {hand} lowers it"
        if away < 0.05
        else f"{{place}} is to the {side}, so {{hand}} carries {{thing}} there"
    )
    return _toward(tool, goal, 0, 0), why


def _withdraw(tool: Tool, home: Float[np.ndarray, " 3"]) -> Tool:
    """Upward first. An arm that is near its home stays where it is."""
    if np.abs(tool[:3] - home).max() < 0.04:
        return np.append(tool[:4], 1)
    across = np.clip((tool[2] - 0.07) / 0.04, 0, 1)
    return _toward(tool, np.append(tool[:2] + across * (home[:2] - tool[:2]), home[2]), 0, 1)


def _toward(tool: Tool, position: Float[np.ndarray, " 3"] | list[float], yaw: float, opening: float) -> Tool:
    step = GAIN * (np.asarray(position) - tool[:3])
    step *= STRIDE / max(STRIDE, float(np.linalg.norm(step)))
    return np.array([*(tool[:3] + step), tool[3] + np.clip(GAIN * (yaw - tool[3]), -TURN, TURN), opening])
