"""Random numbers as a function of where they are used, so that no result depends on who computes it, or when."""

import enum

import numpy as np


class Stream(enum.IntEnum):
    """Keeps apart the random numbers of different purposes."""

    SAMPLING = 1
    EVALUATION = 2
    PRETRAINING = 3
    VALIDATION = 4
    MINIBATCHES = 5
    SERVED_CHUNKS = 6
    LAYOUTS = 7
    EXPLORATION = 8
    REPLAY = 9
    CRITIC = 10


def generator(seed: int, stream: Stream, step: int, index: int) -> np.random.Generator:
    """The generator for item `index` of training step `step`."""
    return np.random.default_rng([seed, stream, step, index])
