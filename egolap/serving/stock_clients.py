"""The conventions of openpi's and LAP's own robot clients, which only an imported model of the same robot shares."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from egolap.data.embodiments import Embodiment
from egolap.errors import UserError
from egolap.policy import Policy

State = Float[np.ndarray, " state"]
Chunk = Float[np.ndarray, "steps action"]


class StockClient(NamedTuple):
    """What a client sends, and what it expects."""

    title: str
    asset: str  # openpi's name for its robot's statistics
    state_size: int
    action_size: int


DROID = StockClient("openpi's DROID client", "droid", 8, 8)
LIBERO = StockClient("openpi's LIBERO client", "libero", 8, 7)
ALOHA = StockClient("openpi's ALOHA client", "trossen", 14, 14)
LAP = StockClient("LAP's client", "", 10, 7)

# ALOHA: for each arm, six joints and a gripper. The constants are those of the Interbotix arms that π0 was trained on.
ALOHA_RESET_POSE = [0, -1.5, 1.5, 0, 0, 0]
ALOHA_SIGNS = np.tile([1, -1, -1, 1, 1, 1, 1], 2)
ALOHA_GRIPPERS = np.arange(14) % 7 == 6
FINGER_M = (0.01844, 0.058)  # closed and open, which the client reports as 0 and 1
HORN_M, LINK_M = 0.022, 0.036  # of the linkage from the gripper's servo to a finger
MODEL_SERVO_RAD = (0.5476, 1.6296)  # the model's 0 and 1
CLIENT_SERVO_RAD = (-0.6213, 1.491)  # the 0 and 1 of the client's commands


def recognise(values: Mapping[str, Any], state: State) -> StockClient | None:
    """Tells by a message's keys which stock client sent it, if any."""
    if "euler" in values or "cartesian_position" in values:
        return LAP
    if "joint_position" in values and "state" not in values:
        return DROID
    if isinstance(values.get("images"), dict):
        return ALOHA
    return LIBERO if "image" in values and state.shape == (LIBERO.state_size,) else None


def choose_robot(client: StockClient, policy: Policy, name: str | None) -> str | None:
    """Returns the name of the robot that shares a client's conventions. If none does, the client is refused."""
    robots = {key: robot for key, robot in policy.robots.items() if name in (None, key)}
    fitting = [key for key, robot in robots.items() if _shares_conventions(client, policy, key, robot)]
    if client.asset in fitting:
        return client.asset
    if len(fitting) == 1:
        return fitting[0]
    if fitting or not robots:
        return name  # the policy says what to choose from
    raise UserError(
        f"{client.title} has other axes, units or rates than this checkpoint's {', '.join(robots)}, and would move "
        "the robot wrongly; serve an imported model of its robot, or use egolap.client"
    )


def aloha_state(sent: State) -> State:
    """Converts the ALOHA client's state to the model's, in which a gripper is its servo's angle."""
    if sent.shape != ALOHA_SIGNS.shape:
        raise UserError(f"{ALOHA.title} sends a state of {ALOHA.state_size} numbers")
    finger = FINGER_M[0] + sent[ALOHA_GRIPPERS] * (FINGER_M[1] - FINGER_M[0])
    sine = (HORN_M**2 + finger**2 - LINK_M**2) / (2 * HORN_M * finger)  # by the law of cosines
    state = ALOHA_SIGNS * sent
    state[ALOHA_GRIPPERS] = _fraction(np.arcsin(sine.clip(-1, 1)), MODEL_SERVO_RAD)
    return state


def aloha_actions(state: State, chunk: Chunk) -> Chunk:
    """Converts the model's chunk, inferred from the model's `state`, to the ALOHA client's commands."""
    grippers = _fraction(chunk + MODEL_SERVO_RAD[0], CLIENT_SERVO_RAD)
    return np.where(ALOHA_GRIPPERS, grippers, ALOHA_SIGNS * (state + chunk))  # its joints are offsets


def _shares_conventions(client: StockClient, policy: Policy, name: str, robot: Embodiment) -> bool:
    if robot.native or policy.metadata.pretrained != (client == LAP):
        return False
    if client == LAP:
        return True
    if name in {DROID.asset, LIBERO.asset, ALOHA.asset} - {client.asset}:
        return False
    # Fine-tuned models of many robots are served under LIBERO's keys, with actions of their own.
    return robot.state_size == client.state_size and (client == LIBERO or robot.action_size == client.action_size)


def _fraction(values: np.ndarray, ends: tuple[float, float]) -> np.ndarray:
    return (values - ends[0]) / (ends[1] - ends[0])
