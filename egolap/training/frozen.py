"""The weights that a role does not train."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from egolap.model import weights as layouts
from egolap.model.layers import Weights
from egolap.model.weights import HostWeights
from egolap.training import mesh as meshes

PARTS = ("vision", "trunk", "expert")
Read = Callable[..., HostWeights]  # from some names and a `dtype`, as `Stored.read` is


class FrozenWeights:
    """Each part goes onto the devices when it is first asked for, and only in the precision of the computation."""

    def __init__(self, read: Read, names: Collection[str], mesh: meshes.Mesh, precision: str) -> None:
        self._read, self._names, self._mesh, self._precision = read, set(names), mesh, precision
        self._parts: dict[str, Weights] = {}

    def part(self, part: str) -> Weights:
        """The weights of `vision`, `trunk` or `expert`."""
        if part not in self._parts:
            names = {name for name in self._names if name.startswith(f"{part}.")}
            self._parts[part] = self._mesh.shard_weights(self._read(names, dtype=self._precision))
        return self._parts[part]

    def whole(self) -> Weights:
        """The weights of all three parts."""
        return {name: weight for part in PARTS for name, weight in self.part(part).items()}

    def merged_with(self, trained: Mapping[str, Any]) -> dict[str, Any]:
        """The whole model in float32, with any adapters merged. That is done on the host, which has the room."""
        adapters = {name: meshes.gather(weight) for name, weight in trained.items() if layouts.is_adapter(name)}
        return layouts.merge_adapters(self._read(self._names, dtype="float32") | dict(trained) | adapters)
