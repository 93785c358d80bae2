"""Workers as Ray actors. Arguments and results travel as msgpack, typed by each method's annotations."""

import contextlib
import functools
import logging
import os
import pkgutil
import secrets
import shlex
import site
import socket
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from egolap import process, wire
from egolap.cluster import reaper, slices
from egolap.cluster.workers import Backend, RaisedError, RoleShell, Worker, WorkerLostError, collect
from egolap.config.hardware import ClusterConfig, RoleConfig
from egolap.errors import DeviceError, JobError, UserError

LOOPBACK = "127.0.0.1"
POLL_SECONDS = 1.0
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}


@contextlib.contextmanager
def connect(config: ClusterConfig) -> Iterator["RayBackend"]:
    """Attach to the caller's Ray session, or to `config.address`; or else start a private cluster for this job."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield RayBackend(config)
    elif config.address:
        with _session(QUIET, UserError(f"cluster.address: cannot attach to {config.address}"), address=config.address):
            yield RayBackend(config)
    else:
        home = tempfile.mkdtemp(prefix="egolap-", dir=_short_temp())
        real_home = {"HOME": str(Path.home())}
        failure = JobError("Ray did not start (fleet.actors=0 runs without it)")
        options = {"address": "local", "include_dashboard": False, "_node_ip_address": LOOPBACK, "_temp_dir": home}
        with reaper.watching(home) as started, _session(private_environment(Path(home)), failure, **options):
            started()
            os.environ.update(real_home)
            yield RayBackend(config, real_home)


@contextlib.contextmanager
def _session(environment: dict[str, str], failure: Exception, **options: Any) -> Iterator[None]:
    # Ray prints warnings where they would spoil --json.
    with _environment(process.environment() | environment), contextlib.redirect_stdout(sys.stderr):
        try:
            import ray
        except ImportError:
            raise UserError("Ray is not installed; install it, or set fleet.actors=0") from None
        with contextlib.ExitStack() as stack:
            stack.callback(ray.shutdown)
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", r"os\.fork\(\) was called")  # each fork goes straight to exec
                    ray.init(**options, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise type(failure)(f"{failure}: {str(error).strip().splitlines()[0]}") from error
            yield


def private_environment(home: Path) -> dict[str, str]:
    """Returns the variables that keep a private Ray on loopback, behind a token, and out of `~/.ray`."""
    # Without this file in its home, Ray asks three clouds' metadata servers where it runs, whatever else is set.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return QUIET | {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with HOME
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, what makes Ray keep to 127.0.0.1 on Linux too
        "RAY_worker_niceness": "0",  # by default any other busy program would starve the job
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_enable_worker_prestart": "0",  # idle workers, which only slow the start
        "RAY_prestart_worker_first_driver": "0",
    }


def _short_temp() -> str:
    """Returns a short temporary folder, since the paths of Ray's sockets may have only about a hundred bytes."""
    return min(tempfile.gettempdir(), "/tmp", key=len)


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    saved = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in saved.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


class RayBackend(Backend):
    """Runs each worker as a Ray actor."""

    remote = True

    def __init__(self, config: ClusterConfig, environment: dict[str, str] | None = None) -> None:
        self._config, self._environment = config, environment or {}

    def spawn(self, name: str, hardware: RoleConfig, threads: int = 1) -> Worker:
        """Starts a Ray actor on this hardware."""
        labels = self._tpu_labels(name, hardware) if hardware.device == "tpu" else {}
        return RayWorker(name, hardware, threads, labels, self._environment, self.logs)

    def nodes(self) -> list[dict[str, Any]]:
        """Ray's records of the cluster's nodes, living and dead."""
        import ray

        return ray.nodes()

    def _tpu_labels(self, name: str, role: RoleConfig) -> dict[str, str]:
        """Waits for a slice that suits the role, and returns the labels that tie a worker to it."""
        deadline = time.monotonic() + self._config.start_seconds
        while True:
            found = slices.find(self.nodes(), role.resources)
            if (labels := slices.selector(name, role, found)) is not None:
                return labels
            if time.monotonic() > deadline:
                raise JobError(f"no whole TPU slice for {name} came up; the cluster has {slices.describe(found)}")
            time.sleep(POLL_SECONDS)

    def share(self, record: Any) -> Any:
        """Puts a record in Ray's object store, and returns a reference that many calls can take."""
        import ray

        return ray.put(np.frombuffer(wire.pack(record), np.uint8))  # an array is read in place, once for each node

    @property
    def cpus(self) -> int:
        """The number of CPUs in the cluster."""
        import ray

        return max(1, int(ray.cluster_resources().get("CPU", 1)))

    def resolve_devices(self, roles: Mapping[str, tuple[RoleConfig, int]]) -> dict[str, RoleConfig]:
        """Replace the device `auto` by what the cluster has. Each role comes with its number of processes."""
        import ray

        found = ray.cluster_resources()
        gpus = sum(role.devices * count for role, count in roles.values() if role.device in ("auto", "gpu"))
        kind = "gpu" if "GPU" in found else "cpu"
        for name, (role, _) in roles.items():
            if role.device == "auto" and ("TPU" in found or 0 < found.get("GPU", 0) < gpus):
                raise UserError(
                    f"{name}.device is auto, but the cluster has TPUs or too few GPUs for every process to have its "
                    "own; name each role's device, or set fleet.actors=0 to share"
                )
        return {
            name: role.model_copy(update={"device": kind}) if role.device == "auto" else role
            for name, (role, _) in roles.items()
        }


