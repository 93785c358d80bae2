"""A look at some episodes before the long work: which cameras are there, and is the spec believable?"""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from egolap.data import forms
from egolap.data.interpret import Interpreter, first_of, numbers
from egolap.data.sources.source import Recording, Source
from egolap.data.spec import ROTATION_SIZES, Doubt, Spec, Turn
from egolap.errors import UserError

EPISODES = 24
TURN_FRAMES = 10_000
PAST_LIMITS = 0.35  # radians
T = TypeVar("T")
SIDES = {1: ["the"], 2: ["the left", "the right"]}


class Survey(NamedTuple):
    spec: Spec  # with its frame chosen, and only the cameras that are there
    cameras: list[str]  # by the recording's names
    missing: dict[int, Path]  # for each episode that lacks files, the first of them
    problems: list[str]  # what --partial would go on without
    doubts: list[tuple[Doubt, str]]
    notes: list[str]  # where the recording was believed before the spec


class Turns(NamedTuple):
    """The first rows of an arm's rotation as it was recorded, and its values' labels."""

    values: np.ndarray
    labels: Sequence[str]


class Glance(NamedTuple):
    """What is kept of an episode, whose recording may hold all its images in memory."""

    cameras: list[str]
    reach_m: float
    tracked: bool
    grippers: np.ndarray
    largest: list[float]  # by arm, of its angles as recorded
    angles: list[np.ndarray]  # by arm, of its joints in radians
    turns: list[Turns | None]  # by arm, unless it is given by joints
    fps: float


def survey(source: Source, spec: Spec, description: Path | None) -> Survey:
    interpreter = Interpreter(spec, description)
    glances = list(sample(source, EPISODES, lambda index: _glance(interpreter, index, source.read(index))).values())
    present = {name: None for each in glances for name in each.cameras}
    cameras = {slot: names for slot, names in spec.cameras.items() if first_of(names, present)}
    problems = list(source.problems)
    if lacking := [names for slot, names in spec.cameras.items() if slot not in cameras]:
        if unknown := [names[0] for names in lacking if not first_of(names, source.absent)]:
            problems.append(f"it has no camera {', '.join(unknown)}")
        if unfetched := [name for names in lacking if (name := first_of(names, source.absent))]:
            problems.append(f"it has no video files for {', '.join(unfetched)}")
        problems[-1] += f" (it has {', '.join(present) or 'poses, but no images'})"
    chosen = [name for names in cameras.values() if (name := first_of(names, present))]
    missing = {
        i: file for i in source.indices if (file := next((f for f in source.files(i, chosen) if not f.exists()), None))
    }
    if missing:
        whole = len(source.indices) - len(missing)
        first = os.path.relpath(next(iter(missing.values())), source.root)
        problems.append(f"{first} is missing (episodes that lack files: {len(missing)}; whole: {whole})")
    wrist = len(spec.arms) == 1 and "left_wrist" in cameras
    frame = spec.frame or ("head" if spec.head else "tool" if wrist else "base")
    doubts = [(kind, text) for kind, text in _doubts(interpreter, glances) if kind not in spec.allow]
    notes, fps = [], glances[0].fps
    if spec.fps not in (None, fps):
        notes.append(f"the recording's own {fps:g} fps is used, not the spec's {spec.fps:g}")
    resolved = spec.model_copy(update={"cameras": cameras, "frame": frame})
    return Survey(resolved, chosen, missing, problems, doubts, notes)


