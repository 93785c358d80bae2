"""The versions of the weights that the fleet may be asked to sample from.

The learner sends each version once. An actor that has the one before gets that message passed on, and any other gets
the whole, rebuilt here. So the learner's outgoing bytes do not depend on the fleet.
"""

import functools
import uuid
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from egolap.cluster.workers import Backend
from egolap.training import sync
from egolap.training.sync import WeightUpdate


class WeightBroadcast:
    """One version, on its way to the actors. Rebuilding runs in the background, in the order of publication."""

    def __init__(
        self, backend: Backend, thread: ThreadPoolExecutor, update: WeightUpdate, previous: "WeightBroadcast | None"
    ) -> None:
        self.number = update.version
        self.size = sum(tensor.nbytes for tensor in update.tensors.values())
        # A number does not identify weights: after a rollback it is used again, and a replay may not be bit-exact.
        self.id = uuid.uuid4()
        self._backend = backend
        self._base_id = previous.id if previous and update.base is not None else None
        self._message = backend.share(update)
        base = previous._whole.result() if previous else None  # so that no backlog of versions builds up
        self._whole: Future[sync.Version] = thread.submit(sync.decode, update, base)

    def message(self, loaded: Hashable | None) -> Any:
        """What brings an actor to this version from the one whose id is `loaded`."""
        if self._base_id is None or self._base_id == loaded:
            return self._message
        return self._whole_message

    @functools.cached_property
    def _whole_message(self) -> Any:
        return self._backend.share(sync.encode(self._whole.result()))


class Versions:
    """The latest `staleness` + 1 versions."""

    def __init__(self, backend: Backend, staleness: int) -> None:
        self._backend, self._kept = backend, staleness + 1
        self._thread = ThreadPoolExecutor(1)
        self._versions: list[WeightBroadcast] = []

    def publish(self, update: WeightUpdate) -> None:
        """Add the learner's next version."""
        previous = self._versions[-1] if self._versions else None
        self._versions.append(WeightBroadcast(self._backend, self._thread, update, previous))
        del self._versions[: -self._kept]

    def at_least(self, number: int) -> WeightBroadcast:
        """Find that version. Only just after a fork to more staleness is it missing, and the oldest stands in."""
        return next(version for version in self._versions if version.number >= number)
