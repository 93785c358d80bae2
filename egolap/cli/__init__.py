"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import logging
import signal
import sys

from egolap import process, shutdown
from egolap.errors import JobError, StoppedError, UserError


@shutdown.leaving_calls_behind()
def main() -> None:
    """Runs the command line, and turns each expected error into one line and an exit status."""
    process.restart_with_huge_pages()
    process.tune()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that scratch folders are removed
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(message)s"))
    log = logging.getLogger("egolap")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    for name in ("absl", "asyncio"):  # Orbax logs a failed write once for each array, and then raises it
        logging.getLogger(name).setLevel(logging.CRITICAL)
    from egolap.cli.commands import app

    try:
        app()
    except StoppedError as error:
        sys.exit(128 + error.signal)
    except (UserError, JobError, OSError) as error:
        log.error("error: %s", " ".join(str(error).splitlines()))
        mistaken = UserError | FileNotFoundError | NotADirectoryError | IsADirectoryError | PermissionError
        sys.exit(2 if isinstance(error, mistaken) else 1)
