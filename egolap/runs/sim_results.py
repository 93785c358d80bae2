"""Closed-loop results in a run folder: `sim/KEY/episodes.json`, with a video of each task beside it."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import xxhash
from etils import epath

from egolap import files
from egolap.config.closed_loop import SimConfig
from egolap.errors import UserError

FOLDER, EPISODES = "sim", "episodes.json"


class SimResult(NamedTuple):
    """The episodes of one closed-loop evaluation of one checkpoint."""

    folder: epath.Path
    step: int
    purpose: str  # `eval`, or `selection` during a run
    settings: dict[str, Any]
    episodes: list[dict[str, Any]]  # `video` names a file, where there is one

    @property
    def success(self) -> float:
        """The fraction of episodes that succeeded."""
        return sum(each["success"] for each in self.episodes) / len(self.episodes)


def settings_of(config: SimConfig) -> dict[str, Any]:
    """Returns the settings that a result depends on."""
    return config.model_dump(include=set(SimConfig.model_fields) - {"workers", "python", "seconds"})


def place(home: epath.Path, policy: str, purpose: str, config: SimConfig) -> epath.Path:
    """Returns a result's folder, which is named by a hash of the policy's identity, the purpose and the settings."""
    return home / FOLDER / xxhash.xxh3_64_hexdigest(json.dumps([policy, purpose, settings_of(config)]).encode())


def write(
    folder: epath.Path, step: int, purpose: str, config: SimConfig, outcomes: Sequence[dict[str, Any]]
) -> SimResult:
    """Stores the episodes' outcomes and videos, and returns the result."""
    episodes = []
    for index, outcome in enumerate(outcomes):
        if outcome["video"]:
            (folder / f"{index}.webm").write_bytes(outcome["video"])
        episodes.append(outcome | {"video": f"{index}.webm" if outcome["video"] else None})
    fields = {"step": step, "purpose": purpose, "settings": settings_of(config), "episodes": episodes}
    files.write_atomic(folder / EPISODES, json.dumps(fields).encode())
    return read(folder)


def read(folder: epath.Path) -> SimResult:
    """Reads the result in `folder`."""
    try:
        return SimResult(folder, **json.loads((folder / EPISODES).read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{folder / EPISODES} is damaged; remove its folder") from None


def read_all(home: epath.Path) -> list[SimResult]:
    """Reads all of a run's results, in order of step."""
    found = [folder for folder in files.children(home / FOLDER, "*") if (folder / EPISODES).exists()]
    return sorted(map(read, found), key=lambda each: (each.step, str(each.folder)))