def sample(source: Source, count: int, read: Callable[[int], T]) -> dict[int, T]:
    """Of at most `count` episodes, evenly spaced among those whose poses are there. It fails only if all of them do."""
    there = [index for index in source.indices if all(file.exists() for file in source.files(index, ()))]
    if not there:
        lacks = f"{source.files(source.indices[0], ())[0]} is missing" if source.indices else "it lists none"
        raise UserError(f"{source.root} has no episode to read: {lacks}; complete the download")
    found, errors = {}, []
    for index in dict.fromkeys(there[i * len(there) // count] for i in range(count)):
        try:
            found[index] = read(index)
        except UserError as error:
            errors.append(blame(index, error))
    if not found:
        raise UserError(errors[0])
    return found


def blame(index: int, error: UserError) -> str:
    return str(error) if str(error).startswith(f"episode {index} ") else f"episode {index}: {error}"


def _glance(interpreter: Interpreter, index: int, recording: Recording) -> Glance:
    episode, largest, angles = interpreter.episode(index, recording), [], []
    for arm in interpreter.spec.arms:
        part, count = arm.joints or arm.rotation, interpreter.chains[arm.joints.link].size if arm.joints else 3
        largest.append(np.abs(numbers(recording, part.column, part.start, count)).max() if part else 0)
        angles.append(interpreter.angles(recording, arm.joints) if arm.joints else np.empty(0))
    reach = np.ptp(episode.positions_m, axis=0).max()
    turns = [_turns(recording, arm.rotation) if arm.rotation else None for arm in interpreter.spec.arms]
    tracked = bool(np.any(episode.tracked))
    return Glance(list(recording.cameras), reach, tracked, episode.grippers, largest, angles, turns, episode.fps)


def _turns(recording: Recording, turn: Turn) -> Turns:
    size = ROTATION_SIZES[turn.form]
    labels = recording.names.get(first_of(turn.column, recording.columns) or "", ())
    values = numbers(recording, turn.column, turn.start, size)[:TURN_FRAMES].copy()
    return Turns(values, labels[turn.start : turn.start + size])


def _other_form(turn: Turn, seen: Sequence[Turns]) -> str | None:
    """The evidence that a rotation does not have the spec's form, if there is any."""
    if turn.form in ("euler", "rotvec"):
        form = forms.evident_form([np.radians(each.values) if turn.unit == "deg" else each.values for each in seen])
        return f"its values are those of {form}" if form not in (None, turn.form) else None
    order = forms.labelled_order(seen[0].labels)
    return f"it is labelled {order}" if order not in (None, turn.form) else None


def _doubts(interpreter: Interpreter, glances: Sequence[Glance]) -> Iterator[tuple[Doubt, str]]:
    spec, seen = interpreter.spec, f"in the {len(glances)} episode(s) looked at"
    if not any(each.tracked for each in glances):
        raise UserError(f"no keypoints have the size of a hand {seen}; check the spec's columns and units")
    if (reach := max(each.reach_m for each in glances)) < 0.005:
        yield "still-arm", f"no arm moves over {1000 * reach:.2g} mm {seen}; are its positions in metres?"
    for side, (name, arm) in enumerate(zip(SIDES[len(spec.arms or spec.hands)], spec.arms, strict=False)):
        opened = np.concatenate([each.grippers[:, side] for each in glances]) >= 0.5
        if opened.all() or not opened.any():
            yield (
                "still-gripper",
                f"{name} gripper is always {'open' if opened[0] else 'closed'} {seen}; is its column right?",
            )
        part, largest = arm.joints or arm.rotation, max(each.largest[side] for each in glances)
        degrees = part is not None and part.unit == "deg"
        if degrees and largest <= 2 * np.pi:
            yield "small-angles", f"no angle passes {largest:.2g} degrees {seen}; is the unit rad?"
        turns = [found for each in glances if (found := each.turns[side])]
        if arm.rotation and (evidence := _other_form(arm.rotation, turns)):
            yield "rotation-form", f"the spec reads {name} arm's rotation as {arm.rotation.form}, but {evidence}."
        if not arm.joints:
            continue
        if degrees and arm.joints.maybe_percent and largest <= 100:
            yield "joint-unit", f"no joint passes 100 {seen}; is the unit percent, not deg?"
        angles = np.concatenate([each.angles[side] for each in glances])
        low, high = interpreter.chains[arm.joints.link].limits.T
        if (outside := ((angles < low - PAST_LIMITS) | (angles > high + PAST_LIMITS)).mean(0)).max() > 0.05:
            fact = f"joint {outside.argmax() + 1} of {name} arm is far past its limits in {outside.max():.0%} of frames"
            yield "joint-limits", f"{fact}; is the unit wrong, or the description for another calibration?"
