"""Several sets, with the share of each batch that each one fills. A single set is a mixture of one."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import xxhash
from pydantic import BeforeValidator, NonNegativeFloat

from egolap.config import loading
from egolap.config.base import Settings
from egolap.data.dataset import Dataset, Sample, Split
from egolap.errors import UserError
from egolap.files import PathLike

PRESETS = Path(__file__).parent / "mixtures"
MAX_SETS = 1024


class Member(Settings):
    share: NonNegativeFloat
    """Relative to the others'. 0 leaves the set out."""
    path: str = ""
    """Relative to the mixture's file. By default, the set's name."""


class Recipe(Settings):
    sets: dict[str, Annotated[Member, BeforeValidator(lambda x: x if isinstance(x, dict) else {"share": x})]]


class ConcatenatedSplit:
    """The windows of several splits, one after another."""

    def __init__(self, splits: Sequence[Split], shares: Sequence[float]) -> None:
        self.splits, self.shares = splits, shares
        self._starts = [0, *itertools.accumulate(map(len, splits))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, position: int) -> Sample:
        if not 0 <= position < len(self):
            raise IndexError(position)
        slot = bisect.bisect_right(self._starts, position) - 1
        return self.splits[slot][position - self._starts[slot]]

    def evenly_spaced(self, count: int) -> list[int]:
        """At most `count` positions: by share as far as each split lasts, and evenly spaced within it."""
        sizes, taken = np.diff(self._starts), np.zeros(len(self.splits), int)
        while (left := min(count, len(self)) - taken.sum()) > 0:
            shares = np.where(taken < sizes, self.shares, 0)
            more = np.diff((np.cumsum(shares) / shares.sum() * left).round().astype(int), prepend=0)
            taken = np.minimum(sizes, taken + more)
        parts = zip(self.splits, self._starts, taken.tolist(), strict=False)
        return [first + position for split, first, size in parts for position in split.evenly_spaced(size)]


class Mixture:
    def __init__(self, location: PathLike) -> None:
        """`location` is a prepared set, or a TOML file that lists some."""
        self.location = Path(location).expanduser().absolute()
        if self.location.is_file():
            members = _members(self.location)
            self.sets = {
                name: Dataset(self.location.parent / Path(m.path or name).expanduser(), name)
                for name, m in members.items()
            }
            total = sum(member.share for member in members.values())
            self.shares = [member.share / total for member in members.values()]
        else:
            only = Dataset(self.location)
            self.sets, self.shares = {only.name: only}, [1.0]
        self.train = ConcatenatedSplit([each.train for each in self.sets.values()], self.shares)
        self.heldout = ConcatenatedSplit([each.heldout for each in self.sets.values()], self.shares)

    @property
    def digest(self) -> str:
        digests = [each.digest for each in self.sets.values()]
        return digests[0] if len(digests) == 1 else xxhash.xxh3_128_hexdigest(repr([digests, self.shares]).encode())

    @property
    def cameras(self) -> int:
        """The most that a window has."""
        return max(len(each.info.cameras) for each in self.sets.values())

    def verify(self) -> None:
        for each in self.sets.values():
            each.verify(1 / len(self.sets))

    def summary(self) -> dict[str, Any]:
        summaries = [each.summary() for each in self.sets.values()]
        if not self.location.is_file():
            return summaries[0]
        keys = ("category", "frame", "episodes", "train_windows", "heldout_windows")
        rows = zip(self.sets, self.shares, summaries, strict=True)
        return {
            "sets": [{"name": name, "share": share} | {key: each[key] for key in keys} for name, share, each in rows]
        }


def _members(file: Path) -> Mapping[str, Member]:
    listed = Recipe.parse(loading.read_extended(file, PRESETS), str(file)).sets
    members = {name: member for name, member in listed.items() if member.share}
    if not 0 < len(members) <= MAX_SETS:
        raise UserError(f"{file}: [sets] needs from 1 to {MAX_SETS} sets with a share above zero")
    return members
