"""The language-action grammar. One table drives the writer and the strict parser."""

import enum
import functools
import math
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
_DIRECTIONS["tilt backward", "degrees"] = _DIRECTIONS["tilt back", "degrees"]
_PHRASE = re.compile(r"(\w+ \w+) ([0-9]{1,6}(?:\.[0-9]{1,6})?) (\w+)")
_UNKNOWN, _KEEP = GRIPPER + 1, -1.0  # the column of an unknown phrase, and the value of `maintain`
_FAULTS = (None, Invalid.ARMS, Invalid.PHRASE, Invalid.REPEAT, Invalid.NO_GRIPPER, Invalid.UNKNOWN_GRIPPER)


def parse(text: str, grippers: Grippers) -> list[list[float]] | Invalid:
    """The rows of a `Motion`, one for each entry of `grippers`, or why the text is invalid."""
    motions, (reason,) = parse_all([text], grippers)
    return reason or motions[0].tolist()


def parse_all(texts: Sequence[str], grippers: Grippers) -> tuple[Float[np.ndarray, "G A 7"], list[Invalid | None]]:
    """Each text's motion, or else NaN and the reason."""
    shape = len(texts), len(grippers), _UNKNOWN + 1
    split = [_clauses(text.rstrip().removesuffix("."), len(grippers)) for text in texts]
    clauses = [clause for each in split for clause in each or [""] * len(grippers)]
    sizes = [clause.count(",") + 1 for clause in clauses]
    meanings = np.fromiter(map(_MEANINGS.__getitem__, ",".join(clauses).split(",")), complex, sum(sizes))
    owners = np.arange(len(clauses)).repeat(sizes)
    cells = owners * shape[2] + meanings.real.astype(int)
    counts, values = (np.bincount(cells, x, math.prod(shape)).reshape(shape) for x in (None, meanings.imag))
    now = np.array([np.nan if each is None else each for each in grippers], float)
    values[..., GRIPPER] = np.where(values[..., GRIPPER] == _KEEP, now, values[..., GRIPPER])
    faults = np.stack(
        [
            np.zeros(len(texts), bool),
            np.array([each is None for each in split]),
            counts[..., _UNKNOWN].any(1),
            (counts > 1).any((1, 2)),
            ~counts[..., GRIPPER].all(1),
            np.isnan(values[..., GRIPPER]).any(1),
        ]
    ).argmax(0)
    return np.where(faults[:, None, None], np.nan, values[..., :_UNKNOWN]), [_FAULTS[i] for i in faults.tolist()]


def count_arms(text: str) -> int:
    return 2 if ":" in text else 1


def _clauses(text: str, arms: int) -> Sequence[str] | None:
    parts = text.split(":")
    if arms == 1 or len(parts) != 3:
        return parts if arms == len(parts) == 1 else None
    first, stop, label = parts[1].rpartition(".")
    order = _order(parts[0], label) if stop else 0
    return (first, parts[2])[::order] if order else None


@functools.lru_cache(maxsize=256)
def _order(first: str, second: str) -> int:
    """1 for the labels of the left arm and then the right, -1 for the reverse, and else 0."""
    labels = [f"{_plain(label)}:" for label in (first, second)]
    expected = [label.lower() for label in ARM_LABELS]
    return (labels == expected) - (labels == expected[::-1])


def _plain(text: str) -> str:
    text = " ".join(text.split())
    return text.lower() if text.isascii() else ""


def _parse_phrase(phrase: str) -> complex:
    """The column, plus i times the value: NumPy reads complex numbers several times as fast as pairs."""
    phrase = _plain(phrase)
    if phrase in GRIPPER_PHRASES:
        return complex(GRIPPER, {CLOSE: 0.0, OPEN: 1.0, MAINTAIN: _KEEP}[phrase])
    match = _PHRASE.fullmatch(phrase)
    if not match or (match[1], match[3]) not in _DIRECTIONS:
        return complex(_UNKNOWN)
    column, sign = _DIRECTIONS[match[1], match[3]]
    return complex(column, sign * float(match[2]))


class _Meanings(dict[str, complex]):
    """A policy says few distinct phrases. Looking one up here takes half the time that an LRU cache does."""

    def __missing__(self, phrase: str) -> complex:
        if len(self) >= 8192:
            self.clear()
        self[phrase] = meaning = _parse_phrase(phrase)
        return meaning


_MEANINGS = _Meanings()
