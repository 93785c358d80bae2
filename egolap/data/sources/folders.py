"""Finding a recording's files among what operating systems and tools leave beside them."""

from collections.abc import Callable
from pathlib import Path

DEPTH = 4  # of folders, within which files are looked for
LITTER = {"__macosx", "@eadir", "$recycle.bin", "#recycle", "system volume information", "lost+found"}


def entries(folder: Path) -> list[Path]:
    """What a folder holds, in order, without litter. Hidden files include the ._ copies that macOS makes."""
    inside = folder.iterdir() if folder.is_dir() else ()
    return sorted(each for each in inside if not each.name.startswith(".") and each.name.lower() not in LITTER)


def find(place: Path, wanted: Callable[[Path], bool], depth: int = DEPTH) -> list[Path]:
    """`place` itself if it is wanted, and else whatever under it is."""
    if wanted(place):
        return [place]
    return [found for entry in (entries(place) if depth else ()) for found in find(entry, wanted, depth - 1)]


def with_suffix(place: Path, suffix: str) -> list[Path]:
    """The files under `place` that end so. One that is a broken link counts, so that it is reported as missing."""
    return find(place, lambda path: path.suffix == suffix and not path.is_dir())
