"""Inspects a few episodes before a recording is prepared: which cameras are there, and is the spec plausible?"""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from egolap.data import forms
from egolap.data.descriptions import read_chains
from egolap.data.interpret import Interpreter, first_of, numbers
from egolap.data.sources.source import Recording, Source
from egolap.data.spec import ROTATION_SIZES, Doubt, Spec, Turn
from egolap.errors import UserError
from egolap.language.prompt import Space

EPISODES = 24
TURN_FRAMES = 10_000
PAST_LIMITS = 0.35  # radians
SIDES = {1: ["the"], 2: ["the left", "the right"]}


class Survey(NamedTuple):
    """What an inspection of a recording found."""

    interpreter: Interpreter  # whose spec has its frame chosen, and only the cameras that are there
    cameras: list[str]  # by the recording's names
    missing: dict[int, Path]  # for each episode that lacks files, the first of them
    problems: list[str]  # what --partial would go on without
    doubts: list[tuple[Doubt, str]]
    notes: list[str]  # where the recording was believed before the spec

    @property
    def spec(self) -> Spec:
        """The spec, as it was resolved."""
        return self.interpreter.spec


class RawRotations(NamedTuple):
    """The first rows of an arm's rotation as it was recorded, and its values' labels."""

    values: np.ndarray
    labels: Sequence[str]


class EpisodeSummary(NamedTuple):
    """The little that the survey keeps of an episode, whose recording may hold all its images in memory."""

    cameras: list[str]
    reach_m: float
    tracked: bool
    grippers: np.ndarray
    largest: list[float]  # by arm, of its angles as recorded
    angles: Sequence[np.ndarray]  # by arm, of its joints in radians
    rotations: list[RawRotations | None]  # by arm, unless it is given by joints
    fps: float


def survey(source: Source, spec: Spec, description: Path | None) -> Survey:
    """Reads a few episodes, resolves the spec against them, and lists what is missing or implausible."""
    interpreter = Interpreter(spec, read_chains(spec, description))
    by_index = sample(source, EPISODES, lambda index: _summarise(interpreter, index, source.read(index)))
    summaries = list(by_index.values())

    present = list(dict.fromkeys(name for summary in summaries for name in summary.cameras))
    cameras = {}
    chosen = []
    lacking = []
    for camera, names in spec.cameras.items():
        if name := first_of(names, present):
            cameras[camera] = names
            chosen.append(name)
        else:
            lacking.append(names)
    problems = [*source.problems, *_camera_problems(source, lacking, present)]

    missing = missing_files(source, chosen)
    if missing:
        complete = len(source.indices) - len(missing)
        first = os.path.relpath(next(iter(missing.values())), source.root)
        problems.append(f"{first} is missing (episodes that lack files: {len(missing)}; whole: {complete})")

    doubts = [(kind, text) for kind, text in _doubts(interpreter, summaries) if kind not in spec.allow]
    notes = []
    fps = summaries[0].fps
    if spec.fps not in (None, fps):
        notes.append(f"the recording's own {fps:g} fps is used, not the spec's {spec.fps:g}")
    frame = spec.frame or _default_frame(spec, has_wrist_camera="left_wrist" in cameras)
    resolved = spec.model_copy(update={"cameras": cameras, "frame": frame})
    return Survey(Interpreter(resolved, interpreter.chains), chosen, missing, problems, doubts, notes)


