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
        """Measures each dimension's 1st and 99th percentiles, or its extremes where those two are equal."""
        values = np.ascontiguousarray(values.reshape(-1, values.shape[-1]).T)
        low, high = np.percentile(values, [1, 99], axis=1)
        nearly_constant = low == high
        low = np.where(nearly_constant, values.min(1), low)
        high = np.where(nearly_constant, values.max(1), high)
        return cls(low=low.tolist(), high=high.tolist())

    @classmethod
    def extremes(cls, values: Float[np.ndarray, "N size"]) -> Self:
        """Measures each dimension's least and greatest value."""
        return cls(low=values.min(0).tolist(), high=values.max(0).tolist())

    @classmethod
    def envelope(cls, ranges: Sequence["Range"]) -> Self:
        """Returns the narrowest range that holds all of `ranges`."""
        low = np.min([each.low for each in ranges], axis=0)
        high = np.max([each.high for each in ranges], axis=0)
        return cls(low=low.tolist(), high=high.tolist())

    @property
    def span(self) -> PerDimension:
        """Each dimension's width."""
        return np.subtract(self.high, self.low)

    @property
    def middle(self) -> PerDimension:
        """Each dimension's midpoint."""
        return np.add(self.high, self.low) / 2

    def widened(self, span: PerDimension) -> "Range":
        """Returns this range, grown about its middle in each dimension that is narrower than `span`."""
        narrow = self.span < span
        low = np.where(narrow, self.middle - span / 2, self.low)
        high = np.where(narrow, self.middle + span / 2, self.high)
        return Range(low=low.tolist(), high=high.tolist())

    def excludes(self, values: Values, margin: PerDimension | float) -> Bool[np.ndarray, "*shape size"]:
        """Marks the values that lie outside the range by more than `margin`."""
        return np.abs(values - self.middle) > self.span / 2 + margin

    def normalise(self, values: Values) -> Values:
        """Maps `low` to -1 and `high` to 1. A dimension without a span becomes 0."""
        scaled = 2 * (values - np.array(self.low)) / (self.span + 1e-8) - 1
        return np.where(self.span > 1e-8, scaled, 0).astype(np.float32)

    def restore(self, values: Values) -> Values:
        """Maps normalised values back to physical units."""
        return np.array(self.low) + (values + 1) / 2 * self.span


class Statistics(Settings):
    """The ranges by which a robot's states and actions are normalised."""

    state: Range
    actions: Range

    @classmethod
    def envelope(cls, parts: Sequence["Statistics"]) -> Self:
        """Returns the narrowest statistics that hold all of `parts`."""
        state = Range.envelope([each.state for each in parts])
        actions = Range.envelope([each.actions for each in parts])
        return cls(state=state, actions=actions)
