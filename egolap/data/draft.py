"""A first guess at the spec of an unknown recording, from its names and values."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from egolap.config import loading
from egolap.data import forms, interpret
from egolap.data.sources.source import Recording
from egolap.data.spec import MAX_JOINTS, PRESETS, ROTATION_SIZES, load_spec
from egolap.errors import UserError

POSE = re.compile(r"cartesian|pose|\bee|eef|end|tcp|tool", re.IGNORECASE)
GRIPPER = re.compile(r"gripper|effector|finger|ee-(state|action)", re.IGNORECASE)
JOINT = re.compile(r"joint|shoulder|elbow|wrist|waist|forearm|arm-state.position|\bj\d", re.IGNORECASE)
RATE = re.compile(r"vel|speed|effort|torque|wrench|force|delta", re.IGNORECASE)
AXES = ("x", "y", "z", "-x", "-y", "-z")
LARGEST_DEGREES = 720
Table = dict[str, Any]


class Column(NamedTuple):
    """A numeric column of a recording, over several episodes."""

    name: str
    values: np.ndarray  # the rows of several episodes
    starts: np.ndarray  # each one's first row
    lengths: list[int]  # and its count of rows
    labels: list[str]  # the column's name, then each value's if it has one


class Draft(NamedTuple):
    """A guessed spec, and what the user must still check in it."""

    table: Table
    unknown: list[str]  # what could not be told, and what was assumed

    def toml(self) -> str:
        """Writes the spec as TOML."""
        limbs = {key: self.table.get(key, []) for key in ("arms", "hands")}
        lines = [f"{key} = {_inline(value)}" for key, value in self.table.items() if key not in limbs]
        for key, tables in limbs.items():
            for table in tables:
                lines += ["", f"[[{key}]]", *(f"{name} = {_inline(value)}" for name, value in table.items())]
        return "\n".join(lines) + "\n"


def read_columns(recordings: Sequence[Recording]) -> list[Column]:
    """Reads the columns that hold numbers in every recording. Measured ones come before commands."""
    found = []
    for name in sorted(recordings[0].columns, key=lambda name: "action" in name):
        try:
            parts = [np.asarray(each.columns[name](), float).reshape(each.frames, -1) for each in recordings]
            values = np.nan_to_num(np.concatenate(parts))
        except (KeyError, TypeError, ValueError, UserError):
            continue
        if not values.size:
            continue
        value_names = recordings[0].names.get(name, ())
        if len(value_names) != values.shape[1]:
            value_names = [""] * values.shape[1]
        labels = [f"{name} {label}" for label in value_names]
        first_rows = np.stack([part[0] for part in parts])
        found.append(Column(name, values, first_rows, [len(part) for part in parts], labels))
    return found


def draft(recording: Recording, columns: Sequence[Column], absent: Sequence[str]) -> Draft:
    """Guesses a recording's spec from its columns. `absent` are cameras that it declares, but has no files for."""
    unknown: list[str] = []
    table: Table = {"cameras": _cameras([*recording.cameras] or absent, unknown)}
    if not recording.fps:
        table["fps"] = 10
        unknown.append("the frame rate is not recorded; 10 is a placeholder")
    arms = _arms(columns)
    grippers = _grippers(columns)
    if not arms:
        unknown.append("which columns hold the tool's pose or the joints; hands are given by five keypoints each")
    for side, arm in enumerate(arms):
        if "joints" in arm:
            unknown.append(
                "the tool's link and axes, and the joints' zeros; for language actions, pass --urdf and set joints.link"
            )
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


def draft_from_preset(name: str, recording: Recording, absent: Sequence[str]) -> Draft:
    """Drafts a spec for a recording of a preset's robot. Where its cameras have other names, those are guessed."""
    names = [*recording.cameras, *absent]
    if all(interpret.first_of(each, names) for each in load_spec(name).cameras.values()):
        return Draft({"extends": name}, [])
    unknown: list[str] = []
    kept = {key: value for key, value in loading.read_extended(name, PRESETS).items() if key != "recognise"}
    return Draft(kept | {"cameras": _cameras(names, unknown)}, unknown)


