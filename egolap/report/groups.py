"""The groups that the browser shows: the best, a typical one and the worst, at several points of a run."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from egolap.data import images
from egolap.data.mixture import Mixture
from egolap.language import grammar
from egolap.runs.records import read_step

STEPS = 12
IMAGE_SIZE = 224
MAX_COMPLETIONS = 128
MAX_TEXT = 600  # characters
FIELDS = ("reward", "advantage", "translation_cost", "rotation_cost", "gripper_cost", "invalid_reason", "motion")


def pick_groups(files: Sequence[epath.Path], dataset: Mixture | None, marker: str = "") -> list[dict[str, Any]]:
    """Describe three groups from each of some evenly spaced steps' rollout files, the newest first.

    If completions begin with a rationale, `marker` is the text between that and the action.
    """
    shown = []
    for index in reversed(_evenly_spaced(len(files), STEPS)):
        rows = read_step(files[index]).drop_columns("tokens").to_pylist()
        groups = [list(group) for _, group in itertools.groupby(rows, lambda row: row["group"])]
        groups.sort(key=lambda group: -np.median([row["reward"] for row in group]))
        kinds = {len(groups) // 2: "typical", 0: "best", len(groups) - 1: "worst"}  # of few groups, these coincide
        shown += [_describe(groups[rank], kind, dataset, marker) for rank, kind in kinds.items()]
    return shown


def _evenly_spaced(count: int, most: int) -> list[int]:
    """At most `most` indices below `count`, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def _describe(rows: list[dict[str, Any]], kind: str, dataset: Mixture | None, marker: str) -> dict[str, Any]:
    first = rows[0]
    ranked = sorted(rows, key=lambda row: -row["reward"])
    source = dataset.sets.get(first["dataset"]) if dataset else None
    sample = source.train.sample_at(first["episode"], first["frame"]) if source else None
    target = grammar.parse(first["target"], [True] * grammar.count_arms(first["target"]))  # only its motion is drawn
    return {
        "kind": kind,
        **{key: first[key] for key in ("step", "episode", "frame", "target")},
        "instruction": first["instruction"][:MAX_TEXT],
        "motion": target,
        "images": [
            {"camera": camera, "url": images.data_url(images.thumbnail(jpeg, IMAGE_SIZE))}
            for camera, jpeg in (sample.observation.images.items() if sample else ())
        ],
        "completions": [
            {"rank": rank + 1}
            | _parts(ranked[rank]["completion"][-MAX_TEXT:], marker)
            | {key: ranked[rank][key] for key in FIELDS}
            for rank in _evenly_spaced(len(rows), MAX_COMPLETIONS)
        ],
    }


def _parts(completion: str, marker: str) -> dict[str, str]:
    """Parts a completion's rationale from its action. One that never got to its action is all rationale."""
    if not marker:
        return {"rationale": "", "action": completion}
    rationale, found, action = completion.rpartition(marker)
    return {"rationale": rationale, "action": action} if found else {"rationale": completion, "action": ""}
