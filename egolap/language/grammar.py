"""The language-action grammar. One table drives the writer and the strict parser."""

import enum
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from egolap.config.model import Conventions


class Axis(NamedTuple):
    column: int
    positive: str
    negative: str
    unit: str


AXES = (  # in the order written
    Axis(0, "move forward", "move back", "cm"),
    Axis(2, "move up", "move down", "cm"),
    Axis(1, "move left", "move right", "cm"),
    Axis(3, "tilt left", "tilt right", "degrees"),
    Axis(4, "tilt back", "tilt forward", "degrees"),
    Axis(5, "rotate counterclockwise", "rotate clockwise", "degrees"),
)
GRIPPER = 6
CLOSE, OPEN, MAINTAIN = GRIPPER_PHRASES = ("close gripper", "open gripper", "maintain gripper")
ARM_LABELS = ("Left arm:", "Right arm:")

# One row an arm: x, y, z in cm; roll, pitch, yaw in degrees; the gripper, 1 for open.
Motion = Float[np.ndarray, "A 7"]
# Whether each gripper is open now. None where that is unknown.
Grippers = Sequence[bool | None]


class Invalid(enum.StrEnum):
    """Why a completion is not a language action."""

    UNFINISHED = "unfinished"
    NO_MARKER = "no action marker"
    ARMS = "wrong arms"
    PHRASE = "unknown phrase"
    REPEAT = "repeated axis"
    NO_GRIPPER = "no gripper phrase"
    UNKNOWN_GRIPPER = "gripper state unknown"


def write(motion: Motion, grippers: Grippers, conventions: Conventions) -> str:
    """Eq. 4. Magnitudes are rounded half to even, and zeros are left out."""
    clauses = [_write_clause(arm, now, conventions) for arm, now in zip(motion.tolist(), grippers, strict=True)]
    if len(clauses) == 1:
        return clauses[0]
    return ". ".join(f"{label} {clause}" for label, clause in zip(ARM_LABELS, clauses, strict=True))


def _write_clause(arm: list[float], open_now: bool | None, conventions: Conventions) -> str:
    phrases = []
    for axis in AXES:
        step = conventions.translation_step_cm if axis.unit == "cm" else conventions.rotation_step_deg
        if amount := round(arm[axis.column] / step) * step:
            magnitude = f"{abs(amount):.6f}".rstrip("0").rstrip(".")
            phrases.append(f"{axis.positive if amount > 0 else axis.negative} {magnitude} {axis.unit}")
    opens = arm[GRIPPER] >= 0.5
    phrases.append(MAINTAIN if conventions.maintain_gripper and opens == open_now else OPEN if opens else CLOSE)
    return ", ".join(phrases)


_DIRECTIONS = {(axis.positive, axis.unit): (axis.column, 1.0) for axis in AXES}
_DIRECTIONS |= {(axis.negative, axis.unit): (axis.column, -1.0) for axis in AXES}
_DIRECTIONS["move backward", "cm"] = _DIRECTIONS["move back", "cm"]
_PHRASE = re.compile(r"(\w+ \w+) ([0-9]{1,6}(?:\.[0-9]{1,6})?) (\w+)")
_TWO_ARMS = re.compile(r"(left|right) arm ?:([^:]*)\. ?(left|right) arm ?:([^:]*)")
_KEEP = -1.0
_LONGEST = 512  # characters; twice the longest valid two-arm clause


def parse(text: str, grippers: Grippers) -> list[list[float]] | Invalid:
    """The rows of a `Motion`, one for each entry of `grippers`, or why the text is invalid."""
    text = " ".join(text.split()).removesuffix(".")
    if len(text) > 2 * _LONGEST or not text.isascii():
        return Invalid.PHRASE
    clauses = _clauses(text.lower(), len(grippers))
    if clauses is None:
        return Invalid.ARMS
    arms = []
    for clause, open_now in zip(clauses, grippers, strict=True):
        arm = _parse_clause(clause, open_now)
        if isinstance(arm, Invalid):
            return arm
        arms.append(arm)
    return arms


def count_arms(text: str) -> int:
    return 2 if ":" in text else 1


def _clauses(text: str, arms: int) -> list[str] | None:
    if count_arms(text) != arms:
        return None
    if arms == 1:
        return [text]
    match = _TWO_ARMS.fullmatch(text)
    if not match or match[1] == match[3]:
        return None
    return [match[2], match[4]] if match[1] == "left" else [match[4], match[2]]


def _parse_clause(clause: str, open_now: bool | None) -> list[float] | Invalid:
    values: dict[int, float] = {}
    for phrase in clause.split(","):
        meaning = _parse_phrase(phrase)
        if meaning is None:
            return Invalid.PHRASE
        if meaning[0] in values:
            return Invalid.REPEAT
        values[meaning[0]] = meaning[1]
    if GRIPPER not in values:
        return Invalid.NO_GRIPPER
    if values[GRIPPER] == _KEEP:
        if open_now is None:
            return Invalid.UNKNOWN_GRIPPER
        values[GRIPPER] = float(open_now)
    return [values.get(column, 0.0) for column in range(GRIPPER + 1)]


@functools.lru_cache(maxsize=8192)  # a policy says few distinct phrases
def _parse_phrase(phrase: str) -> tuple[int, float] | None:
    phrase = phrase.strip()
    if phrase in GRIPPER_PHRASES:
        return GRIPPER, {CLOSE: 0.0, OPEN: 1.0, MAINTAIN: _KEEP}[phrase]
    match = _PHRASE.fullmatch(phrase)
    if not match or (match[1], match[3]) not in _DIRECTIONS:
        return None
    column, sign = _DIRECTIONS[match[1], match[3]]
    return column, sign * float(match[2])
