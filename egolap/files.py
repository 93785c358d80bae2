"""Local and `gs://` paths, and writing so that a crash leaves either the old file or the new one."""

import contextlib
import fnmatch
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock
from etils import epath

from egolap.errors import UserError

PathLike = str | os.PathLike[str]
PARTIAL = ".partial"


def path(location: PathLike) -> epath.Path:
    """Converts a location to an absolute local path, or a `gs://` one."""
    if is_local(location):
        return epath.Path(Path(location).expanduser().absolute())
    import fsspec.config  # slow to import, and local paths do not need it

    # By default gcsfs keeps a folder's listing for ever, and so never sees what another process has saved since.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return epath.Path(location)


def is_local(location: PathLike) -> bool:
    """Returns whether a location is a file system path, and not a URL."""
    return "://" not in os.fspath(location)


def is_inside(location: PathLike, folder: PathLike) -> bool:
    """Returns whether `location` is `folder` or lies in it, whatever links lead to either."""
    inner, outer = (Path(each).resolve() if is_local(each) else Path(each) for each in (location, folder))
    return inner.is_relative_to(outer)


def children(folder: epath.Path, pattern: str) -> list[epath.Path]:
    """Lists the entries whose names match, sorted. etils' `glob` would take the folder's name for a pattern too."""
    entries = folder.iterdir() if folder.is_dir() else ()
    return sorted(entry for entry in entries if fnmatch.fnmatchcase(entry.name, pattern))


def is_writable(location: PathLike) -> bool:
    """Returns whether a file or folder could be made at `location`. A bucket is assumed to be writable."""
    if not is_local(location):
        return True
    nearest = next(each for each in Path(location).absolute().parents if each.exists())
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def local(location: PathLike) -> Path:
    """Resolves a location to a local path, and refuses a URL."""
    if not is_local(location):
        raise UserError(f"{location} must be on a local or mounted file system; copy the result afterwards")
    return Path(location).expanduser().resolve()


def write_atomic(file: epath.Path, content: bytes) -> None:
    """Writes a file so that a reader, even after a crash, sees all of the old content or all of the new."""
    if not is_local(file):
        file.write_bytes(content)  # an object appears whole or not at all
        return
    partial = Path(file).with_name(f".{file.name}.partial")
    partial.write_bytes(content)
    flush(partial)
    partial.replace(file)
    flush(file.parent)


def check_free(out: Path) -> None:
    """Refuses an output folder that holds anything but our own unfinished work."""
    if out.exists() and (not out.is_dir() or any(entry.name != PARTIAL for entry in out.iterdir())):
        raise UserError(f"{out} already exists; choose another --out, or remove it")


@contextlib.contextmanager
def new_folder(out: PathLike) -> Iterator[Path]:
    """Yields a folder whose content moves to `out` only once it is complete. A failure leaves nothing behind."""
    out = local(out)
    with work_folder(out) as work:
        folder = work / "new"
        shutil.rmtree(folder, ignore_errors=True)  # what a killed job left
        folder.mkdir()
        try:
            yield folder
        except BaseException:
            shutil.rmtree(work)
            raise
        publish(folder, out)


@contextlib.contextmanager
def work_folder(out: Path) -> Iterator[Path]:
    """Yields a locked scratch folder in which to make `out`. It outlasts a failure, so that the work can resume."""
    check_free(out)
    # An empty folder that exists may be a mount point or someone's working folder, so it is filled, not replaced.
    work = out / PARTIAL if out.exists() else out.with_name(f".{out.name}{PARTIAL}")
    work.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(work / "lock", timeout=0):
            yield work
            shutil.rmtree(work)
    except filelock.Timeout:
        raise UserError(f"another job is preparing {out}; wait for it") from None


def publish(folder: Path, out: Path) -> None:
    """Moves finished work from within `work_folder(out)` to `out`."""
    if not out.exists():
        folder.rename(out)
        return
    check_free(out)
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.suffix == ".json"):  # a manifest comes last
        entry.rename(out / entry.name)


def flush(*locations: PathLike) -> None:
    """Syncs local files or folders to disk, so that they survive a power cut."""
    for location in filter(is_local, locations):
        descriptor = os.open(location, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
