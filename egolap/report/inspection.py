"""`egolap data inspect`: what some recordings or a prepared dataset hold."""

import contextlib
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from egolap import files, hub
from egolap.config import loading
from egolap.data import dataset, draft, recognition, survey, writing
from egolap.data.dataset import Dataset
from egolap.data.interpret import Interpreter
from egolap.data.mixture import Mixture
from egolap.data.sources import open_source
from egolap.data.sources.source import Recording, Source
from egolap.data.spec import PRESETS, Spec, load_spec
from egolap.errors import UserError
from egolap.report import page, sheet

EPISODES = 6
Facts = dict[str, Any]


def inspect(
    path: files.PathLike,
    out: files.PathLike = "sheet.html",
    spec_name: str | None = None,
    overrides: Iterable[str] = (),
    urdf: Path | None = None,
) -> Facts:
    """Summarises recordings or a prepared dataset, and writes the picture sheet to `out`.

    For recordings without `spec_name`, it names the preset of their robot if there is one, and drafts a spec.
    """
    page.check_target(out)
    place = Path(path).expanduser()
    if place.suffix == ".toml" or (place / dataset.INFO).exists():
        data = Mixture(place)
        data.verify()
        sheet.write_sheet(out, list(data.sets.values()), {})
        return data.summary() | {"sheet": str(out)}

    given = load_spec(spec_name, overrides) if spec_name else None
    root, is_whole = hub.fetch_beginning(path)
    source = open_source(root)
    recordings = _some_episodes(source)
    first, columns = next(iter(recordings.values())), draft.read_columns(list(recordings.values()))
    facts = _facts(source, first, is_whole)
    facts["columns"] = [f"{c.name} [{c.values.shape[1]}] {c.values.min():.3g} to {c.values.max():.3g}" for c in columns]
    if not given:
        preset = recognition.recognise(source, first)
        absent = source.absent
        guess = draft.draft_from_preset(preset, first, absent) if preset else draft.draft(first, columns, absent)
        facts |= {"preset": preset, "could_not_tell": guess.unknown, "draft": guess.toml()}

    with tempfile.TemporaryDirectory(prefix="egolap-") as scratch:
        sets, problems = [], facts.setdefault("problems", [])
        try:
            spec = given or _parse_draft(guess, overrides)
            if not urdf and (usable := recognition.without_description(spec)) != spec and not spec.in_joint_space:
                facts["notes"].append(
                    "its spec needs --urdf; without that, the sheet shows joints and no language actions"
                )
                spec = usable
            found = survey.survey(source, spec, urdf)
            facts["frame"] = found.spec.frame
            facts["notes"] += found.notes
            problems += [*(found.problems if is_whole else ()), *(text for _, text in found.doubts)]
            sets.append(_small_set(found.interpreter, recordings, Path(scratch), place.name, problems))
        except UserError as error:
            problems.append(str(error))
        sheet.write_sheet(out, sets, recordings)
    return facts | {"sheet": str(out)}


def _some_episodes(source: Source) -> dict[int, Recording]:
    """Reads a few episodes, with all their pictures if any has them."""
    recordings = survey.sample(source, EPISODES, source.read)
    cameras = list(next(iter(recordings.values())).cameras)
    if recordings.keys() & survey.missing_files(source, cameras).keys():
        with contextlib.suppress(UserError):
            return survey.sample(source, EPISODES, source.read, cameras)
    return recordings


def _facts(source: Source, first: Recording, is_whole: bool) -> Facts:
    facts: Facts = {"format": source.FORMAT, "episodes": len(source.indices)}
    notes = list(source.notes)
    if is_whole:
        missing = survey.missing_files(source, [*first.cameras, *source.absent])
        facts["episodes_with_all_files"] = len(source.indices) - len(missing)
        facts["first_missing_file"] = [str(file) for file in list(missing.values())[:1]]
    else:
        notes.append("only the first episodes were downloaded; `data prepare` fetches the rest")
    return facts | {
        "fps": first.fps,
        "cameras": list(first.cameras),
        "cameras_without_files": list(source.absent),
        "instruction": "".join(first.instructions[:1]),
        "notes": notes,
    }


def _parse_draft(guess: draft.Draft, overrides: Iterable[str]) -> Spec:
    table = loading.read_extended(guess.table["extends"], PRESETS) if "extends" in guess.table else guess.table
    return Spec.parse(loading.override(table, overrides), "the draft")


def _small_set(
    interpreter: Interpreter, recordings: Mapping[int, Recording], folder: Path, name: str, problems: list[str]
) -> Dataset:
    """Prepares the episodes whole, with large pictures. Why any of them is unusable is added to `problems`."""
    spec = interpreter.spec.model_copy(update={"image_size": sheet.IMAGE_SIZE, "drop_idle": False})
    interpreter, entries = Interpreter(spec, interpreter.chains), []
    for index, recording in recordings.items():
        try:
            entries.append(writing.write_episode(interpreter.episode(index, recording), spec, folder, heldout=False))
        except UserError as error:
            problems.append(survey.blame(index, error))
    if not any(entry.windows for entry in entries):
        raise UserError("no episode that was looked at can be prepared, so the sheet shows no motions")
    writing.finish(folder, entries, spec, name=name)
    return Dataset(folder)
