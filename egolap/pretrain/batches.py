"""Each step's supervised examples, loaded a step ahead."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from egolap import rng
from egolap.config.supervised import SupervisedConfig
from egolap.data.loader import Loader
from egolap.pretrain.examples import ExampleMaker, Examples
from egolap.training.mesh import Mesh


class SupervisedBatches:
    """Each learner host loads only its own rows."""

    def __init__(self, config: SupervisedConfig, maker: ExampleMaker, loader: Loader, mesh: Mesh, seed: int) -> None:
        self._config, self._maker, self._loader, self._mesh, self._seed = config, maker, loader, mesh, seed
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[list[Examples]]] = {}

    def microbatches(self, step: int) -> Iterator[Examples]:
        """A step's batch in its parts, each put on the devices as it is asked for."""
        loaded = self._ahead.get(step) or self._reader.submit(self._load, step)
        self._ahead = {step + 1: self._reader.submit(self._load, step + 1)}
        return map(self._mesh.shard_batch, loaded.result())

    def _load(self, step: int) -> list[Examples]:
        batch_size = self._config.batch_size
        size, parts = batch_size // self._config.microbatches, []
        for first in range(0, batch_size, size):
            rows = [first + row for row in self._mesh.local_rows(size)]
            samples = [self._loader[(step - 1) * batch_size + row] for row in rows]
            generators = [rng.generator(self._seed, rng.Stream.PRETRAINING, step, row) for row in rows]
            parts.append(self._maker.make(samples, generators))
        return parts
