"""Runs a command in a child process, for work that must not share this one's devices or memory."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import psutil

from egolap.errors import JobError, UserError

EGOLAP = (sys.executable, "-m", "egolap")
LONGEST_REASON = 500


def json_of(command: Sequence[str], environment: Mapping[str, str] | None = None, seconds: float | None = None) -> Any:
    """Returns the JSON that a command prints last. If it fails, the last line of its errors is raised.

    After `seconds`, or if this process is interrupted, the child is killed with all that it started.
    """
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(command, env={**os.environ, **(environment or {})}, **pipes) as child:
        try:
            out, err = child.communicate(timeout=seconds)
        except BaseException as error:
            for process in (*child.children(recursive=True), child):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            if isinstance(error, subprocess.TimeoutExpired):
                raise JobError(f"gave no answer within {max(0, error.timeout):.0f} s") from None
            raise
    if child.returncode:
        reason = err.strip().rpartition("\n")[2].removeprefix("error: ")[:LONGEST_REASON]
        raise (UserError if child.returncode == 2 else JobError)(reason or f"ended with status {child.returncode}")
    return json.loads(out.splitlines()[-1])
