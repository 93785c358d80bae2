"""Percentile normalisation of states and actions."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Float

from egolap.config.base import Settings

Values = Float[np.ndarray, "*shape size"]


class Range(Settings):
    """The 1st and 99th percentile of each dimension."""

    low: list[float]
    high: list[float]

    @classmethod
    def of(cls, values: Values) -> Self:
        values = np.ascontiguousarray(values.reshape(-1, values.shape[-1]).T)
        low, high = np.percentile(values, [1, 99], axis=1)
        rare = low == high  # a gripper that closes in under 1% of frames must not vanish
        return cls(low=np.where(rare, values.min(1), low).tolist(), high=np.where(rare, values.max(1), high).tolist())

    @classmethod
    def envelope(cls, ranges: Sequence["Range"]) -> Self:
        return cls(low=np.min([r.low for r in ranges], 0).tolist(), high=np.max([r.high for r in ranges], 0).tolist())

    def normalise(self, values: Values) -> Values:
        """To [-1, 1], clipped. A constant dimension becomes 0."""
        low, span = np.array(self.low), np.subtract(self.high, self.low)
        return np.where(span > 1e-8, np.clip(2 * (values - low) / (span + 1e-8) - 1, -1, 1), 0).astype(np.float32)

    def restore(self, values: Values) -> Values:
        return np.array(self.low) + (values + 1) / 2 * np.subtract(self.high, self.low)


class Statistics(Settings):
    state: Range
    actions: Range
