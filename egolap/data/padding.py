"""Padding to static shapes, so that little has to be compiled."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

GROWTH = 1.25


class Padded(NamedTuple):
    values: np.ndarray
    mask: Bool[np.ndarray, "B N"]


def pad(rows: Sequence[Sequence | np.ndarray], length: int = 1) -> Padded:
    """Stack rows, filled with zeros to `length`. If a row is longer, `length` grows in steps of a quarter."""
    lengths = np.array([len(row) for row in rows])
    while length < lengths.max():
        length = math.ceil(GROWTH * length)
    mask = np.arange(length) < lengths[:, None]

    first = np.asarray(rows[0])
    dtype = np.int32 if first.dtype.kind == "i" else first.dtype
    values = np.zeros((*mask.shape, *first.shape[1:]), dtype)
    values[mask] = np.concatenate(rows)
    return Padded(values, mask)


def padded_indices(count: int, size: int) -> Int[np.ndarray, " size"]:
    """Indices that fill a batch of `size` from `count` items, by repeating the last."""
    return np.minimum(np.arange(size), count - 1)


def repeat_last[T](items: Sequence[T], size: int) -> list[T]:
    """`items` as a batch of `size`, filled by repeating the last."""
    return [items[index] for index in padded_indices(len(items), size)]


def batches[T](items: Sequence[T], size: int) -> list[Sequence[T]]:
    """`items` in consecutive parts of `size`. The last may be shorter."""
    return [items[first : first + size] for first in range(0, len(items), size)]
