"""Publishing and saving tensors of the paper's size, with no training behind them. All layers hold the same numbers."""

import functools
import re
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import ml_dtypes
import numpy as np
import psutil
from pydantic import PositiveFloat, PositiveInt

from egolap import files, wire
from egolap.bench import timing, workloads
from egolap.checkpoints import checksums, store
from egolap.cluster import ray_backend
from egolap.cluster.workers import Role
from egolap.config.base import Settings
from egolap.config.hardware import ClusterConfig, LearnerConfig
from egolap.config.jobs import CheckpointConfig
from egolap.config.model import ModelConfig, TrunkConfig
from egolap.learner.history import History
from egolap.model import weights
from egolap.orchestrator.learners import LearnerHosts
from egolap.plan import GIB
from egolap.training import mesh, sync
from egolap.training.setup import LearnerSetup


class PublishOptions(Settings):
    """Options of `egolap bench publish`."""

    layers: PositiveInt = TrunkConfig().layers
    update_seconds: PositiveFloat = 4
    """How long the learner sleeps, in place of an update."""


class SaveOptions(Settings):
    """Options of `egolap bench save`."""

    layers: PositiveInt = 2
    """All 18 need a machine with 64 GiB."""
    hosts: PositiveInt = 4


def publishing(updates: int, overrides: Iterable[str]) -> dict[str, Any]:
    """Times a learner that publishes the trunk in bfloat16 after each step of 1e-6, and a driver that takes each."""
    options = timing.options(PublishOptions, overrides)
    versions = [_trunk(options.layers, functools.partial(_stepped, steps=step)) for step in (0, 1)]
    history, steps, taken = History([], staleness=1, on_host=True), [], []
    history.add(0, versions[0])

    def take(number: int, since: float) -> tuple[bytes, float]:
        return wire.pack(history.take(number)), time.perf_counter() - since

    with ThreadPoolExecutor(1) as driver:
        for number in range(1, updates + 1):
            start = time.perf_counter()
            time.sleep(options.update_seconds)
            trained = time.perf_counter()
            history.add(number, versions[number % 2], send=True)
            taken.append(driver.submit(take, number, trained))
            steps.append(time.perf_counter() - start)
    messages, lags = zip(*(each.result() for each in taken), strict=True)
    update, loaded = wire.unpack(sync.WeightUpdate, messages[0]), sync.Version(0, jax.device_get(versions[0]))
    return {
        "gib": sum(tensor.nbytes for tensor in versions[0].values()) / GIB,
        "delta_gib": len(messages[0]) / GIB,
        "learner_seconds_per_step": statistics.fmean(steps),
        "seconds_until_sent": max(lags),
        "receive_seconds": timing.seconds(lambda: sync.decode(update, loaded), 1, 0),
    }


class SavingHost:
    """A learner host that only saves: the trunk in float32, and Adam's two moments."""

    def __init__(self, setup: LearnerSetup, layers: int) -> None:
        devices = mesh.Mesh.for_learner(setup)

        def draw(shape: tuple[int, ...]) -> jax.Array:
            sharding = devices.sharding(shape)
            return jax.make_array_from_callback(shape, sharding, lambda _: _normal(sharding.shard_shape(shape)))

        self._weights = _trunk(layers, draw)
        self._saver = store.Saver(setup.run, setup.checkpoints, setup.metadata)

    def save(self, step: int) -> dict[str, float]:
        """Saves a checkpoint, and returns the times that it took and the bytes that this host read."""
        moments = {f"{moment}.{name}": each for moment in ("mu", "nu") for name, each in self._weights.items()}
        start, read = time.perf_counter(), psutil.Process().io_counters().read_chars
        self._saver.save(step, mesh.digest(self._weights), self._weights, moments)
        blocked = time.perf_counter() - start
        self._saver.wait()
        return {
            "blocking_seconds": blocked,
            "save_seconds": time.perf_counter() - start,
            "first_host_read_gib": (psutil.Process().io_counters().read_chars - read) / GIB,
        }


def saving(_: int, overrides: Iterable[str]) -> dict[str, Any]:
    """Times one save by several learner hosts on Ray, and counts what the first of them reads back."""
    options, cluster, small = (
        timing.options(SaveOptions, overrides),
        ClusterConfig(),
        workloads.WORKLOADS["bench-small"],
    )
    with timing.scratch() as scratch, ray_backend.connect(cluster) as backend:
        setup = LearnerSetup(
            run=str(scratch / "run"),
            data="",
            start=None,
            resume=None,
            metadata=workloads.make_checkpoint(small, workloads.make_set(small, 2, scratch / "set"), scratch / "start"),
            seed=0,
            precision="float32",
            hardware=LearnerConfig(device="cpu", hosts=options.hosts),
            checkpoints=CheckpointConfig(),
        )
        hosts = LearnerHosts(backend, cluster)
        try:
            hosts.start(setup, lambda own: Role(SavingHost, (own, options.layers)))
            result = hosts.call("save", 1)
        finally:
            hosts.kill()
        written = sum(file.stat().length for file in checksums.walk(files.path(scratch / "run")))
    return {"hosts": options.hosts, "written_gib": written / GIB} | result


def _trunk(layers: int, make: Callable[[tuple[int, ...]], Any]) -> dict[str, Any]:
    """Makes the first layer's tensors and the trunk's others, and gives every later layer the same arrays."""
    specs = weights.part(ModelConfig(trunk=TrunkConfig(layers=layers)), "trunk")
    firsts = {name: re.sub(r"\.\d+\.", ".0.", name) for name in specs}
    made = {name: make(specs[name].shape) for name in dict.fromkeys(firsts.values())}
    return {name: made[first] for name, first in firsts.items()}


def _normal(shape: tuple[int, ...]) -> np.ndarray:
    return 0.02 * np.random.default_rng(0).standard_normal(shape, np.float32)


def _stepped(shape: tuple[int, ...], steps: int) -> jax.Array:
    """Returns weights after some steps of 1e-6, each in its own direction."""
    master = _normal(shape)
    master += steps * 1e-6 * np.sign(master[::-1])
    return jax.device_put(master.astype(ml_dtypes.bfloat16))
