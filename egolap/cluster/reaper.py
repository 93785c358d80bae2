"""A small process that clears up a private Ray cluster when its driver ends, even by SIGKILL.

Left alone, Ray's agents outlive a killed driver by over a minute, and a stopped actor and the files stay for ever.
"""

import contextlib
import os
import select
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator

import psutil

POLL_SECONDS = 0.5
LEAVE_SECONDS = 30


@contextlib.contextmanager
def watching(folder: str) -> Iterator[Callable[[], object]]:
    """Starts the reaper, which kills the cluster and removes `folder` when the block or this process ends.

    The cluster is the children that this process starts until it calls the yielded function.
    """
    others = [str(child.pid) for child in psutil.Process().children()]
    command = [sys.executable, "-P", __file__, folder, str(os.getpid()), *others]
    reaper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    pipe = reaper.stdin
    assert pipe is not None
    try:
        yield lambda: os.write(pipe.fileno(), b".")
    finally:
        pipe.close()
        reaper.wait(LEAVE_SECONDS)


def _watch(folder: str, driver: psutil.Process, others: set[int]) -> None:
    """Tracks the cluster's processes until the driver's pipe closes, and then kills them."""
    known: set[psutil.Process] = set()
    starting = True
    while True:
        readable = select.select([sys.stdin], [], [], POLL_SECONDS)[0]
        with contextlib.suppress(psutil.Error):
            if starting:
                known |= {child for child in driver.children() if child.pid not in others}
        known = {each for each in known if each.is_running()}  # which also tells a reused pid
        parents = {each.pid for each in known}
        known |= {each for each in psutil.process_iter(["ppid"]) if each.info["ppid"] in parents}
        if readable and not os.read(sys.stdin.fileno(), 1):  # the pipe closes when the driver does
            break
        starting = starting and not readable
    for each in known:
        with contextlib.suppress(psutil.Error):
            each.kill()
    psutil.wait_procs(list(known), timeout=2)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _watch(sys.argv[1], psutil.Process(int(sys.argv[2])), {os.getpid(), *map(int, sys.argv[3:])})
