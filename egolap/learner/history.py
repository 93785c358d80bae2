"""The learner's published versions. They leave the devices and are packed on other threads, while it trains on."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from egolap.training import mesh, sync
from egolap.training.sync import Version, WeightUpdate


class History:
    """Holds the latest `staleness` + 1 versions, oldest first, which are all that a later step may sample from."""

    def __init__(self, earlier: Iterable[Version], staleness: int, on_host: bool) -> None:
        """`on_host` is for actors in other processes. Without it, versions stay on their devices and are not packed."""
        self._kept, self._on_host = staleness + 1, on_host
        self._copier, self._packer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self.versions = [self._copier.submit(self._settle, each.number, each.tensors) for each in earlier]
        self._packed: dict[int, Future[WeightUpdate]] = {}

    def add(self, number: int, tensors: dict[str, Any], send: bool = False) -> None:
        """Adds a version, and returns at once. With `send` it is packed, against the one before, for `take`.

        Every host must call this, and nothing may overwrite the tensors afterwards.
        """
        if self._on_host:  # here, since all hosts must launch their collectives in one order
            tensors = {name: mesh.replicate(tensor) for name, tensor in tensors.items()}
        version = self._copier.submit(self._settle, number, tensors)
        if send:
            self._packed[number] = self._packer.submit(self._pack, version, self.versions[-1])
        self.versions = [*self.versions, version][-self._kept :]

    def take(self, number: int) -> WeightUpdate:
        """Waits until a version is packed, and hands it over."""
        return self._packed.pop(number).result()

    def whole(self) -> list[WeightUpdate]:
        """Packs every version by itself."""
        return [self._pack(version) for version in self.versions]

    def _settle(self, number: int, tensors: dict[str, Any]) -> Version:
        return Version(number, {name: np.asarray(each) for name, each in tensors.items()} if self._on_host else tensors)

    def _pack(self, version: Future[Version], base: Future[Version] | None = None) -> WeightUpdate:
        if not self._on_host:
            return sync.in_process(version.result())
        return sync.encode(version.result(), base.result() if base else None)
