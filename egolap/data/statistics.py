"""Percentile normalisation of states and actions."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Bool, Float

from egolap.config.base import Settings

Values = Float[np.ndarray, "*shape size"]
PerDimension = Float[np.ndarray, " size"]


class Range(Settings):
    """The values of each dimension that normalise to -1 and 1. Values beyond them are scaled alike."""

    low: list[float]
    high: list[float]

    @classmethod
    def of(cls, values: Values) -> Self:
        """The 1st and 99th percentiles; or the extremes, where those two are equal."""
        values = np.ascontiguousarray(values.reshape(-1, values.shape[-1]).T)
        low, high = np.percentile(values, [1, 99], axis=1)
        rare = low == high
        return cls(low=np.where(rare, values.min(1), low).tolist(), high=np.where(rare, values.max(1), high).tolist())

    @classmethod
    def envelope(cls, ranges: Sequence["Range"]) -> Self:
        """The narrowest range that holds all of `ranges`."""
        return cls(low=np.min([r.low for r in ranges], 0).tolist(), high=np.max([r.high for r in ranges], 0).tolist())

    @property
    def span(self) -> PerDimension:
        return np.subtract(self.high, self.low)

    @property
    def middle(self) -> PerDimension:
        return np.add(self.high, self.low) / 2

    def widened(self, span: PerDimension) -> "Range":
        """This range, grown about its middle in each dimension that is narrower than `span`."""
        narrow = self.span < span
        low = np.where(narrow, self.middle - span / 2, self.low)
        high = np.where(narrow, self.middle + span / 2, self.high)
        return Range(low=low.tolist(), high=high.tolist())

    def excludes(self, values: Values, margin: PerDimension | float) -> Bool[np.ndarray, "*shape size"]:
        """Whether each value lies outside the range by more than `margin`."""
        return np.abs(values - self.middle) > self.span / 2 + margin

    def normalise(self, values: Values) -> Values:
        """Map `low` to -1 and `high` to 1. A dimension without a span becomes 0."""
        scaled = 2 * (values - np.array(self.low)) / (self.span + 1e-8) - 1
        return np.where(self.span > 1e-8, scaled, 0).astype(np.float32)

    def restore(self, values: Values) -> Values:
        """The inverse of `normalise`."""
        return np.array(self.low) + (values + 1) / 2 * self.span


class Statistics(Settings):
    state: Range
    actions: Range

    @classmethod
    def envelope(cls, parts: Sequence["Statistics"]) -> Self:
        state = Range.envelope([each.state for each in parts])
        actions = Range.envelope([each.actions for each in parts])
        return cls(state=state, actions=actions)
