"""A prepared dataset: one memory-mapped Arrow file for each episode, with one row for each sample."""

import functools
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import xxhash
from jaxtyping import Float, Int

from egolap.config.base import Settings
from egolap.config.model import ARM_STATE, CHUNK_STEPS
from egolap.data.episode import Camera
from egolap.data.observation import Observation
from egolap.data.profile import PROFILE_FILE, Profile
from egolap.data.spec import SPEC_FILE
from egolap.data.statistics import Statistics
from egolap.errors import UserError
from egolap.files import PathLike
from egolap.language.prompt import Space

FORMAT = 1
INFO, INDEX, SKIPPED = "set.json", "episodes.parquet", "skipped.txt"
CHECKED_FILES, CHECKED_BYTES = 10_000, 1 << 28  # before a job: the sizes of so many, and this much of their content
OPEN_FILES = 4096
MOTION_SAMPLES = 512
FINGERPRINTED_EPISODES = 128
FEWEST_TO_SET_ASIDE = 4  # training episodes
GROUNDING = ("subtask", "boxes", "trace")  # columns that an episode may lack
SIMULATED_TASKS = "simulated tasks: "  # begins the note that lists them
CURE = "run `egolap data prepare` again"


class SetInfo(Settings):
    """The contents of `set.json`: a dataset's description and its normalisation statistics."""

    format: int = FORMAT
    name: str  # of the recording
    category: str  # names the statistics in a checkpoint
    fps: float
    rationale_source: str = ""  # who wrote them
    frame: Space
    joints: int = 0  # of each arm, if the frame is `joint`
    cameras: list[Camera]
    statistics: Statistics
    index_digest: str  # the index holds each episode's digest, so this identifies the whole content
    counts: dict[str, int] = {}  # of the frames that were read, and of all that was left out
    notes: list[str] = []


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One observation, and the second of motion that follows it. Nothing is normalised."""

    dataset: str
    episode: int
    frame: int
    instruction: str
    rationale: str
    state: Float[np.ndarray, " state"]
    actions: Float[np.ndarray, "steps action"]
    images: list[bytes]
    cameras: Sequence[Camera]  # that took them
    subtask: str = ""
    boxes: str = ""
    trace: str = ""
    joints: int = 0  # of each arm, if the state and actions are in joint space

    @property
    def observation(self) -> Observation:
        """What the robot sees here. Its embodiment is the dataset's name."""
        images = dict(zip(self.cameras, self.images, strict=True))
        return Observation(self.instruction, images, self.state, self.dataset)

    @property
    def grippers(self) -> list[bool | None]:
        """Whether each arm's gripper is open."""
        arm_size = self.joints + 1 if self.joints else ARM_STATE
        return (self.state[arm_size - 1 :: arm_size] >= 0.5).tolist()


class MotionSample(NamedTuple):
    """The states and action chunks of some samples, without their images."""

    states: Float[np.ndarray, "N state"]
    actions: Float[np.ndarray, "N steps action"]


def episode_file(folder: Path, episode: int) -> Path:
    """Returns the path of an episode's Arrow file."""
    return folder / f"episodes/{episode // 1000:04d}/{episode:07d}.arrow"


def read_episode(folder: Path, episode: int) -> pa.Table:
    """Memory-maps and validates an episode's table."""
    file = episode_file(folder, episode)
    try:
        with pa.memory_map(str(file)) as source:
            table = pa.ipc.open_file(source).read_all()
        table.validate(full=True)
    except (OSError, pa.ArrowException):
        raise UserError(f"{file} is missing or damaged; {CURE}") from None
    return table


def frames_of(table: pa.Table) -> Int[np.ndarray, " samples"]:
    """Returns the frame at which each of an episode's samples starts."""
    return table["frame"].to_numpy() if "frame" in table.column_names else np.arange(len(table))


class Split:
    """The samples of some episodes, by random access."""

    def __init__(self, folder: Path, index: pa.Table, name: str = "", info: SetInfo | None = None) -> None:
        self.folder, self._name = folder, name
        self._cameras, self._joints = (info.cameras, info.joints) if info else ([], 0)
        self.indices = index["episode"].to_numpy()
        self._starts = np.concatenate([[0], np.cumsum(index["windows"].to_numpy())])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, position: int) -> Sample:
        if not 0 <= position < len(self):
            raise IndexError(position)
        episode, row = self.locate(position)
        return self._sample(int(episode), int(row))

    def locate(self, positions: Any) -> tuple[Any, Any]:
        """Returns the episode and row at a position, or at each of an array of them."""
        slots = np.searchsorted(self._starts, positions, side="right") - 1
        return self.indices[slots], positions - self._starts[slots]

    def sample_at(self, episode: int, frame: int) -> Sample:
        """Find the first sample that starts at or after `frame`, or else the episode's last."""
        frames = _mapped(self, episode)["frame"]
        return self._sample(episode, min(int(np.searchsorted(frames, frame)), len(frames) - 1))

    def episodes(self) -> Iterator[list[Sample]]:
        """Yields the samples of each episode that has any."""
        for first, end in itertools.pairwise(np.unique(self._starts)):
            yield [self[position] for position in range(first, end)]

    def fingerprints(self) -> dict[int, str]:
        """Identify the first episodes by their content, whichever split or set they are in."""
        found = {}
        for position in np.unique(self._starts)[:-1][:FINGERPRINTED_EPISODES]:
            sample = self[position]
            content = f"{sample.episode} {sample.frame}".encode() + sample.state.tobytes() + sample.actions.tobytes()
            found[sample.episode] = xxhash.xxh3_64_hexdigest(content)
        return found

    def evenly_spaced(self, count: int) -> list[int]:
        """Returns at most `count` positions, evenly spaced."""
        count = min(count, len(self))
        return [(2 * i + 1) * len(self) // (2 * count) for i in range(count)]

    def _sample(self, episode: int, row: int) -> Sample:
        columns = _mapped(self, episode)
        return Sample(
            dataset=self._name,
            episode=episode,
            frame=int(columns["frame"][row]),
            instruction=columns["instruction"][row].as_py(),
            rationale=columns["rationale"][row].as_py(),
            state=columns["state"][row].values.to_numpy(),
            actions=columns["actions"][row].values.to_numpy().reshape(CHUNK_STEPS, -1),
            images=columns["images"][row].as_py(),
            cameras=columns["cameras"] or self._cameras,
            joints=self._joints,
            **{name: columns[name][row].as_py() for name in GROUNDING if name in columns},
        )


@functools.lru_cache(OPEN_FILES)  # one bound for all the sets of a mixture
def _mapped(owner: Split, episode: int) -> dict[str, Any]:
    table = read_episode(owner.folder, episode)
    cameras = (table.schema.metadata or {}).get(b"cameras", b"").decode().split()
    return dict(zip(table.column_names, table.columns, strict=True)) | {"frame": frames_of(table), "cameras": cameras}


class Dataset:
    """A prepared dataset, with its `train` and `heldout` splits."""

    def __init__(self, folder: PathLike, name: str = "") -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.info = _read_info(self.folder / INFO)
        self.name = name or self.info.name
        _checked(self.folder / INDEX, self.info.index_digest)
        with pq.ParquetFile(self.folder / INDEX) as reader:
            self.index = reader.read(use_threads=False)
        self.train, self.heldout = (
            split(self.folder, self.index, part, self.name, self.info) for part in ("train", "heldout")
        )

    @property
    def digest(self) -> str:
        """A checksum of the content, which does not depend on the dataset's name or location."""
        left_out = {"name", "counts", "notes", "joints"}
        return xxhash.xxh3_128_hexdigest(self.info.model_dump_json(exclude=left_out).encode())

    @property
    def human(self) -> bool:
        """Whether it is human data, by its category or its head frame."""
        return self.info.category == "human" or self.info.frame == "head"

    @property
    def simulated_tasks(self) -> list[str]:
        """The tasks that it demonstrates, if it was simulated."""
        notes = [note.removeprefix(SIMULATED_TASKS) for note in self.info.notes if note.startswith(SIMULATED_TASKS)]
        return " ".join(notes).split()

    @functools.cached_property
    def motion_sample(self) -> MotionSample:
        """The states and chunks of evenly spaced training samples."""
        samples = [self.train[position] for position in self.train.evenly_spaced(MOTION_SAMPLES)]
        return MotionSample(np.stack([each.state for each in samples]), np.stack([each.actions for each in samples]))

    @property
    def tool_axes(self) -> dict[str, str]:
        """Each arm's `forward` and `down`, by the recorded pose that they apply to. Empty if the set has no spec."""
        file = self.folder / SPEC_FILE
        axes = {}
        for side, arm in enumerate(json.loads(file.read_bytes())["arms"] if file.exists() else []):
            source = arm["joints"] or arm["rotation"]
            pose = f"arm {side}: {source['column'][0]}[{source['start']}] {source.get('link') or source.get('form')}"
            axes[pose] = f"forward={arm['forward']} down={arm['down']}"
        return axes

    @functools.cached_property
    def profile(self) -> Profile | None:
        """The robot that it was recorded on, if `prepare` made it from a robot's recordings."""
        file = self.folder / PROFILE_FILE
        try:
            return Profile.model_validate_json(file.read_bytes()) if file.exists() else None
        except pydantic.ValidationError:
            raise UserError(f"{file} is damaged, or from a newer egolap; {CURE}") from None

    def require_language(self, command: str) -> None:
        """Refuses a dataset in joint space, for a command that needs language actions."""
        if self.info.joints:
            raise UserError(
                f"{command} needs language actions, and {self.folder} is in joint space, which has none; "
                "prepare it with --urdf, or leave it out of the mixture"
            )

    def set_aside(self, most: int) -> tuple[Split, Split]:
        """Part the training episodes into those to train on, and up to `most` for validation.

        That is a tenth of them, or one if there are only a few. The choice is the same in every run.
        """
        usable = np.flatnonzero((self.index["split"].to_numpy() == "train") & (self.index["windows"].to_numpy() > 0))
        count = min(most, max(1, len(usable) // 10)) if len(usable) >= FEWEST_TO_SET_ASIDE else 0
        chosen = np.random.default_rng(0).permutation(usable)[:count]
        is_chosen = np.isin(np.arange(len(self.index)), chosen)
        kept, aside = (
            split(self.folder, self.index.filter(mask), "train", self.name, self.info)
            for mask in (~is_chosen, is_chosen)
        )
        return kept, aside

    def verify(self, share: float = 1.0) -> None:
        """Find missing and damaged files now, not hours into a job. The effort is bounded, whatever the set's size."""
        budget = CHECKED_BYTES * share
        stride = math.ceil(len(self.index) / (CHECKED_FILES * share))
        for entry in self.index.take(np.arange(len(self.index))[::-stride]).to_pylist():
            file = episode_file(self.folder, entry["episode"])
            if not file.is_file() or file.stat().st_size != entry["bytes"]:
                raise UserError(f"{file} is missing or cut short; {CURE}")
            budget -= entry["bytes"]
            if budget >= 0:
                _checked(file, entry["digest"])

    def summary(self) -> dict[str, Any]:
        """Returns the sizes and notes that the data commands print."""
        return {
            "set": str(self.folder),
            "category": self.info.category,
            "frame": self.info.frame,
            "cameras": " ".join(self.info.cameras),
            "episodes": len(self.index),
            "heldout_episodes": len(self.heldout.indices),
            "train_windows": len(self.train),
            "heldout_windows": len(self.heldout),
            **self.info.counts,
            **({"reasons": str(self.folder / SKIPPED)} if "episodes_skipped" in self.info.counts else {}),
            "notes": self.info.notes,
        }


def split(folder: Path, index: pa.Table, part: str, name: str = "", info: SetInfo | None = None) -> Split:
    """Returns the episodes of `index` that belong to `part`: `train` or `heldout`."""
    return Split(folder, index.filter(index["split"].to_numpy() == part), name, info)


def _read_info(file: Path) -> SetInfo:
    if not file.is_file():
        raise UserError(f"{file.parent} is not a prepared set (no {INFO}); make one with `egolap data prepare`")
    try:
        info = SetInfo.model_validate_json(file.read_bytes())
    except pydantic.ValidationError:
        raise UserError(f"{file} is damaged, or from a newer egolap; {CURE}") from None
    if info.format != FORMAT:
        raise UserError(f"{file} has format {info.format}, and this egolap reads {FORMAT}; upgrade egolap")
    return info


def _checked(file: Path, digest: str) -> bytes:
    content = file.read_bytes() if file.is_file() else b""
    if xxhash.xxh3_128_hexdigest(content) != digest:
        raise UserError(f"{file} is missing or damaged; {CURE}")
    return content
