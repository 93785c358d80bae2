"""A first guess at the spec of an unknown recording, from its names and values."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from egolap.data import forms, interpret
from egolap.data.sources.source import Recording
from egolap.data.spec import ROTATION_SIZES
from egolap.errors import UserError

POSE = re.compile(r"cartesian|pose|\bee|eef|end|tcp|tool", re.IGNORECASE)
GRIPPER = re.compile(r"gripper|effector|finger|ee-(state|action)", re.IGNORECASE)
JOINT = re.compile(r"joint|shoulder|elbow|wrist|waist|arm-state.position|\bj\d", re.IGNORECASE)
RATE = re.compile(r"vel|speed|effort|torque|wrench|force|delta", re.IGNORECASE)
AXES = ("x", "y", "z", "-x", "-y", "-z")
Table = dict[str, Any]


class Column(NamedTuple):
    name: str
    values: np.ndarray  # the rows of several episodes
    starts: np.ndarray  # each one's first row
    lengths: list[int]  # and its count of rows
    labels: list[str]  # the column's name, then each value's if it has one


class Draft(NamedTuple):
    table: Table
    unknown: list[str]  # what could not be told, and what was assumed

    def toml(self) -> str:
        lines = [f"{key} = {_inline(value)}" for key, value in self.table.items() if key != "arms"]
        for arm in self.table["arms"]:
            lines += ["", "[[arms]]", *(f"{key} = {_inline(value)}" for key, value in arm.items())]
        return "\n".join(lines) + "\n"


def read_columns(recordings: Sequence[Recording]) -> list[Column]:
    """Those that hold numbers in every recording. Measured ones come before commands."""
    found = []
    for name in sorted(recordings[0].columns, key=lambda name: "action" in name):
        try:
            parts = [np.asarray(each.columns[name](), float).reshape(each.frames, -1) for each in recordings]
            values = np.nan_to_num(np.concatenate(parts))
        except (KeyError, TypeError, ValueError, UserError):
            continue
        names = recordings[0].names.get(name, ())
        labels = [f"{name} {label}" for label in (names if len(names) == values.shape[1] else [""] * values.shape[1])]
        if values.size:
            found.append(Column(name, values, np.stack([part[0] for part in parts]), list(map(len, parts)), labels))
    return found


def draft(recording: Recording, columns: Sequence[Column], absent: Sequence[str]) -> Draft:
    unknown: list[str] = []
    table: Table = {"cameras": _cameras([*recording.cameras] or absent, unknown)}
    if not recording.fps:
        table["fps"] = 10
        unknown.append("the frame rate is not recorded; 10 is a placeholder")
    arms = next((found for column in columns if (found := _poses(column, columns))), [])
    arms = arms or [{"joints": each} for each in _joints(columns)]
    grippers = _grippers(columns)
    if not arms:
        unknown.append("which columns hold the tool's pose or the joints; hands are given by five keypoints each")
    for side, arm in enumerate(arms):
        if "joints" in arm:
            unknown.append("the tool's link and axes, and the joints' zeros; pass --urdf, and name its link")
        else:
            unknown += arm.pop("unknown")
            unknown.append("the tool's axes; those that most often point down and forward are assumed")
        if side < len(grippers):
            arm["gripper"] = grippers[side]
            unknown.append("which end of the gripper's range is open; that at which episodes start is assumed")
        else:
            unknown.append("which column is the gripper: none that is named so ever moves")
    if not any(map(str.isalnum, "".join(recording.instructions[:1]))):
        table["instruction"] = {"default": "do the task"}
        unknown.append("the task: the instruction is blank")
    return Draft(table | {"arms": arms}, list(dict.fromkeys(unknown)))


def _cameras(names: Sequence[str], unknown: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in sorted(name for name in names if "depth" not in name):
        on_wrist = re.search(r"wrist|hand|gripper|\.(left|right)$", name)
        found.setdefault("base" if not on_wrist else "right_wrist" if "right" in name else "left_wrist", name)
    unknown.append("whether a camera is on a wrist; its name was trusted")
    return found


def _poses(column: Column, columns: Sequence[Column]) -> list[Table]:
    """The arms in this column, with those of its right-hand twin."""
    twin = [each for each in columns if "left" in column.name and each.name == column.name.replace("left", "right")]
    return [arm for each in (column, *twin) for arm in _poses_in(each)][:2]


def _poses_in(column: Column) -> Iterator[Table]:
    labels, size = [label.lower() for label in column.labels], len(column.labels)
    if RATE.search(column.name) or "joint" in column.name:
        return
    starts = [
        i
        for i in range(size - 5)
        if all(re.search(rf"(\b|_){axis}(\b|_)", labels[i + k]) for k, axis in enumerate("xyz"))
    ]
    places = [(start, start + 3) for start in starts if start - 3 not in starts and not RATE.search(labels[start])]
    positions, turns = ([i for i, x in enumerate(labels) if f"end/{part}" in x] for part in ("position", "orientation"))
    places = places or list(zip(positions[::3], turns[::4], strict=False))
    if (
        not places
        and len(set(labels)) == 1
        and size in (6, 7, 8)
        and (POSE.search(column.name) or "state" in column.name)
    ):
        places = [(0, 3)]
    for start, turn in places:
        yield _pose(column, start, turn)


def _pose(column: Column, start: int, turn: int) -> Table:
    values, words = column.values, " ".join(label.removeprefix(column.name) for label in column.labels[turn : turn + 4])
    unknown = (
        [] if POSE.search(column.name) or words.strip() else [f"whether '{column.name}' is a pose; it may be joints"]
    )
    four = values[:, turn : turn + 4]
    if four.shape[1] == 4 and np.allclose(np.linalg.norm(four, axis=1), 1, atol=0.02):
        form = "wxyz" if words.split()[:1] and words.split()[0].endswith("w") else "xyzw"
        unknown += [] if re.search(r"w\b", words) else ["the quaternion's order; xyzw is assumed"]
    else:
        form, doubts = _three_angles(column, turn, words)
        unknown += doubts
    angles = values[:, turn : turn + ROTATION_SIZES[form]]
    degrees = np.abs(angles).max() > interpret.LARGEST_RADIANS
    reach = np.abs(values[:, start : start + 3]).max()
    # Row 2 of a rotation holds how far each of the tool's axes points up, and row 0 how far forward.
    mean = interpret.rotations(np.radians(angles) if degrees else angles, form).mean(0)
    down = int(np.argmin([*mean[2], *-mean[2]]))
    forward = max((i for i in range(6) if i % 3 != down % 3), key=[*mean[0], *-mean[0]].__getitem__)
    return {
        "position": {
            "column": column.name,
            "start": start,
            "unit": "mm" if reach > 150 else "cm" if reach > 10 else "m",
        },
        "rotation": {"column": column.name, "start": turn, "form": form} | ({"unit": "deg"} if degrees else {}),
        "forward": AXES[forward],
        "down": AXES[down],
        "unknown": unknown,
    }


def _three_angles(column: Column, turn: int, words: str) -> tuple[str, list[str]]:
    """Their form, and what is unsure about it. Values count before labels, which often call a rotation vector roll."""
    angles = column.values[:, turn : turn + 3]
    angles = np.radians(angles) if np.abs(angles).max() > interpret.LARGEST_RADIANS else angles
    form: str | None = forms.evident_form(np.split(angles, np.cumsum(column.lengths)[:-1]))
    if form is None:
        form = "rotvec" if re.search(r"wx|axis|rotvec", words) or forms.passes_half_turn(angles) else "euler"
    return form, [f"whether the angles are Euler angles or a rotation vector; {form} is assumed"]


def _joints(columns: Sequence[Column]) -> list[Table]:
    found = []
    for column in (each for each in columns if "action" not in each.name):
        joints = [bool(JOINT.search(x)) and not (RATE.search(x) or GRIPPER.search(x)) for x in column.labels]
        for start in (i for i in range(len(joints) - 3) if all(joints[i : i + 4]) and not (i and joints[i - 1])):
            unit = "deg" if np.abs(column.values[:, start : start + 4]).max() > interpret.LARGEST_RADIANS else "rad"
            found.append({"column": column.name, "start": start, "unit": unit, "link": "?"})
    return found[:2]


def _grippers(columns: Sequence[Column]) -> list[Table]:
    found = []
    for column in columns:
        unnamed = len(set(column.labels)) == 1 and len(column.labels) == 7 and column.name == "action"
        for index, label in enumerate(column.labels):
            low, high = column.values[:, index].min(), column.values[:, index].max()
            named = GRIPPER.search(label) and not RATE.search(label)
            if (named or (unnamed and index == 6)) and high - low > 0.2 * max(abs(low), abs(high)):
                opened, closed = sorted((low, high), key=lambda end: abs(end - np.median(column.starts[:, index])))
                ends = {"open": float(f"{opened:.3g}"), "closed": float(f"{closed:.3g}")}
                found.append({"column": column.name, "index": index} | ends)
    return found


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_inline(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)
