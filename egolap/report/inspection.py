"""`egolap data inspect`: what a source or a set holds, and a sheet on which to check the words against the pictures."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from egolap import files
from egolap.config import loading
from egolap.config.model import Conventions
from egolap.data import dataset, draft, images, spec, windows
from egolap.data.dataset import Dataset, Sample
from egolap.data.interpret import Interpreter, first_of
from egolap.data.mixture import Mixture
from egolap.data.prepare import write_set
from egolap.data.sources import open_source
from egolap.data.sources.source import Recording
from egolap.data.survey import sample as sample_episodes
from egolap.data.survey import survey
from egolap.errors import UserError
from egolap.language import grammar
from egolap.report import page

EPISODES = 6
CANDIDATES = 2000
IMAGE_SIZE = 224


def inspect(
    path: files.PathLike,
    out: files.PathLike = "sheet.html",
    spec_name: str | None = None,
    overrides: Iterable[str] = (),
    urdf: Path | None = None,
) -> dict[str, Any]:
    """Summarises recordings or a prepared dataset, and writes the picture sheet to `out`.

    For recordings without `spec_name`, a spec is drafted and returned too.
    """
    page.check_target(out)
    place = Path(path).expanduser()
    if place.suffix == ".toml" or (place / dataset.INFO).exists():
        data = Mixture(place)
        data.verify()
        return data.summary() | _sheet(data.sets.values(), out)
    source = open_source(path)
    recordings = sample_episodes(source, EPISODES, source.read)
    first, columns = next(iter(recordings.values())), draft.read_columns(list(recordings.values()))
    result: dict[str, Any] = {
        "format": source.FORMAT,
        "episodes": len(source.indices),
        "episodes_with_all_files": sum(all(f.exists() for f in source.files(i, first.cameras)) for i in source.indices),
        "fps": first.fps,
        "cameras": list(first.cameras),
        "cameras_without_files": list(source.absent),
        "instruction": "".join(first.instructions[:1]),
        "columns": [
            f"{c.name} [{c.values.shape[1]}] {c.values.min():.3g} to {c.values.max():.3g}" for c in columns[:40]
        ],
        "notes": list(source.notes),
    }
    chosen = spec.load_spec(spec_name, overrides) if spec_name else None
    try:
        if chosen is None:
            guess = draft.draft(first, columns, source.absent)
            result |= {
                "presets_with_these_columns": list(_presets(first, [*first.cameras, *source.absent])),
                "could_not_tell": guess.unknown,
            }
            result["draft"] = guess.toml()
            chosen = spec.Spec.parse(loading.override(guess.table, overrides), "the draft")
        found = survey(source, chosen, urdf)
        result |= {"frame": found.spec.frame, "problems": [*found.problems, *(text for _, text in found.doubts)]}
        result["notes"] += found.notes
        read = Interpreter(found.spec, urdf).episode
        complete = [index for index in recordings if index not in found.missing]
        with tempfile.TemporaryDirectory(prefix="egolap-") as scratch:
            # The spec has already turned the rotations into the tool's axes.
            small = write_set(
                place.name, complete, lambda i: read(i, recordings[i]), found.spec, Path(scratch, "set"), down="-z"
            )
            return result | _sheet([small], out)
    except UserError as error:
        return result | {"problems": [*result.get("problems", ()), str(error)], "sheet": None}


def _presets(recording: Recording, cameras: list[str]) -> Iterator[str]:
    """Yields the robot presets whose columns and cameras the recording has."""
    for file in sorted(spec.PRESETS.glob("*.toml")):
        preset = spec.load_spec(file.stem)
        parts = [part for arm in preset.arms for part in (arm.joints or arm.position, arm.gripper) if part]
        needed = [part.column for part in (*parts, *(hand.wrist for hand in preset.hands))]
        seen = all(first_of(names, cameras) for names in preset.cameras.values())
        if seen and all(first_of(names, recording.columns) for names in needed):
            yield file.stem


def _sheet(sets: Iterable[Dataset], out: files.PathLike) -> dict[str, str]:
    shown = {f"{each.name}, in the {each.info.frame} frame": list(_examples(each)) for each in sets}
    page.write_page("sheet.html", out, {}, title="Picture sheet", sets=shown)
    return {"sheet": str(out)}


def _examples(data: Dataset) -> Iterator[dict[str, Any]]:
    """Yields, for each phrase, the sample that shows most of that motion and least of any other."""
    seen = [split[position] for split in (data.train, data.heldout) for position in split.evenly_spaced(CANDIDATES)]
    # Without a later image, a motion cannot be seen.
    seen = [sample for sample in seen if _later(data, sample).frame - sample.frame > data.info.fps / 2] or seen
    motions = np.stack([windows.net_motion(sample.actions) for sample in seen])
    sizes = motions[..., :6] / [1, 1, 1, 4, 4, 4]
    others = np.abs(sizes).sum(-1, keepdims=True) - np.abs(sizes)
    scores = {}
    for axis in grammar.AXES:
        along = sizes[..., axis.column]
        purity = 3 * np.abs(along) - others[..., axis.column]
        for words, sign in ((axis.positive, 1), (axis.negative, -1)):
            scores[words] = np.where(sign * along > 1.5, purity, -np.inf)
    change = (motions[..., 6] >= 0.5).astype(int) - np.array([sample.grippers for sample in seen])
    for words, sign in ((grammar.CLOSE, -1), (grammar.OPEN, 1)):
        scores[words] = np.where(change == sign, -np.abs(sizes).sum(-1), -np.inf)
    for words, score in scores.items():
        if np.isfinite(score.max()):
            best, arm = np.unravel_index(score.argmax(), score.shape)
            side = f"{grammar.ARM_LABELS[arm]} " if score.shape[1] == 2 else ""
            yield _example(data, seen[best]) | {"words": side + words}


def _later(data: Dataset, sample: Sample) -> Sample:
    return data.train.sample_at(sample.episode, sample.frame + round(data.info.fps))


def _example(data: Dataset, sample: Sample) -> dict[str, Any]:
    later = _later(data, sample)
    return {
        "action": grammar.write(windows.net_motion(sample.actions), sample.grippers, Conventions()),
        "instruction": sample.instruction[:300],
        "place": f"episode {sample.episode}, frames {sample.frame} and {later.frame}",
        "pairs": [
            [images.data_url(images.thumbnail(jpeg, IMAGE_SIZE)) for jpeg in pair]
            for pair in zip(sample.images, later.images, strict=True)
        ],
    }