def _cameras(names: Sequence[str], unknown: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in sorted(name for name in names if "depth" not in name):
        if not re.search(r"wrist|hand|gripper|\.(left|right)$", name):
            found.setdefault("base", name)
        elif "right" in name:
            found.setdefault("right_wrist", name)
        else:
            found.setdefault("left_wrist", name)
    unknown.append("whether a camera is on a wrist; its name was trusted")
    return found


def _arms(columns: Sequence[Column]) -> list[Table]:
    """Finds up to two arms: by the first column that holds a pose and its right-hand counterpart, or else by joints."""
    for column in columns:
        arms = _poses_in(column)
        if "left" in column.name:
            for other in columns:
                if other.name == column.name.replace("left", "right"):
                    arms += _poses_in(other)
        if arms:
            return arms[:2]
    return [{"joints": joints} for joints in _joints(columns)]


def _poses_in(column: Column) -> list[Table]:
    if RATE.search(column.name) or "joint" in column.name:
        return []
    return [_pose(column, position_start, rotation_start) for position_start, rotation_start in _pose_starts(column)]


def _pose_starts(column: Column) -> list[tuple[int, int]]:
    """Finds where each pose's position and rotation begin in a column's row, by three rules in turn."""
    labels = [label.lower() for label in column.labels]

    # Values labelled x, y and z, unless they follow three such, and so are a rotation.
    triples = [i for i in range(len(labels) - 5) if _are_xyz(labels[i : i + 3])]
    starts = [(i, i + 3) for i in triples if i - 3 not in triples and not RATE.search(labels[i])]
    if starts:
        return starts

    # Three values labelled as a position and four as an orientation, wherever they lie.
    positions = [i for i, label in enumerate(labels) if "end/position" in label]
    orientations = [i for i, label in enumerate(labels) if "end/orientation" in label]
    starts = list(zip(positions[:-2:3], orientations[:-2:4], strict=False))  # fewer than three values are neither
    if starts:
        return starts

    # No labels, but the size and name of a pose.
    unlabelled = len(set(labels)) == 1
    if unlabelled and len(labels) in (6, 7, 8) and (POSE.search(column.name) or "state" in column.name):
        return [(0, 3)]
    return []


def _are_xyz(labels: Sequence[str]) -> bool:
    return all(re.search(rf"(\b|_){axis}(\b|_)", label) for axis, label in zip("xyz", labels, strict=True))


def _pose(column: Column, position_start: int, rotation_start: int) -> Table:
    """Guesses the spec of an arm whose pose is in `column`. Its key `unknown` lists what was assumed."""
    values = column.values
    four = values[:, rotation_start : rotation_start + 4]
    words = " ".join(label.removeprefix(column.name) for label in column.labels[rotation_start : rotation_start + 4])
    unknown = []
    if not POSE.search(column.name) and not words.strip():
        unknown.append(f"whether '{column.name}' is a pose; it may be joints")
    if four.shape[1] == 4 and np.allclose(np.linalg.norm(four, axis=1), 1, atol=0.02):
        scalar_first = words.strip() and words.split()[0].endswith("w")
        form = "wxyz" if scalar_first else "xyzw"
        if not re.search(r"w\b", words):
            unknown.append("the quaternion's order; xyzw is assumed")
    else:
        form = _angle_form(column, rotation_start, words)
        unknown.append(f"whether the angles are Euler angles or a rotation vector; {form} is assumed")

    rotation: Table = {"column": column.name, "start": rotation_start, "form": form}
    angles = values[:, rotation_start : rotation_start + ROTATION_SIZES[form]]
    if np.abs(angles).max() > interpret.LARGEST_RADIANS:
        rotation["unit"] = "deg"
        angles = np.radians(angles)
    forward, down = _tool_axes(interpret.rotations(angles, form))
    unit = _length_unit(values[:, position_start : position_start + 3])
    return {
        "position": {"column": column.name, "start": position_start, "unit": unit},
        "rotation": rotation,
        "forward": forward,
        "down": down,
        "unknown": unknown,
    }


def _tool_axes(rotations: np.ndarray) -> tuple[str, str]:
    """Returns the tool's axes that, on average, point furthest forward and furthest down."""
    mean = rotations.mean(0)
    # Row 0 of a rotation holds how far each of the tool's axes points forward, and row 2 how far up.
    forwardness = np.concatenate([mean[0], -mean[0]])  # for each of AXES
    upness = np.concatenate([mean[2], -mean[2]])
    down = int(np.argmin(upness))
    perpendicular = [i for i in range(len(AXES)) if i % 3 != down % 3]
    forward = max(perpendicular, key=lambda i: forwardness[i])
    return AXES[forward], AXES[down]


def _length_unit(positions: np.ndarray) -> str:
    reach = np.abs(positions).max()
    if reach > 150:
        return "mm"
    return "cm" if reach > 10 else "m"


def _angle_form(column: Column, start: int, words: str) -> str:
    """Guesses the form of three angles. Values count before labels, which often call a rotation vector roll."""
    angles = column.values[:, start : start + 3]
    if np.abs(angles).max() > interpret.LARGEST_RADIANS:
        angles = np.radians(angles)
    episodes = np.split(angles, np.cumsum(column.lengths)[:-1])
    if form := forms.evident_form(episodes):
        return form
    return "rotvec" if re.search(r"wx|axis|rotvec", words) or forms.passes_half_turn(angles) else "euler"


def _joints(columns: Sequence[Column]) -> list[Table]:
    """Finds up to two arms' joints: runs of at least four measured values that are labelled as joints."""
    found = []
    for column in columns:
        if "action" in column.name:
            continue
        is_joint = [_is_joint(label) for label in column.labels]
        for start in range(len(is_joint) - 3):
            begins_a_run = start == 0 or not is_joint[start - 1]
            if begins_a_run and all(is_joint[start : start + 4]):
                count = min([*is_joint, False].index(False, start) - start, MAX_JOINTS)
                unit = _joint_unit(column.values[:, start : start + count])
                found.append({"column": column.name, "start": start, "count": count, "unit": unit})
    return found[:2]


def _joint_unit(values: np.ndarray) -> str:
    largest = np.abs(values).max()
    if largest > LARGEST_DEGREES:
        return "ticks"
    return "deg" if largest > interpret.LARGEST_RADIANS else "rad"


def _is_joint(label: str) -> bool:
    return bool(JOINT.search(label)) and not RATE.search(label) and not GRIPPER.search(label)


def _grippers(columns: Sequence[Column]) -> list[Table]:
    """Finds the values that are named as grippers, or end an unlabelled action of seven, and that move."""
    found = []
    for column in columns:
        unlabelled_action = column.name == "action" and len(column.labels) == 7 and len(set(column.labels)) == 1
        for index, label in enumerate(column.labels):
            named = GRIPPER.search(label) and not RATE.search(label)
            if not named and not (unlabelled_action and index == 6):
                continue
            low, high = column.values[:, index].min(), column.values[:, index].max()
            least_travel = 100 if low > LARGEST_DEGREES else 0.2 * max(abs(low), abs(high))  # ticks are far from 0
            if high - low > least_travel:
                at_start = np.median(column.starts[:, index])  # episodes are assumed to start open
                opened, closed = sorted((low, high), key=lambda end: abs(end - at_start))
                ends = {"open": float(f"{opened:.3g}"), "closed": float(f"{closed:.3g}")}
                found.append({"column": column.name, "index": index} | ends)
    return found


def _inline(value: Any) -> str:
    """Writes a value as inline TOML."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_inline(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)