class RayWorker(Worker):
    """The driver's handle on one Ray actor."""

    def __init__(
        self,
        name: str,
        role: RoleConfig,
        threads: int,
        labels: dict[str, str],
        environment: dict[str, str],
        logs: epath.Path | None,
    ) -> None:
        import ray

        super().__init__(name, logs)
        self._needs = {"CPU": role.cpus, role.device.upper(): role.devices} if role.device != "cpu" else {}
        self._needs |= role.resources
        placed = _actor_class().options(
            num_cpus=role.cpus,
            num_gpus=role.devices if role.device == "gpu" else 0,
            resources=role.resources | ({"TPU": role.devices} if role.device == "tpu" else {}),
            label_selector=labels,
            max_concurrency=threads,
            scheduling_strategy="SPREAD",
            runtime_env={"py_executable": shlex.quote(role.python)} if role.python else None,
        )
        self._actor = placed.remote(name, environment | {"JAX_PLATFORMS": JAX_PLATFORMS[role.device]})
        self._ray = ray

    def submit(self, method: Callable[..., Any], *args: Any) -> Future[Any]:
        """Starts a call of `method` on the actor, and returns a future of its result."""
        packed = [arg if isinstance(arg, self._ray.ObjectRef) else wire.pack(arg) for arg in args]
        reply = self._actor.run.remote(wire.qualified_name(method), *packed)
        return self._future(reply, functools.partial(wire.unpack, wire.annotations(method)[-1]))

    def locate(self, seconds: float) -> str:
        """Waits for the actor to be scheduled, and returns `host:port`, with a port that is free there."""
        reply = self._future(self._actor.locate.remote(), tuple)
        try:
            self.host, port, self.pid = collect([self], [reply], seconds)[0]
        except WorkerLostError as error:
            raise WorkerLostError(f"{error}; has the cluster room for {self._needs or 'it'}?") from None
        return f"{self.host}:{port}"

    def kill(self) -> None:
        """Ends the actor at once."""
        self._ray.kill(self._actor)

    def _future(self, reply: Any, decode: Callable[[Any], Any]) -> Future[Any]:
        future: Future[Any] = Future()

        def finish(answer: Future[Any]) -> None:
            try:
                future.set_result(decode(answer.result()))
            except Exception as error:
                future.set_exception(self._classify(error))

        reply.future().add_done_callback(finish)
        return future

    def _classify(self, error: Exception) -> Exception:
        """The error to raise in the driver. Only a `WorkerLostError` is retried."""
        cause = getattr(error, "cause", None) or error
        if isinstance(cause, DeviceError):
            return WorkerLostError(f"{self.name} failed: {cause}")
        if isinstance(cause, UserError | JobError):
            return cause
        if isinstance(cause, RaisedError):
            return self._explain(cause)
        reason = f"{type(cause).__name__}: {cause}".splitlines()[0]
        lost = isinstance(cause, self._ray.exceptions.RayError)  # a process, a node or an object is gone
        if lost and not getattr(cause, "actor_init_failed", False):
            return WorkerLostError(f"{self.name} failed: {reason:.300}")
        return self._explain(RaisedError(reason, "".join(traceback.format_exception(error)), retry=lost))


class RayActor(RoleShell):
    """The worker's own end on Ray. It unpacks each call, and packs its result."""

    def __init__(self, name: str, environment: dict[str, str]) -> None:
        self._name = name
        os.environ.update(environment)
        process.tune()
        if environment["JAX_PLATFORMS"] == JAX_PLATFORMS["tpu"]:
            from ray._private.accelerators import tpu

            tpu.wait_for_tpu_vfio_ready()  # Ray frees a killed worker's chips before the kernel does

    def __repr__(self) -> str:
        return self._name

    def locate(self) -> tuple[str, int, int]:
        """Returns this node's address, a free port, and this process's id."""
        import ray

        host = ray.util.get_node_ip_address()
        with socket.create_server((host, 0)) as free:
            return host, free.getsockname()[1], os.getpid()

    def run(self, name: str, *packed: bytes) -> bytes:
        """Calls the method of that qualified name, with its arguments and result as msgpack."""
        method = pkgutil.resolve_name(name)
        args = [wire.unpack(kind, arg) for kind, arg in zip(wire.annotations(method), packed, strict=False)]
        return wire.pack(self.invoke(method, args))


@functools.cache
def _actor_class() -> Any:
    import ray

    return ray.remote(RayActor)
