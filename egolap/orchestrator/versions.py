"""The weights that the fleet may be asked to sample from.

The learner sends each version once. An actor that holds the one before gets that message passed on, and any other
gets the whole, rebuilt here. So the learner's outgoing bytes do not depend on the fleet.
"""

import functools
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from egolap.cluster.workers import Backend
from egolap.rollouts import WeightUpdate
from egolap.training import sync


class Published:
    """One version. Rebuilding runs in the background, in the order of publication."""

    def __init__(self, site: Backend, thread: ThreadPoolExecutor, update: WeightUpdate, previous: "Published | None"):
        self.number, self._site = update.version, site
        # A number does not identify weights: after a rollback it is used again, and a replay may not be bit-exact.
        self.id = uuid.uuid4()
        self._base = previous.id if previous and update.base is not None else None
        self._message = thread.submit(site.share, update)
        self._whole: Future[sync.Version] = thread.submit(_rebuild, update, previous._whole if previous else None)

    def message(self, held: uuid.UUID | None) -> Any:
        """What brings an actor to this version from the one whose id is `held`."""
        return self._message.result() if self._base in (None, held) else self._whole_message

    @functools.cached_property
    def _whole_message(self) -> Any:
        return self._site.share(sync.encode(self._whole.result()))


def _rebuild(update: WeightUpdate, previous: Future[sync.Version] | None) -> sync.Version:
    return sync.decode(update, previous.result() if previous else None)


class Versions:
    def __init__(self, site: Backend, staleness: int) -> None:
        self._site, self._kept = site, staleness + 1
        self._thread = ThreadPoolExecutor(1)
        self._published: list[Published] = []

    def publish(self, update: WeightUpdate) -> None:
        previous = self._published[-1] if self._published else None
        self._published = [*self._published, Published(self._site, self._thread, update, previous)][-self._kept :]

    def at_least(self, number: int) -> Published:
        """That version. Only just after a fork to more staleness is it missing, and the oldest stands in."""
        return next(version for version in self._published if version.number >= number)
