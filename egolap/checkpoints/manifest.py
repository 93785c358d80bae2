"""Finding and checking checkpoints. A checkpoint exists once its manifest does, which is written last."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import pydantic
import xxhash
from etils import epath

from egolap import files
from egolap.checkpoints import checksums
from egolap.config.base import Settings
from egolap.config.model import Conventions, ModelConfig
from egolap.config.target import Actions
from egolap.data import contract
from egolap.data.embodiments import Embodiment
from egolap.data.mixture import Mixture
from egolap.data.processor import Processor
from egolap.errors import UserError
from egolap.language.tokens import Tokenizer

FORMAT = 2
MANIFEST, TOKENIZER, WEIGHTS, STATE = "checkpoint.json", "tokenizer.json", "weights", "state"
BEST = "best"  # within a run, a folder like a run's, which keeps one checkpoint
LAST_SAVED = "last-saved-step"  # within a run; it outlasts the checkpoints, so that their absence is noticed
ATTEMPTS = 5  # to read the newest checkpoint of a run that keeps replacing it
log = logging.getLogger(__name__)


class DamagedError(UserError):
    """A checkpoint's file is missing, unreadable, or does not match its checksum."""


class PrunedError(UserError):
    """A running job removed the checkpoint while it was being read."""

    def __init__(self, folder: epath.Path) -> None:
        super().__init__(f"{folder} was removed by its run while it was being read; try again, or copy it first")


class ModelMetadata(Settings):
    """All that is needed, besides weights, to use a model."""

    model: ModelConfig
    conventions: Conventions
    embodiments: dict[str, Embodiment]
    tokenizer: str = pydantic.Field(repr=False)
    actions: Actions = "language"
    expert_trained: bool = True
    trained_episodes: list[str] = pydantic.Field([], repr=False)
    """Fingerprints of some episodes of each dataset in its training, by which `eval` knows that it has seen them."""

    @property
    def has_expert(self) -> bool:
        """Whether it has an action expert that was trained for its robots."""
        return bool(self.embodiments) and self.expert_trained

    @property
    def pretrained(self) -> bool:
        """Whether it has been trained on this project's prompt."""
        return bool(self.embodiments) and self.conventions.prompt == "lap"

    @property
    def has_language_actions(self) -> bool:
        """Whether it has been trained on language actions."""
        has_poses = not all(robot.joints for robot in self.embodiments.values())
        return self.pretrained and self.actions == "language" and has_poses

    def processor(self, data: Mixture | None = None, trained_on: bool = False) -> Processor:
        """Builds the processor for the checkpoint's own robots, or for `data`; see `contract.robots_for_datasets`."""
        robots = contract.robots_for_datasets(self.embodiments, data, trained_on) if data else self.embodiments
        for name, robot in robots.items():
            if robot.action_size > self.model.expert.size:
                raise UserError(f"{name} has {robot.action_size} action columns, which is over model.expert.size")
        return Processor(Tokenizer(self.tokenizer, self.conventions, self.model.trunk), self.model, robots)

    def having_seen(self, data: Mixture) -> Self:
        """Returns this metadata, for a model that has also been trained on `data`."""
        seen = [each for dataset in data.sets.values() for each in dataset.train.fingerprints().values()]
        return self.model_copy(update={"trained_episodes": list(dict.fromkeys([*self.trained_episodes, *seen]))})


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A committed checkpoint, as its manifest describes it. `store` reads its arrays."""

    folder: epath.Path
    format: int
    step: int
    weights_digest: str
    metadata: ModelMetadata
    digests: dict[str, str]  # of each file

    @classmethod
    def open(cls, location: files.PathLike) -> Self:
        """Reads the manifest and the tokenizer. `verify` checks the files' checksums."""
        folder = files.path(location)
        try:
            fields = json.loads((folder / MANIFEST).read_bytes())
            if fields["format"] > FORMAT:
                raise UserError(f"{folder} has format {fields['format']}, and this egolap reads {FORMAT}; upgrade it")
            if fields.pop("digest") != _digest_fields(fields):
                raise ValueError("its digest differs")
            if fields["format"] == 1:  # its own robots were trained on clipped actions, and imported ones were not
                for robot in fields["card"]["embodiments"].values():
                    robot["clipped"] = bool(robot.get("category"))
            metadata = ModelMetadata(**fields["card"], tokenizer=(folder / TOKENIZER).read_text())
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            check_not_pruned(folder)
            raise DamagedError(f"{folder} is damaged: {MANIFEST} or {TOKENIZER} is unreadable") from None
        return cls(
            folder=folder,
            format=fields["format"],
            step=fields["step"],
            weights_digest=fields["weights_digest"],
            metadata=metadata,
            digests=fields["files"],
        )

    def verify(self, state: bool, committed: bool = True) -> Self:
        """Checks the checksum of every file that will be used. The optimiser's `state` matters only for resuming."""
        if altered := checksums.mismatches(self.folder, self._files(state)):
            if committed:
                check_not_pruned(self.folder)
            raise DamagedError(f"{self.folder} is damaged: {altered[0]} is missing or altered")
        return self

    def copy(self, folder: epath.Path, state: bool) -> None:
        """Replace `folder` with a copy, which is read back before it counts as a checkpoint."""
        if files.is_inside(self.folder, folder):
            raise UserError(f"{self.folder} cannot be copied over itself; choose another --out")
        folder.rmtree(missing_ok=True)
        for name in self._files(state):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).copy(folder / name)
        dataclasses.replace(self, folder=folder).verify(state, committed=False)
        commit(folder, self.step, self.weights_digest, self.metadata)

    def _files(self, state: bool) -> dict[str, str]:
        return {name: digest for name, digest in self.digests.items() if state or not name.startswith(f"{STATE}/")}