def sample[T](source: Source, count: int, read: Callable[[int], T], cameras: Sequence[str] = ()) -> dict[int, T]:
    """Applies `read` to at most `count` episodes, evenly spaced among those whose poses and `cameras` are there.

    An episode that cannot be read is left out, and it is an error only if none can be.
    """
    missing = missing_files(source, cameras)
    available = [index for index in source.indices if index not in missing]
    if not available:
        lacks = f"{missing[source.indices[0]]} is missing" if source.indices else "it lists none"
        raise UserError(f"{source.root} has no episode to read: {lacks}; complete the download")
    found, errors = {}, []
    for index in dict.fromkeys(available[i * len(available) // count] for i in range(count)):
        try:
            found[index] = read(index)
        except UserError as error:
            errors.append(blame(index, error))
    if not found:
        raise UserError(errors[0])
    return found


def blame(index: int, error: UserError) -> str:
    """Returns an error's message, starting with the episode that it is about."""
    return str(error) if str(error).startswith(f"episode {index} ") else f"episode {index}: {error}"


def _camera_problems(source: Source, lacking: Sequence[Sequence[str]], present: Sequence[str]) -> list[str]:
    """Explains why cameras are lacking. Each is given by the names that the spec accepts for it."""
    unknown, not_downloaded = [], []
    for names in lacking:
        if name := first_of(names, source.absent):
            not_downloaded.append(name)
        else:
            unknown.append(names[0])
    problems = []
    if unknown:
        problems.append(f"it has no camera {', '.join(unknown)}")
    if not_downloaded:
        problems.append(f"it has no video files for {', '.join(not_downloaded)}")
    if problems:
        problems[-1] += f" (it has {', '.join(present) or 'poses, but no images'})"
    return problems


def missing_files(source: Source, cameras: Sequence[str]) -> dict[int, Path]:
    """Finds the first missing file of each episode that lacks any."""
    missing = {}
    for index in source.indices:
        for file in source.files(index, cameras):
            if not file.exists():
                missing[index] = file
                break
    return missing


def _default_frame(spec: Spec, has_wrist_camera: bool) -> Space:
    """Returns the action frame that the paper uses for such a robot, if its tools' poses are known."""
    if spec.in_joint_space:
        return "joint"
    if spec.head:
        return "head"
    return "tool" if len(spec.arms) == 1 and has_wrist_camera else "base"


def _summarise(interpreter: Interpreter, index: int, recording: Recording) -> EpisodeSummary:
    episode = interpreter.episode(index, recording)
    largest = []
    for arm, joints in zip(interpreter.spec.arms, episode.joints, strict=False):  # hands have no arms
        part = arm.joints or arm.rotation
        assert part  # the spec's validator demands one or the other
        values = numbers(recording, part.column, part.start, joints.shape[1] or 3)
        largest.append(np.abs(values).max())
    return EpisodeSummary(
        cameras=list(recording.cameras),
        reach_m=np.ptp(episode.positions_m, axis=0).max(),
        tracked=bool(np.any(episode.tracked)),
        grippers=episode.grippers,
        largest=largest,
        angles=episode.joints,
        rotations=[_raw_rotations(recording, arm.rotation) if arm.rotation else None for arm in interpreter.spec.arms],
        fps=episode.fps,
    )


def _raw_rotations(recording: Recording, turn: Turn) -> RawRotations:
    size = ROTATION_SIZES[turn.form]
    labels = recording.names.get(first_of(turn.column, recording.columns) or "", ())
    values = numbers(recording, turn.column, turn.start, size)[:TURN_FRAMES].copy()
    return RawRotations(values, labels[turn.start : turn.start + size])


def _other_form(turn: Turn, seen: Sequence[RawRotations]) -> str | None:
    """Returns the evidence that a rotation does not have the spec's form, or None if there is none."""
    if turn.form in ("euler", "rotvec"):
        form = forms.evident_form([np.radians(each.values) if turn.unit == "deg" else each.values for each in seen])
        return f"its values are those of {form}" if form not in (None, turn.form) else None
    order = forms.labelled_order(seen[0].labels)
    return f"it is labelled {order}" if order not in (None, turn.form) else None


def _doubts(interpreter: Interpreter, summaries: Sequence[EpisodeSummary]) -> Iterator[tuple[Doubt, str]]:
    """Yields each implausible finding, by the name under which a spec can allow it."""
    spec = interpreter.spec
    seen = f"in the {len(summaries)} episode(s) looked at"
    if not any(each.tracked for each in summaries):
        raise UserError(f"no keypoints have the size of a hand {seen}; check the spec's columns and units")
    reach = max(each.reach_m for each in summaries)
    if reach < 0.005 and not spec.in_joint_space:
        yield "still-arm", f"no arm moves over {1000 * reach:.2g} mm {seen}; are its positions in metres?"
    for side, arm in enumerate(spec.arms):
        name = SIDES[len(spec.arms)][side]
        opened = np.concatenate([each.grippers[:, side] for each in summaries]) >= 0.5
        if opened.all() or not opened.any():
            state = "open" if opened[0] else "closed"
            yield "still-gripper", f"{name} gripper is always {state} {seen}; is its column right?"

        part = arm.joints or arm.rotation
        degrees = part is not None and part.unit == "deg"
        largest = max(each.largest[side] for each in summaries)
        if degrees and largest <= 2 * np.pi:
            yield "small-angles", f"no angle passes {largest:.2g} degrees {seen}; is the unit rad?"
        if arm.rotation:
            rotations = [each.rotations[side] for each in summaries]
            if evidence := _other_form(arm.rotation, [each for each in rotations if each]):
                yield "rotation-form", f"the spec reads {name} arm's rotation as {arm.rotation.form}, but {evidence}."
        chain = interpreter.chains[side]
        if not (arm.joints and chain):
            continue

        if degrees and arm.joints.maybe_percent and largest <= 100:
            yield "joint-unit", f"no joint passes 100 {seen}; is the unit percent, not deg?"
        angles = np.concatenate([each.angles[side] for each in summaries])
        low, high = chain.limits.T
        outside = ((angles < low - PAST_LIMITS) | (angles > high + PAST_LIMITS)).mean(0)
        if outside.max() > 0.05:
            fact = f"joint {outside.argmax() + 1} of {name} arm is far past its limits in {outside.max():.0%} of frames"
            yield "joint-limits", f"{fact}; is the unit wrong, or the description for another calibration?"
