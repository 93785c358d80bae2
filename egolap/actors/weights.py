"""An actor's weights: those of the start, and the latest that the learner has published."""

from egolap.checkpoints import manifest, store
from egolap.checkpoints.manifest import Checkpoint
from egolap.model.layers import Weights
from egolap.training import sync
from egolap.training.frozen import FrozenWeights
from egolap.training.mesh import Mesh


class ActorWeights:
    """Each of `vision`, `trunk` and `expert` goes onto the devices when it is first asked for."""

    def __init__(self, start: Checkpoint, mesh: Mesh, precision: str) -> None:
        self.mesh = mesh
        self.version: sync.Version | None = None
        self.stored = store.Stored(start.folder / manifest.WEIGHTS)
        self._reference = FrozenWeights(self.stored.read, self.stored.arrays, mesh, precision)
        self._current: dict[str, Weights] = {}

    def load(self, update: sync.WeightUpdate) -> None:
        """Take the learner's new weights."""
        self.version = sync.decode(update, self.version)
        self._current = {}

    def reference(self, part: str) -> Weights:
        """The starting weights of `vision`, `trunk` or `expert`."""
        return self._reference.part(part)

    def trained(self, part: str) -> Weights:
        """The weights of a part that the learner has published."""
        if part not in self._current:
            tensors = self.version.tensors if self.version else {}
            own = {name: tensor for name, tensor in tensors.items() if name.startswith(f"{part}.")}
            self._current[part] = self.mesh.shard_weights(own)
        return self._current[part]

    def current(self, part: str) -> Weights:
        """The latest weights of a part."""
        return self.reference(part) | self.trained(part)
