"""Independent pieces of work, spread over workers of one role."""

import collections
import logging
import queue
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any

from egolap.cluster.workers import Backend, Worker, WorkerLostError
from egolap.config.jobs import ClusterConfig, RoleConfig
from egolap.errors import JobError

log = logging.getLogger(__name__)


def spread(
    site: Backend,
    cluster: ClusterConfig,
    workers: int,
    hardware: RoleConfig,
    role: tuple[Any, ...],
    method: Callable[..., Any],
    items: Sequence[Any],
) -> Generator[Any, None, None]:
    """`method`'s result for each item, as they arrive. `role` is a class and its arguments. Lost work is redone."""
    waiting, results = collections.deque(items), queue.SimpleQueue[tuple[Any, BaseException | None]]()
    spawned: list[Worker] = []
    over = threading.Event()

    def serve(worker: Worker) -> None:
        worker.build(cluster.start_seconds, *role)
        while not over.is_set():
            try:
                item = waiting.popleft()
            except IndexError:
                over.wait(0.1)  # another worker's item may yet come back
                continue
            try:
                results.put((worker.call(cluster.step_seconds, method, item), None))
            except WorkerLostError:
                waiting.appendleft(item)
                raise

    def keep(name: str) -> None:
        for attempt in range(1 + cluster.restarts):
            try:
                spawned.append(worker := site.spawn(name, hardware))
                return serve(worker)
            except WorkerLostError as error:
                if over.is_set():
                    return None
                worker.kill()
                if attempt == cluster.restarts or not site.remote:  # a thread that hangs keeps what it holds
                    return results.put((None, error))
                log.warning("%s; replacing it", error)
            except BaseException as error:
                return results.put((None, error))
        return None

    threads = [
        threading.Thread(target=keep, args=(f"worker {i}",), daemon=True) for i in range(min(workers, len(items)))
    ]
    for thread in threads:
        thread.start()
    done = lost = 0
    try:
        while done < len(items):
            result, error = results.get()
            if error is None:
                done += 1
                yield result
            elif not isinstance(error, WorkerLostError):
                raise error
            elif (lost := lost + 1) == len(threads):
                raise JobError(f"no worker is able to work: {error}")
    finally:
        over.set()
        for worker in spawned:
            worker.kill()
        for thread in threads:
            thread.join(1)
