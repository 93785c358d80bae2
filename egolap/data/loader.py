"""The order of the training data, which depends only on a seed and a position."""

from egolap.data.dataset import Sample
from egolap.data.mixture import ConcatenatedSplit

CALIBRATION_SAMPLES = 256


class Loader:
    """An endless sequence of samples, in which datasets take turns by their mixture weights.

    Each gives all its samples before any again. There is no state to save, and any host can ask for any position.
    """

    def __init__(self, train: ConcatenatedSplit, seed: int, offset: int = 0) -> None:
        import grain  # which imports JAX, and `status` must not

        shuffled = []
        for index, split in enumerate(train.splits):
            shuffled.append(grain.MapDataset.source(split).shuffle((seed + index) % 2**32).repeat())
        self._order = grain.MapDataset.mix(shuffled, list(train.shares))
        self._offset = offset
        self._shortest_epoch = min(len(split) / share for split, share in zip(train.splits, train.shares, strict=True))

    def __getitem__(self, position: int) -> Sample:
        return self._order[self._offset + position]

    def will_repeat(self, draws: int) -> bool:
        """Whether so many more draws are likely to bring a sample back."""
        return draws > self._shortest_epoch / 2


def calibration_samples(train: ConcatenatedSplit) -> list[Sample]:
    """Some samples from every dataset, by which sizes are measured."""
    count = max(16, CALIBRATION_SAMPLES // len(train.splits))
    return [split[position] for split in train.splits for position in split.evenly_spaced(count)]
