"""Finding a recording's files among what operating systems and tools leave beside them."""

from collections.abc import Callable
from pathlib import Path

DEPTH = 4  # of folders, within which files are looked for
SYSTEM_FOLDERS = {"__macosx", "@eadir", "$recycle.bin", "#recycle", "system volume information", "lost+found"}


def entries(folder: Path) -> list[Path]:
    """Lists a folder, sorted, without system folders or hidden files, such as the ._ copies that macOS makes."""
    inside = folder.iterdir() if folder.is_dir() else ()
    return sorted(each for each in inside if not each.name.startswith(".") and each.name.lower() not in SYSTEM_FOLDERS)


def find(place: Path, wanted: Callable[[Path], bool], depth: int = DEPTH) -> list[Path]:
    """Returns `place` itself if it is wanted, and otherwise all that is wanted within `depth` levels under it."""
    if wanted(place):
        return [place]
    found = []
    if depth:
        for entry in entries(place):
            found += find(entry, wanted, depth - 1)
    return found


def with_suffix(place: Path, suffix: str) -> list[Path]:
    """Finds the files under `place` with this suffix. A broken link counts, so that it is reported as missing."""
    return find(place, lambda path: path.suffix == suffix and not path.is_dir())
