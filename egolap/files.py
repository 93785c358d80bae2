"""Reading what people typed, and writing so that a crash leaves the old file or the new one."""

import os
from pathlib import Path

from etils import epath

PathLike = str | os.PathLike[str]


def path(location: PathLike) -> epath.Path:
    """An absolute local path, or a `gs://` one."""
    return epath.Path(Path(location).expanduser().absolute() if is_local(location) else location)


def is_local(location: PathLike) -> bool:
    return "://" not in os.fspath(location)


def write_atomic(file: epath.Path, content: bytes) -> None:
    if not is_local(file):
        file.write_bytes(content)  # an object appears whole or not at all
        return
    partial = Path(file).with_name(f".{file.name}.partial")
    partial.write_bytes(content)
    flush(partial)
    partial.replace(file)
    flush(file.parent)


def flush(*locations: PathLike) -> None:
    """Make files or folders survive a power cut."""
    for location in filter(is_local, locations):
        descriptor = os.open(location, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
