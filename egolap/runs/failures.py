"""Videos of failed training episodes: the latest of each task, as `failures/TASK-STEP.webm`, with the task's index."""

from typing import NamedTuple

from etils import epath

from egolap import files
from egolap.runs.folder import RunFolder

FOLDER = "failures"


class Failure(NamedTuple):
    task: int
    step: int
    file: epath.Path


def write(run: RunFolder, task: int, step: int, webm: bytes) -> None:
    """Replace a task's video."""
    file = run.path / FOLDER / f"{task:03d}-{step:06d}.webm"
    file.parent.mkdir(exist_ok=True)
    files.write_atomic(file, webm)
    for old in files.children(file.parent, f"{task:03d}-*.webm"):
        if old != file:
            old.unlink()


def find(run: RunFolder) -> list[Failure]:
    """List the videos, in the order of their tasks."""
    found = files.children(run.path / FOLDER, "[0-9]*-[0-9]*.webm")
    return [Failure(int(file.stem.partition("-")[0]), int(file.stem.partition("-")[2]), file) for file in found]
