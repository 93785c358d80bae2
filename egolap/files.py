"""Reading what people typed, and writing so that a crash leaves the old file or the new one."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock
from etils import epath

from egolap.errors import UserError

PathLike = str | os.PathLike[str]


def path(location: PathLike) -> epath.Path:
    """An absolute local path, or a `gs://` one."""
    return epath.Path(Path(location).expanduser().absolute() if is_local(location) else location)


def is_local(location: PathLike) -> bool:
    return "://" not in os.fspath(location)


def local(location: PathLike) -> Path:
    if not is_local(location):
        raise UserError(f"{location} must be on a local or mounted file system; copy the result afterwards")
    return Path(location).expanduser().absolute()


def write_atomic(file: epath.Path, content: bytes) -> None:
    if not is_local(file):
        file.write_bytes(content)  # an object appears whole or not at all
        return
    partial = Path(file).with_name(f".{file.name}.partial")
    partial.write_bytes(content)
    flush(partial)
    partial.replace(file)
    flush(file.parent)


def check_free(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists; choose another --out, or remove it")


@contextlib.contextmanager
def new_folder(out: PathLike) -> Iterator[Path]:
    """A folder that moves to `out` only once it is whole."""
    check_free(out := local(out))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
        (folder := Path(scratch, "new")).mkdir()
        yield folder
        folder.rename(out)


@contextlib.contextmanager
def work_folder(out: Path) -> Iterator[Path]:
    """Where `out` is made. It outlasts a failure, so that the work can resume."""
    check_free(out)
    (work := out.with_name(f".{out.name}.partial")).mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(work / "lock", timeout=0):
            yield work
            shutil.rmtree(work)
    except filelock.Timeout:
        raise UserError(f"another job is preparing {out}; wait for it") from None


def flush(*locations: PathLike) -> None:
    """Make files or folders survive a power cut."""
    for location in filter(is_local, locations):
        descriptor = os.open(location, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
