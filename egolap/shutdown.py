"""Ending a process while one of its threads is still inside a call that cannot be interrupted."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Iterator


class Abandonable(threading.Thread):
    """For a call that the process may have to leave unfinished."""


@contextlib.contextmanager
def leaving_calls_behind() -> Iterator[None]:
    """Keeps the exit status. Tearing down the interpreter aborts the process if a thread is still inside XLA."""
    status = 1

    @atexit.register  # it runs after pending saves, and after the handlers that are registered later
    def leave() -> None:
        if any(isinstance(thread, Abandonable) for thread in threading.enumerate()):
            sys.stdout.flush()
            os._exit(status)

    try:
        yield
        status = 0
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise
