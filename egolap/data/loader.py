"""Which windows a step trains on, and how they look to the model. Both depend only on seed and position."""

import enum
import functools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from egolap.config.model import CHUNK_STEPS, ExpertConfig
from egolap.data import images, windows
from egolap.data.dataset import Sample
from egolap.data.embodiments import Embodiment
from egolap.data.mixture import ConcatenatedSplit
from egolap.errors import UserError
from egolap.language import grammar, prompt
from egolap.language.tokens import Tokenizer
from egolap.rollouts import Observation, Target

MEASURED_WINDOWS = 256
GROWTH = 1.25
KEPT_OF_LONG_INSTRUCTION = 0.8
log = logging.getLogger(__name__)


class Stream(enum.IntEnum):
    """Keeps apart the random numbers of different purposes."""

    SAMPLING = 1
    PROBING = 2
    PRETRAINING = 3
    VALIDATION = 4
    MINIBATCHES = 5


def generator(seed: int, stream: Stream, step: int, index: int) -> np.random.Generator:
    return np.random.default_rng([seed, stream, step, index])


class Loader:
    """An endless sequence in which sets take turns by their shares. Each visits all its windows before any again.

    It has no state to save, and any host can ask for any position.
    """

    def __init__(self, train: ConcatenatedSplit, seed: int, offset: int = 0) -> None:
        import grain  # which imports JAX, and `status` must not

        orders = [
            grain.MapDataset.source(split).shuffle((seed + i) % 2**32).repeat() for i, split in enumerate(train.splits)
        ]
        self._offset = offset
        self._order = grain.MapDataset.mix(orders, list(train.shares))
        self._shortest_epoch = min(len(split) / share for split, share in zip(train.splits, train.shares, strict=True))

    def __getitem__(self, position: int) -> Sample:
        return self._order[self._offset + position]

    def recurs(self, draws: int) -> bool:
        """Whether so many more draws are likely to repeat a window."""
        return draws > self._shortest_epoch / 2


def calibration_samples(train: ConcatenatedSplit) -> list[Sample]:
    """Some windows from every set."""
    count = max(16, MEASURED_WINDOWS // len(train.splits))
    return [split[position] for split in train.splits for position in split.evenly_spaced(count)]


class Room(NamedTuple):
    """The most tokens that a job's data usually needs."""

    prompt_needed: int
    action: int

    @property
    def prompt(self) -> int:
        """Attention's matmuls are up to half as fast again when the keys come in eights."""
        return -(-self.prompt_needed // 8) * 8


class Processor:
    """Windows in a checkpoint's terms: its tokenizer, conventions and statistics."""

    def __init__(self, tokenizer: Tokenizer, expert: ExpertConfig, robots: Mapping[str, Embodiment]) -> None:
        """`robots` has an entry for the name of each set."""
        self.tokenizer, self.expert, self._robots = tokenizer, expert, robots

    def observation(self, window: Sample, noise: Float[np.ndarray, " state"] | float = 0.0) -> Observation:
        robot = self._robots[window.dataset]
        state = robot.normalise_state(window.state) + noise
        instruction = window.instruction
        while True:
            text = prompt.write_prompt(instruction, robot.frame, state, self.tokenizer.conventions.prompt)
            try:
                return Observation(images=window.images, prompt=self.tokenizer.prompt(text))
            except UserError:
                if not instruction:
                    raise
                # `prepare` refuses such an instruction, but a set that is already stored must not stop a run for good.
                _report_cut(window.dataset, window.episode)
                instruction = instruction[: int(KEPT_OF_LONG_INSTRUCTION * len(instruction))]

    def target(self, window: Sample) -> Target:
        action = grammar.write(windows.net_motion(window.actions), window.grippers, self.tokenizer.conventions)
        return Target(action=action, grippers=window.grippers)

    def room(self, train: ConcatenatedSplit) -> Room:
        def lengths(window: Sample) -> tuple[int, int]:
            return len(self.observation(window).prompt), sum(self.tokenizer.target(self.target(window).action)[1])

        return Room(*np.max(list(map(lengths, calibration_samples(train))), axis=0).tolist())

    def chunk(self, window: Sample, steps: int = CHUNK_STEPS) -> Float[np.ndarray, "steps action"]:
        return self._robots[window.dataset].normalise(windows.resample(window.actions, steps))

    def actions(self, window: Sample) -> Float[np.ndarray, "steps size"]:
        return windows.widen(self.chunk(window, self.expert.steps), self.expert.chunk[1])


@functools.cache  # once for each episode
def _report_cut(dataset: str, episode: int) -> None:
    log.warning("episode %d of %s has an instruction that is too long for a prompt; its end is cut", episode, dataset)


class Padded(NamedTuple):
    values: np.ndarray
    mask: Bool[np.ndarray, "B N"]


def pad(rows: Sequence[Sequence | np.ndarray], room: int = 1) -> Padded:
    """Rows as one array, zero-filled to `room`. If they do not fit, it grows in steps, so that few shapes arise."""
    lengths, first = np.array([len(row) for row in rows]), np.asarray(rows[0])
    while room < lengths.max():
        room = math.ceil(GROWTH * room)
    mask = np.arange(room) < lengths[:, None]
    values = np.zeros((*mask.shape, *first.shape[1:]), np.int32 if first.dtype.kind == "i" else first.dtype)
    values[mask] = np.concatenate(rows)
    return Padded(values, mask)


class ObservationBatch(NamedTuple):
    """A batch of observations."""

    pixels: UInt8[np.ndarray, "B C S S 3"]
    cameras: Bool[np.ndarray, "B C"]
    prompt: Int[np.ndarray, "B L"]
    prompt_mask: Bool[np.ndarray, "B L"]


def stack(
    observations: Sequence[Observation], image_size: int, cameras: int = 1, prompt_room: int = 1
) -> ObservationBatch:
    pixels = [np.stack([images.letterbox(jpeg, image_size) for jpeg in each.images]) for each in observations]
    return ObservationBatch(*pad(pixels, cameras), *pad([each.prompt for each in observations], prompt_room))