def commit(
    folder: epath.Path, step: int, weights_digest: str, metadata: ModelMetadata, recorded: dict[str, str] | None = None
) -> None:
    """Turn a folder of arrays into a checkpoint. `recorded` has the checksums that other hosts have taken."""
    (folder / TOKENIZER).write_text(metadata.tokenizer)
    recorded = recorded or {}
    others = [file for file in checksums.walk(folder) if file.relative_to(folder).as_posix() not in recorded]
    files.flush(folder.parent)
    fields = {
        "format": FORMAT,
        "step": step,
        "weights_digest": weights_digest,
        "card": metadata.model_dump(exclude={"tokenizer"}),
        "files": recorded | checksums.record(folder, others),
    }
    files.write_atomic(folder / MANIFEST, json.dumps(fields | {"digest": _digest_fields(fields)}, indent=1).encode())


def step_folder(run: epath.Path, step: int) -> epath.Path:
    """Returns where a run's checkpoint of `step` goes."""
    return run / "checkpoints" / f"step-{step:06d}"


def saved_steps(run: epath.Path, committed: bool = True) -> list[int]:
    """Lists a run's checkpoint steps in order. With `committed=False`, partly written ones count too."""
    folders = (run / "checkpoints").iterdir() if (run / "checkpoints").is_dir() else ()
    found = {folder.name.removeprefix("step-"): folder for folder in folders if folder.name.startswith("step-")}
    steps = []
    for number, folder in found.items():
        if number.isdecimal() and (not committed or (folder / MANIFEST).exists()):
            steps.append(int(number))
    return sorted(steps)


def last_saved_step(run: epath.Path) -> int:
    """Returns the step of the run's latest save, or 0 if it has recorded none."""
    text = (run / LAST_SAVED).read_text() if (run / LAST_SAVED).exists() else ""
    return int(text) if text.strip().isdecimal() else 0


def record_saved_step(run: epath.Path, step: int) -> None:
    """Records the step of the run's latest save."""
    files.write_atomic(run / LAST_SAVED, f"{step}\n".encode())


def remove(folder: epath.Path) -> None:
    """Delete a checkpoint, its manifest first, so that half of one never looks complete."""
    (folder / MANIFEST).unlink(missing_ok=True)
    folder.rmtree()


def check_not_pruned(folder: epath.Path) -> None:
    """Raises `PrunedError` if a read failed because the checkpoint's run has just removed it."""
    if not (folder / MANIFEST).exists():
        raise PrunedError(folder)


def despite_pruning[T](read: Callable[[], T]) -> T:
    """Calls `read`, and tries again if a running job removes the checkpoint under it."""
    for _ in range(ATTEMPTS - 1):
        with contextlib.suppress(PrunedError):
            return read()
    return read()


def find(location: files.PathLike, state: bool = False, best: bool = True) -> Checkpoint:
    """Verify and open the checkpoint at `location`. Of a run, take the best if it keeps one, and else the newest.

    With `state`, the optimiser's state is verified too. The best checkpoint has none, so that gives the newest.
    """
    try:
        return despite_pruning(lambda: Checkpoint.open(_locate(location, best and not state)).verify(state))
    except DamagedError as error:
        raise UserError(f"{error}; restore it, or name another checkpoint") from None


def _locate(location: files.PathLike, best: bool) -> epath.Path:
    folder = files.path(location)
    if (folder / MANIFEST).exists():
        return folder
    kept = saved_steps(folder / BEST) if best else []
    if kept:
        _report_choice(str(location), kept[-1])
        return step_folder(folder / BEST, kept[-1])
    steps = saved_steps(folder)
    if not steps:
        raise UserError(f"{location} is not a checkpoint, nor a run that has one; give what `pretrain` wrote")
    return step_folder(folder, steps[-1])


@functools.cache  # once for each run
def _report_choice(run: str, step: int) -> None:
    log.info("using the best checkpoint of %s: %s", run, f"step {step}" if step else "its start, which no step beat")


def retire_best(run: epath.Path) -> None:
    """Stop offering a run's best checkpoint, once the run trains on without comparing against it."""
    for step in saved_steps(run / BEST):
        aside = run / f"best-until-then-{step:06d}-{os.urandom(2).hex()}"
        Checkpoint.open(step_folder(run / BEST, step)).copy(aside, state=False)
        remove(step_folder(run / BEST, step))
        log.warning("nothing is selected any more, so the best checkpoint so far moves to %s", aside.name)


def newest_valid(run: epath.Path) -> Checkpoint | None:
    """Finds the newest checkpoint that verifies. Damaged ones are reported and set aside, never deleted."""
    damaged: dict[int, DamagedError] = {}
    for step in reversed(saved_steps(run)):
        try:
            checkpoint = Checkpoint.open(step_folder(run, step)).verify(state=True)
        except DamagedError as error:
            damaged[step] = error
            continue
        for bad, reason in damaged.items():
            aside = run / "checkpoints" / f"damaged-{bad:06d}-{os.urandom(2).hex()}"
            step_folder(run, bad).rename(aside)
            log.warning("%s; moved it to %s, and resuming from step %d", reason, aside.name, step)
        return checkpoint
    if damaged:
        raise UserError(f"{damaged[max(damaged)]}, and no older one is whole; restore it, or choose another --out")
    return None


def _digest_fields(fields: dict) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(fields, sort_keys=True).encode())
