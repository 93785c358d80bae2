"""The interface of a recording's reader, and the record that it returns."""

import abc
import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import numpy as np
from jaxtyping import Float

from egolap.errors import UserError

LFS_POINTER = b"version https://git-lfs"
Pictures = Callable[[int], Iterable[bytes]]  # a JPEG for each frame, given the longest side that it may have


@dataclass(frozen=True, kw_only=True)
class Recording:
    """One episode in its publisher's terms. A column has a row for each frame, and is read when it is called."""

    frames: int
    fps: float | None
    columns: Mapping[str, Callable[[], np.ndarray]]
    cameras: Mapping[str, Pictures]
    instructions: Sequence[str]  # one for each frame
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of a column's values, where they are given
    times_s: Float[np.ndarray, " T"] | None = None  # of each frame, if the format stamps them
    intrinsics: Float[np.ndarray, "3 3"] | None = None  # of the base camera, if the format records them


class Source(abc.ABC):
    """A reader of one recording, whose episodes are numbered by `indices`."""

    FORMAT: ClassVar[str]
    root: Path
    indices: Sequence[int]
    absent: Sequence[str] = ()  # cameras that are declared, but have no files at all
    notes: Sequence[str] = ()  # what is there, but is not read
    problems: Sequence[str] = ()  # damage or contradictions by which episodes are lost
    robot = ""  # the robot's type or the dataset's name, if the format records one
    stamp = ""  # changes when metadata that all episodes share does

    @abc.abstractmethod
    def read(self, index: int) -> Recording:
        """Reads one episode."""

    @abc.abstractmethod
    def files(self, index: int, cameras: Collection[str]) -> list[Path]:
        """Lists the files that an episode needs for its poses and `cameras`, whether or not they exist."""


class Files(Source):
    """A source with one file for each episode, numbered in the order of their paths."""

    def __init__(self, root: Path, episodes: list[Path]) -> None:
        self.root, self.episodes, self.indices = root, episodes, range(len(episodes))

    def files(self, index: int, cameras: Collection[str]) -> list[Path]:
        """Lists the episode's one file."""
        return [self.episodes[index]]


@contextlib.contextmanager
def reading(file: Path, *errors: type[Exception]) -> Iterator[None]:
    """Turns a library's error about `file` into a one-line `UserError`. `errors` are further types to catch."""
    caught: tuple[type[Exception], ...] = (OSError, ValueError, LookupError, TypeError, *errors)
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"{file} is missing; complete the download") from None
    except caught as error:
        if _is_lfs_pointer(file):
            raise UserError(f"{file} is a Git LFS pointer, not the file itself; run `git lfs pull` there") from None
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise UserError(f"{file} is damaged ({reason:.160}); fetch it again") from None


def _is_lfs_pointer(file: Path) -> bool:
    with contextlib.suppress(OSError), file.open("rb") as stream:
        return stream.read(len(LFS_POINTER)) == LFS_POINTER
    return False
