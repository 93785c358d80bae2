"""The picture sheet, on which a person checks a recording's cameras, and a set's words against its pictures."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from egolap import files
from egolap.config.model import Conventions
from egolap.data import images, windows
from egolap.data.dataset import Dataset, Sample
from egolap.data.sources.source import Recording
from egolap.errors import UserError
from egolap.language import grammar
from egolap.language.prompt import SPACE_NAMES
from egolap.report import page

IMAGE_SIZE = 448
CANDIDATES = 2000
MOMENTS = 4  # of an episode, for each camera
Card = dict[str, Any]


def write_sheet(out: files.PathLike, sets: Sequence[Dataset], recordings: Mapping[int, Recording]) -> None:
    """Writes a card for each motion in each of `sets`, and one for each camera of `recordings`."""
    shown = {f"{each.name}: motions in the {SPACE_NAMES[each.info.frame]}": list(_motions(each)) for each in sets}
    cameras = dict.fromkeys(name for recording in recordings.values() for name in recording.cameras)
    page.write_page(
        "sheet.html",
        out,
        {},
        title="Picture sheet",
        sets=shown,
        cameras=[_camera(name, recordings) for name in cameras],
    )


def _camera(name: str, recordings: Mapping[int, Recording]) -> Card:
    """Shows a camera over the first episode in which it is not black."""
    card: Card = {"name": name, "note": "It is black in every episode that was looked at.", "pictures": []}
    for index, recording in recordings.items():
        if name not in recording.cameras:
            continue
        frames = np.linspace(0, recording.frames - 1, MOMENTS).astype(int).tolist()
        try:
            every = itertools.islice(recording.cameras[name](IMAGE_SIZE), recording.frames)
            jpegs = {frame: images.compress(jpeg, IMAGE_SIZE) for frame, jpeg in enumerate(every) if frame in frames}
        except UserError as error:
            card["note"] = str(error)
            continue
        if not all(map(images.is_black, jpegs.values())):
            pictures = [_picture(jpeg, f"frame {frame}") for frame, jpeg in jpegs.items()]
            return {"name": name, "note": f"episode {index}", "pictures": pictures}
    return card


def _motions(data: Dataset) -> Iterator[Card]:
    """Yields, for each phrase, the sample that shows most of that motion and least of any other."""
    seen = [split[position] for split in (data.train, data.heldout) for position in split.evenly_spaced(CANDIDATES)]
    # Idle frames and an episode's end may have been left out, so not every sample has a picture a second later.
    seen = [sample for sample in seen if _later(data, sample).frame - sample.frame == round(data.info.fps)] or seen
    ends = np.stack([sample.actions[-1].reshape(len(sample.grippers), -1) for sample in seen])  # [N, arms, size]
    if data.info.joints:
        sizes = np.degrees(ends[..., :-1]) / 4
        phrases = [(f"joint {joint + 1} rises", joint, 1) for joint in range(data.info.joints)]
    else:
        sizes = (ends * windows.TO_WORDS)[..., :-1] / [1, 1, 1, 4, 4, 4]
        phrases = [
            (words, axis.column, sign)
            for axis in grammar.AXES
            for words, sign in ((axis.positive, 1), (axis.negative, -1))
        ]
    total = np.abs(sizes).sum(-1)
    scores = {}
    for words, column, sign in phrases:
        along = sign * sizes[..., column]
        scores[words] = np.where(along > 1.5, 3 * along - (total - along), -np.inf)
    change = (ends[..., -1] >= 0.5).astype(int) - np.array([sample.grippers for sample in seen])
    for words, sign in ((grammar.CLOSE, -1), (grammar.OPEN, 1)):
        scores[words] = np.where(change == sign, -total, -np.inf)
    for words, score in scores.items():
        if np.isfinite(score.max()):
            best, arm = np.unravel_index(score.argmax(), score.shape)
            side = f"{grammar.ARM_LABELS[arm]} " if score.shape[1] == 2 else ""
            yield _motion(data, seen[best]) | {"words": side + words}


def _later(data: Dataset, sample: Sample) -> Sample:
    return data.train.sample_at(sample.episode, sample.frame + round(data.info.fps))


def _motion(data: Dataset, sample: Sample) -> Card:
    later = _later(data, sample)
    seconds = (later.frame - sample.frame) / data.info.fps
    pictures = []
    for camera, before, after in zip(sample.cameras, sample.images, later.images, strict=True):
        pictures += [_picture(before, f"{camera}, now"), _picture(after, f"{camera}, {seconds:.1f} s later")]
    action = ""
    if not sample.joints:
        action = grammar.write(windows.net_motion(sample.actions), sample.grippers, Conventions())
    return {
        "action": action,
        "instruction": sample.instruction[:300],
        "place": f"episode {sample.episode}, frame {sample.frame}",
        "pictures": pictures,
    }


def _picture(jpeg: bytes, label: str) -> dict[str, str]:
    return {"url": images.data_url(images.thumbnail(jpeg, IMAGE_SIZE)), "label": label}
