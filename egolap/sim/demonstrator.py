"""A scripted demonstrator. It acts on the present state alone, so it recovers from wherever it finds itself."""

import numpy as np
from jaxtyping import Float

from egolap.sim.scene import ARMS
from egolap.sim.tabletop import HOME, Destination, Tabletop, as_state

Tool = Float[np.ndarray, " 5"]  # position, yaw and opening
MAX_STEP_M, MAX_STEP_RAD = 0.022, 0.08
GAIN = 0.55  # the fraction of the remaining way that one step covers
HOVER_M, CARRY_M = 0.1, 0.07  # above a thing, and above its destination
OPEN, CLOSED = 1, 0
CLOSING_STEP = 0.17  # of the opening


def act(env: Tabletop) -> tuple[Float[np.ndarray, " 20"], str]:
    """Chooses the next action, and writes its rationale from the simulator's state.

    The arm that is nearer to the next thing works, and the other withdraws.
    """
    arms = env.arms
    targets = np.stack([_withdraw(tool, home) for tool, home in zip(arms, HOME, strict=True)])
    index = _next_thing(env)
    if index is None:
        return as_state(targets), "everything is placed, so the grippers withdraw"
    arm = env.nearer_arms[index]
    if not env.holds(arm, index):
        targets[arm], rationale = _grasp(env, index, arms[arm])
    elif destination := env.destination(index):
        targets[arm], rationale = _carry(env, index, arms[arm], destination)
    else:
        targets[arm], rationale = _lift(env, index, arms[arm])
    return as_state(targets), rationale.format(**_phrases(env, index))


def subtask(env: Tabletop) -> str:
    """Names the part of the task that is under way, such as "carry the block to the plate"."""
    index = _next_thing(env)
    if index is None:
        return "withdraw"
    if not env.holds(env.nearer_arms[index], index):
        template = "grasp {thing}"
    elif env.task.goals[index] is None:
        template = "lift {thing}"
    else:
        template = "carry {thing} to {place}"
    return template.format(**_phrases(env, index))


def _next_thing(env: Tabletop) -> int | None:
    """Finds the first thing that is not yet at its goal. One that is to be lifted must be held to the end."""
    for index, goal in enumerate(env.task.goals):
        if goal is None or env.stage(index) < 1:
            return index
    return None


def _phrases(env: Tabletop, index: int) -> dict[str, str]:
    """Gives the words for {hand}, {thing} and {place} in a rationale or a subtask."""
    goal = env.task.goals[index]
    arm = ARMS[env.nearer_arms[index]]
    place = goal if isinstance(goal, str) else "pile"
    return {"hand": f"the {arm} gripper", "thing": f"the {env.task.things[index]}", "place": f"the {place}"}


def _grasp(env: Tabletop, index: int, tool: Tool) -> tuple[Tool, str]:
    """Moves over a thing, descends, and closes on it."""
    if tool[4] < 0.5:
        above = [*tool[:2], tool[2] + 0.02]
        return _step_toward(tool, above, tool[3], OPEN), "{hand} has closed on nothing, so it opens again"

    thing = env.things[index]
    is_round = env.task.things[index] in ("can", "ball")
    yaw = 0 if is_round else (thing[3] + np.pi / 4) % (np.pi / 2) - np.pi / 4  # square to the nearest face
    grasp_z = max(thing[2], 0.016)
    height = tool[2] - grasp_z
    distance = np.linalg.norm(thing[:2] - tool[:2])
    # The way down is a funnel. From outside it, the fingers rise before they cross.
    funnel_height = min(HOVER_M, 2.5 * max(distance - 0.01, 0))
    sideways = np.clip(height / 0.05, 0, 1) ** 2 if distance > 0.03 else 1
    goal = np.append(tool[:2] + sideways * (thing[:2] - tool[:2]), grasp_z + funnel_height)

    if distance < 0.012 and height < 0.012:
        opening, rationale = tool[4] - CLOSING_STEP, "{thing} is between the fingers, so {hand} closes"
    elif distance < 0.04:
        opening, rationale = OPEN, "{hand} is open above {thing}, so it descends"
    else:
        opening, rationale = OPEN, "{hand} is away from {thing}, so it moves over it"
    return _step_toward(tool, goal, yaw, opening), rationale


def _lift(env: Tabletop, index: int, tool: Tool) -> tuple[Tool, str]:
    """Raises a held thing straight up."""
    goal = [*tool[:2], min(0.2, tool[2] + _max_rise(env, index))]
    return _step_toward(tool, goal, tool[3], CLOSED), "{hand} holds {thing}, so it lifts it"


def _carry(env: Tabletop, index: int, tool: Tool, destination: Destination) -> tuple[Tool, str]:
    """Takes a held thing over its destination, lowers it, and lets go."""
    shares_place = env.task.goals.count(env.task.goals[index]) > 1
    along = 0.05 * index - 0.025 if shares_place else 0  # each takes its own end of the place
    release_position = destination.position + np.array([along, 0, 0.008])
    offset = release_position - env.things[index, :3]
    distance = np.linalg.norm(offset[:2])
    if distance < 0.015 and offset[2] > -0.012:
        return np.append(tool[:4], OPEN), "{thing} is just above {place}, so {hand} opens"

    # As in grasping, the thing rises before it crosses, and comes down a funnel.
    funnel_height = min(CARRY_M, 1.5 * max(distance - 0.01, 0))
    sideways = np.clip(_clearance(env, index) / 0.05, 0, 1) if distance > 0.08 else 1
    rise = min(_max_rise(env, index), offset[2] + funnel_height)
    goal = tool[:3] + np.append(sideways * offset[:2], rise)

    if distance < 0.05:
        rationale = "{thing} is over {place}, so {hand} lowers it"
    elif offset[1] > 0:
        rationale = "{place} is to the left, so {hand} carries {thing} there"
    else:
        rationale = "{place} is to the right, so {hand} carries {thing} there"
    return _step_toward(tool, goal, 0, CLOSED), rationale


def _clearance(env: Tabletop, index: int) -> float:
    """Measures the gap between a thing and the table."""
    return env.things[index, 2] - env.half_sizes[index, 2]


def _max_rise(env: Tabletop, index: int) -> float:
    """Limits how far above itself a held thing is aimed, so that it leaves the table gently."""
    return 0.01 + max(_clearance(env, index), 0)


def _withdraw(tool: Tool, home: Float[np.ndarray, " 3"]) -> Tool:
    """Opens an idle arm and takes it home, upward first. One that is near its home stays where it is."""
    if np.abs(tool[:3] - home).max() < 0.04:
        return np.append(tool[:4], OPEN)
    sideways = np.clip((tool[2] - 0.07) / 0.04, 0, 1)
    goal = np.append(tool[:2] + sideways * (home[:2] - tool[:2]), home[2])
    return _step_toward(tool, goal, 0, OPEN)


def _step_toward(tool: Tool, position: Float[np.ndarray, " 3"] | list[float], yaw: float, opening: float) -> Tool:
    """Takes one step of a proportional controller, within the limits on speed."""
    step = GAIN * (np.asarray(position) - tool[:3])
    step *= MAX_STEP_M / max(MAX_STEP_M, float(np.linalg.norm(step)))
    turn = np.clip(GAIN * (yaw - tool[3]), -MAX_STEP_RAD, MAX_STEP_RAD)
    return np.array([*(tool[:3] + step), tool[3] + turn, opening])
