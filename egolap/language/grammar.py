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
    """A component of a motion: its column in a `Motion`, and the words for each sign."""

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
SYNONYMS = {"move backward": "move back", "tilt backward": "tilt back"}  # parsed, but never written

_LEFT, _RIGHT = (label.lower().removesuffix(":") for label in ARM_LABELS)
_UNCHANGED = -1.0  # stands for the gripper's present state
_GRIPPER_VALUES = {CLOSE: 0.0, OPEN: 1.0, MAINTAIN: _UNCHANGED}
_MOTION_PHRASE = re.compile(r"(?P<direction>\w+ \w+) (?P<magnitude>[0-9]{1,6}(\.[0-9]{1,6})?) (?P<unit>\w+)")

# One row an arm: x, y, z in cm; roll, pitch, yaw in degrees; the gripper, 1 for open.
Motion = Float[np.ndarray, "A 7"]
# Whether each gripper is open now. None where that is unknown.
Grippers = Sequence[bool | None]


class Invalid(enum.StrEnum):
    """Why a completion is not a language action. Of several faults, the first in this list is reported."""

    UNFINISHED = "unfinished"
    NO_MARKER = "no action marker"
    ARMS = "wrong arms"
    PHRASE = "unknown phrase"
    REPEAT = "repeated axis"
    NO_GRIPPER = "no gripper phrase"
    UNKNOWN_GRIPPER = "gripper state unknown"


def write(motion: Motion, grippers: Grippers, conventions: Conventions) -> str:
    """Writes a motion as a language action (Eq. 4). Magnitudes are rounded half to even, and zeros are left out."""
    clauses = [_write_clause(arm, now, conventions) for arm, now in zip(motion.tolist(), grippers, strict=True)]
    if len(clauses) == 1:
        return clauses[0]
    return ". ".join(f"{label} {clause}" for label, clause in zip(ARM_LABELS, clauses, strict=True))


def grid_step(axis: Axis, conventions: Conventions) -> float:
    """Returns the step to which the writer rounds an axis."""
    return conventions.translation_step_cm if axis.unit == "cm" else conventions.rotation_step_deg


def write_magnitude(magnitude: float) -> str:
    """Writes a number with at most six decimals, and no trailing zeros."""
    return f"{magnitude:.6f}".rstrip("0").rstrip(".")


def _write_clause(arm: list[float], open_now: bool | None, conventions: Conventions) -> str:
    phrases = []
    for axis in AXES:
        step = grid_step(axis, conventions)
        amount = round(arm[axis.column] / step) * step
        if amount:
            direction = axis.positive if amount > 0 else axis.negative
            phrases.append(f"{direction} {write_magnitude(abs(amount))} {axis.unit}")
    opens = arm[GRIPPER] >= 0.5
    if conventions.maintain_gripper and opens == open_now:
        phrases.append(MAINTAIN)
    else:
        phrases.append(OPEN if opens else CLOSE)
    return ", ".join(phrases)


def parse(text: str, grippers: Grippers) -> list[list[float]] | Invalid:
    """Parses a language action into the rows of a `Motion`, one for each entry of `grippers`, or says why it cannot.

        action = clause | label clause "." label clause       (the two labels in either order)
        clause = phrase ("," phrase)*                         (each axis at most once, and the gripper exactly once)
        phrase = direction magnitude unit | gripper phrase

    Letter case, extra white space and one final period are ignored.
    """
    clauses = _split_arms(text.rstrip().removesuffix("."), len(grippers))
    if clauses is None:
        return Invalid.ARMS
    rows, faults = [], []
    for clause, open_now in zip(clauses, grippers, strict=True):
        result = _parse_clause(clause, open_now)
        if isinstance(result, Invalid):
            faults.append(result)
        else:
            rows.append(result)
    if faults:
        return min(faults, key=list(Invalid).index)
    return rows


def parse_all(texts: Sequence[str], grippers: Grippers) -> tuple[Float[np.ndarray, "G A 7"], list[Invalid | None]]:
    """Parses a group of texts, and returns their motions and faults. An invalid text's motion is NaN."""
    motions = np.full((len(texts), len(grippers), GRIPPER + 1), np.nan)
    faults: list[Invalid | None] = [None] * len(texts)
    for index, text in enumerate(texts):
        result = parse(text, grippers)
        if isinstance(result, Invalid):
            faults[index] = result
        else:
            motions[index] = result
    return motions, faults


def count_arms(text: str) -> int:
    """Counts the arms of a valid language action. Only one for two arms has labels."""
    return 2 if ":" in text else 1


def _split_arms(text: str, arms: int) -> list[str] | None:
    """Returns each arm's clause, the left arm's first, or None if the text is not for so many arms."""
    parts = text.split(":")
    if arms == 1 and len(parts) == 1:
        return parts
    if arms != 2 or len(parts) != 3:
        return None
    first_label, middle, second_clause = parts
    first_clause, period, second_label = middle.rpartition(".")
    if not period:
        return None
    labels = _normalise(first_label), _normalise(second_label)
    if labels == (_LEFT, _RIGHT):
        return [first_clause, second_clause]
    if labels == (_RIGHT, _LEFT):
        return [second_clause, first_clause]
    return None


def _parse_clause(clause: str, open_now: bool | None) -> list[float] | Invalid:
    """Returns one arm's row of a `Motion`, or the clause's first fault in the order of `Invalid`."""
    phrases = clause.split(",")
    row = [0.0] * (GRIPPER + 1)
    seen = set()
    for phrase in phrases:
        meaning = _parse_phrase(phrase)
        if meaning is None:
            return Invalid.PHRASE
        column, value = meaning
        row[column] = value
        seen.add(column)
    if len(seen) < len(phrases):
        return Invalid.REPEAT
    if GRIPPER not in seen:
        return Invalid.NO_GRIPPER
    if row[GRIPPER] == _UNCHANGED:
        if open_now is None:
            return Invalid.UNKNOWN_GRIPPER
        row[GRIPPER] = float(open_now)
    return row


@functools.lru_cache(maxsize=8192)  # a policy says few distinct phrases
def _parse_phrase(phrase: str) -> tuple[int, float] | None:
    """Returns the column of a `Motion` that a phrase sets, and its value, or None if it is no phrase."""
    phrase = _normalise(phrase)
    if phrase in _GRIPPER_VALUES:
        return GRIPPER, _GRIPPER_VALUES[phrase]
    match = _MOTION_PHRASE.fullmatch(phrase)
    if match is None:
        return None
    direction = SYNONYMS.get(match["direction"], match["direction"])
    magnitude = float(match["magnitude"])
    for axis in AXES:
        if (direction, match["unit"]) == (axis.positive, axis.unit):
            return axis.column, magnitude
        if (direction, match["unit"]) == (axis.negative, axis.unit):
            return axis.column, 0.0 - magnitude  # a plain minus would give -0.0
    return None


@functools.lru_cache(maxsize=256)
def _normalise(text: str) -> str:
    """Lowers the case and collapses white space. Text beyond ASCII becomes empty, as some of it lowers into ASCII."""
    text = " ".join(text.split())
    return text.lower() if text.isascii() else ""
