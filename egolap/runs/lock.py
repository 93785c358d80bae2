"""One job at a time in a run folder."""

import contextlib
import fcntl
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
from etils import epath

from egolap import files
from egolap.errors import JobError, UserError

LOCK = ".egolap-lock"
BEAT_SECONDS = 2.0
SILENT_BEATS = 10  # after which a lease counts as abandoned


def hold(run: epath.Path) -> contextlib.AbstractContextManager[Callable[[], None]]:
    """Locks a run folder. The context gives a function that raises if the folder is no longer this job's."""
    return _file_lock(run) if files.is_local(run) else lease(run)


def is_held(run: epath.Path) -> bool:
    """Whether a job is running in the folder."""
    if not (run / LOCK).exists():
        return False
    if not files.is_local(run):
        return time.time() - (run / LOCK).stat().mtime < BEAT_SECONDS * SILENT_BEATS
    try:
        # filelock opens its file for writing, which a read-only mount refuses. A shared lock needs only reading.
        with Path(run / LOCK).open("rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return False
    except BlockingIOError:
        return True
    except OSError:  # someone else's run, or a file system without locks
        return False


def _taken(run: epath.Path) -> UserError:
    return UserError(f"another job is running in {run}; stop it, or choose another --out")


@contextlib.contextmanager
def _file_lock(run: epath.Path) -> Iterator[Callable[[], None]]:
    """Locks a local folder. The kernel frees the lock when its owner dies."""
    try:
        lock = filelock.FileLock(run / LOCK).acquire(timeout=1)  # `is_held` takes it for an instant
    except filelock.Timeout:
        raise _taken(run) from None
    with lock:
        yield lambda: None


@contextlib.contextmanager
def lease(run: epath.Path) -> Iterator[Callable[[], None]]:
    """Takes a lease on a folder in an object store, which has no locks.

    The owner keeps changing a file and a newcomer watches it, so their clocks may differ.
    """
    file, owner, stop = run / LOCK, uuid.uuid4().hex, threading.Event()

    def read() -> str:
        return file.read_text() if file.exists() else ""

    def check() -> None:
        if not read().startswith(owner):
            raise JobError(f"another job has taken over {run}")

    def beat() -> None:
        while not stop.wait(BEAT_SECONDS):
            with contextlib.suppress(Exception):  # gcsfs raises plain ones. A lasting error meets the job's own check.
                check()
                file.write_text(f"{owner} {time.time()}")

    if seen := read():
        for _ in range(SILENT_BEATS):
            time.sleep(BEAT_SECONDS)
            if read() not in (seen, ""):
                raise _taken(run)
    file.write_text(owner)
    time.sleep(BEAT_SECONDS)  # of two jobs that start together, the later writer wins
    if not read().startswith(owner):
        raise _taken(run)
    heartbeat = threading.Thread(target=beat, daemon=True)
    heartbeat.start()
    try:
        yield check
    finally:
        stop.set()
        heartbeat.join(BEAT_SECONDS * SILENT_BEATS)
        if read().startswith(owner):
            file.unlink()
