"""Finding and checking checkpoints. A checkpoint exists once its manifest does, which is written last."""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import pydantic
import xxhash
from etils import epath

from egolap import files
from egolap.config.base import Settings
from egolap.config.model import Conventions, ModelConfig
from egolap.config.target import Actions
from egolap.data import contract
from egolap.data.embodiments import Embodiment
from egolap.data.loader import Encoder
from egolap.data.mixture import Mixture
from egolap.errors import UserError
from egolap.language.tokens import Codec

FORMAT = 2
MANIFEST, TOKENIZER, WEIGHTS, STATE = "checkpoint.json", "tokenizer.json", "weights", "state"
BEST = "best"  # within a run, a folder like a run's, which keeps one checkpoint
log = logging.getLogger(__name__)


class DamagedError(UserError):
    pass


class Card(Settings):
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
    def speaks(self) -> bool:
        """Whether it has been trained on language actions."""
        return self.pretrained and self.actions == "language"

    def encoder(self, data: Mixture, trained_on: bool = False) -> Encoder:
        """The processor for `data`, which must fit; see `contract.robots_for_datasets`."""
        robots = contract.robots_for_datasets(self.embodiments, data, trained_on)
        for name, robot in robots.items():
            if robot.action_size > self.model.expert.size:
                raise UserError(f"{name} has {robot.action_size} action columns, which is over model.expert.size")
        return Encoder(Codec(self.tokenizer, self.conventions), self.model.expert, robots)

    def having_seen(self, data: Mixture) -> Self:
        """This card, for a model that has also been trained on `data`."""
        seen = [each for dataset in data.sets.values() for each in dataset.train.fingerprints().values()]
        return self.model_copy(update={"trained_episodes": list(dict.fromkeys([*self.trained_episodes, *seen]))})


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    folder: epath.Path
    step: int
    weights_digest: str
    card: Card
    digests: dict[str, str]  # of each file

    @classmethod
    def open(cls, location: files.PathLike) -> Self:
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
            card = Card(**fields["card"], tokenizer=(folder / TOKENIZER).read_text())
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise DamagedError(f"{folder} is damaged: {MANIFEST} or {TOKENIZER} is unreadable") from None
        digests = fields["files"]
        return cls(
            folder=folder, step=fields["step"], weights_digest=fields["weights_digest"], card=card, digests=digests
        )

    def verify(self, state: bool) -> Self:
        """Read every file that will be used. The optimiser's `state` matters only for resuming."""
        for name, digest in self._files(state).items():
            if not (self.folder / name).exists() or _digest_file(self.folder / name) != digest:
                raise DamagedError(f"{self.folder} is damaged: {name} is missing or altered")
        return self

    def copy(self, folder: epath.Path, state: bool) -> None:
        folder.rmtree(missing_ok=True)
        for name in self._files(state):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).copy(folder / name)
        commit(folder, self.step, self.weights_digest, self.card)

    def _files(self, state: bool) -> dict[str, str]:
        return {name: digest for name, digest in self.digests.items() if state or not name.startswith(f"{STATE}/")}


def commit(folder: epath.Path, step: int, weights_digest: str, card: Card) -> None:
    """Turn a folder of arrays into a checkpoint."""
    (folder / TOKENIZER).write_text(card.tokenizer)
    found = list(_walk(folder))
    files.flush(*found, *{file.parent for file in found}, folder.parent)
    fields = {
        "format": FORMAT,
        "step": step,
        "weights_digest": weights_digest,
        "card": card.model_dump(exclude={"tokenizer"}),
        "files": {file.relative_to(folder).as_posix(): _digest_file(file) for file in found},
    }
    files.write_atomic(folder / MANIFEST, json.dumps(fields | {"digest": _digest_fields(fields)}, indent=1).encode())


def step_folder(run: epath.Path, step: int) -> epath.Path:
    return run / "checkpoints" / f"step-{step:06d}"


def saved_steps(run: epath.Path, committed: bool = True) -> list[int]:
    folders = (run / "checkpoints").iterdir() if (run / "checkpoints").is_dir() else ()
    names = {folder.name.removeprefix("step-"): folder for folder in folders if folder.name.startswith("step-")}
    return sorted(int(n) for n, f in names.items() if n.isdecimal() and (not committed or (f / MANIFEST).exists()))


def find(location: files.PathLike, state: bool = False, best: bool = False) -> Checkpoint:
    """The verified checkpoint at `location`, or the newest of the run there; with `best`, its best if it keeps one."""
    folder = files.path(location)
    if best and (kept := saved_steps(folder / BEST)):
        log.info("using the best checkpoint of %s in simulation, that of step %d", location, kept[-1])
        folder = folder / BEST
    if not (folder / MANIFEST).exists():
        if not (steps := saved_steps(folder)):
            raise UserError(f"{location} is not a checkpoint, nor a run that has one; give what `pretrain` wrote")
        folder = step_folder(folder, steps[-1])
    try:
        return Checkpoint.open(folder).verify(state)
    except DamagedError as error:
        raise UserError(f"{error}; restore it, or name another checkpoint") from None


def newest_whole(run: epath.Path) -> Checkpoint | None:
    """Where a run resumes. Damaged checkpoints are reported and set aside, never deleted."""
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
        raise UserError(f"{damaged[max(damaged)]}, and no older one is whole; restore it, or remove it to start over")
    return None


def _walk(folder: epath.Path) -> Iterator[epath.Path]:
    for entry in sorted(folder.iterdir()):
        yield from _walk(entry) if entry.is_dir() else [entry]


def _digest_fields(fields: dict) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(fields, sort_keys=True).encode())


def _digest_file(file: epath.Path) -> str:
    digest = xxhash.xxh3_128()
    with file.open("rb") as stream:
        while block := stream.read(1 << 24):
            digest.update(block)
    return digest.hexdigest()
