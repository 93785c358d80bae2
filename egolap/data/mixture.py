"""A weighted mixture of datasets. A single dataset is a mixture of one."""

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
MAX_DATASETS = 1024


class Member(Settings):
    """One dataset in a mixture's file. Its `share` is its weight in each batch."""

    share: NonNegativeFloat
    """Relative to the others'. 0 leaves the dataset out."""
    path: str = ""
    """Relative to the mixture's file. By default, the dataset's name."""


def _number_as_share(member: Any) -> Any:
    return member if isinstance(member, dict) else {"share": member}


class MixtureFile(Settings):
    """A mixture's TOML file, in which `name = 2` is short for `name = { share = 2 }`."""

    sets: dict[str, Annotated[Member, BeforeValidator(_number_as_share)]]


class ConcatenatedSplit:
    """The samples of several splits, one after another. `shares` are the splits' mixture weights."""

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
        """Picks at most `count` positions: by weight as far as each split lasts, and evenly spaced within it."""
        sizes = np.diff(self._starts)
        total = min(count, len(self))
        taken = np.zeros(len(self.splits), int)
        while taken.sum() < total:
            remaining = total - taken.sum()
            weights = np.where(taken < sizes, self.shares, 0)
            # Rounding the running total makes the parts add up to `remaining`.
            bounds = (np.cumsum(weights) / weights.sum() * remaining).round().astype(int)
            taken = np.minimum(sizes, taken + np.diff(bounds, prepend=0))
        positions = []
        for split, first, size in zip(self.splits, self._starts[:-1], taken.tolist(), strict=True):
            positions += [first + position for position in split.evenly_spaced(size)]
        return positions


class Mixture:
    """Datasets by name (`sets`), their weights (`shares`), and their concatenated `train` and `heldout` splits."""

    def __init__(self, location: PathLike, validation_episodes: int = 0) -> None:
        """Opens `location`, which is a prepared dataset or a TOML file that lists some.

        Up to `validation_episodes` of each dataset's training episodes go from `train` to `validation`. If none do,
        `validation` is `heldout`, which may then be watched but must not be chosen by.
        """
        self.location = Path(location).expanduser().absolute()
        if self.location.is_file():
            members = _members(self.location)
            self.sets = {
                name: Dataset(self.location.parent / Path(member.path or name).expanduser(), name)
                for name, member in members.items()
            }
            total = sum(member.share for member in members.values())
            self.shares = [member.share / total for member in members.values()]
        else:
            only = Dataset(self.location)
            self.sets, self.shares = {only.name: only}, [1.0]
        training, set_aside = zip(*(each.set_aside(validation_episodes) for each in self.sets.values()), strict=True)
        self.train = ConcatenatedSplit(training, self.shares)
        self.heldout = ConcatenatedSplit([each.heldout for each in self.sets.values()], self.shares)
        self.has_validation_episodes = any(map(len, set_aside))
        self.validation = ConcatenatedSplit(set_aside, self.shares) if self.has_validation_episodes else self.heldout

    @property
    def digest(self) -> str:
        """A checksum of the datasets and their weights. For a single dataset, it is that dataset's own."""
        digests = [dataset.digest for dataset in self.sets.values()]
        if len(digests) == 1:
            return digests[0]
        return xxhash.xxh3_128_hexdigest(repr([digests, self.shares]).encode())

    @property
    def cameras(self) -> int:
        """The most cameras that any sample has."""
        return max(len(each.info.cameras) for each in self.sets.values())

    def verify(self) -> None:
        """Looks for missing and damaged files, with one dataset's budget divided among all of them."""
        for each in self.sets.values():
            each.verify(1 / len(self.sets))

    def require_language(self, command: str) -> None:
        """Refuses any dataset in joint space, for a command that needs language actions."""
        for each in self.sets.values():
            each.require_language(command)

    def summary(self) -> dict[str, Any]:
        """Describes the data for printing: a single dataset in full, or a row for each of a mixture's."""
        summaries = [each.summary() for each in self.sets.values()]
        if not self.location.is_file():
            return summaries[0]
        keys = ("category", "frame", "episodes", "train_windows", "heldout_windows")
        rows = []
        for name, weight, summary in zip(self.sets, self.shares, summaries, strict=True):
            rows.append({"name": name, "share": weight} | {key: summary[key] for key in keys})
        return {"sets": rows}


def load_dataset(location: PathLike) -> Mixture:
    """Open a prepared dataset, or a mixture's file. Its `train` and `heldout` are sequences of `Sample`s."""
    return Mixture(location)


def _members(file: Path) -> Mapping[str, Member]:
    listed = MixtureFile.parse(loading.read_extended(file, PRESETS), str(file)).sets
    members = {name: member for name, member in listed.items() if member.share}
    if not 0 < len(members) <= MAX_DATASETS:
        raise UserError(f"{file}: [sets] needs from 1 to {MAX_DATASETS} sets with a share above zero")
    return members
