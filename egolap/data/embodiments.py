"""How each kind of robot is shown to a model."""

from collections.abc import Mapping

from egolap.config.base import Settings
from egolap.data.episode import Camera
from egolap.data.mixture import Mixture
from egolap.data.statistics import Range, Statistics
from egolap.errors import UserError
from egolap.language.prompt import Frame


class Embodiment(Settings):
    frame: Frame
    cameras: list[Camera]
    statistics: Statistics
    category: str = ""  # by default, its own name

    @property
    def state_size(self) -> int:
        return len(self.statistics.state.low)


def categories(robots: Mapping[str, Embodiment]) -> dict[str, Statistics]:
    return {robot.category or name: robot.statistics for name, robot in robots.items()}


def of_sets(data: Mixture, known: Mapping[str, Statistics]) -> dict[str, Embodiment]:
    """By the name of each set. A category keeps its `known` statistics, or else gets the envelope of its sets'."""
    found = {}
    for name, dataset in data.sets.items():
        info = dataset.info
        peers = [each.info.statistics for each in data.sets.values() if each.info.category == info.category]
        peers = [known[info.category]] if info.category in known else peers
        if any(len(each.state.low) != len(info.statistics.state.low) for each in peers):
            raise UserError(f"{dataset.folder} has other arms than the rest of '{info.category}'; change its category")
        statistics = Statistics(**{key: Range.envelope([getattr(each, key) for each in peers]) for key, _ in peers[0]})
        found[name] = Embodiment(frame=info.frame, cameras=info.cameras, statistics=statistics, category=info.category)
    return found


def learnt(data: Mixture, before: Mapping[str, Embodiment]) -> dict[str, Embodiment]:
    """After training on `data`. A single set goes by its category, and a mixture's sets by their names."""
    new = of_sets(data, categories(before))
    return dict(before) | (new if len(new) > 1 else {robot.category: robot for robot in new.values()})
