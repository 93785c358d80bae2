"""Devices as a (data, fsdp) mesh. Batches split over both axes, and each weight over the second."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import NamedSharding

from egolap import process, wire
from egolap.config.jobs import RoleConfig
from egolap.errors import UserError
from egolap.model import fused
from egolap.rollouts import Peer

AXES = ("data", "fsdp")
SMALLEST_SPLIT = 4096  # elements; smaller tensors are replicated
Tree = TypeVar("Tree")


def _after_compiling(event: str, duration_secs: float, **_: str | int) -> None:
    """The allocator is set to keep freed memory, but what the compiler used will not be needed again."""
    if event.startswith("/jax/core/compile/") and duration_secs > 0.3:
        process.release_memory()


jax.monitoring.register_event_duration_secs_listener(_after_compiling)


def reserve_cpu_devices(count: int) -> None:
    """Virtual CPU devices. Once JAX has started it is too late, and `Mesh.claim` reports any shortfall."""
    if count > max(1, jax.config.values["jax_num_cpu_devices"]):
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def join_hosts(peer: Peer, hosts: int, seconds: float) -> None:
    if hosts > 1:
        jax.config.update("jax_enable_preemption_service", False)  # the driver handles SIGTERM
        jax.distributed.initialize(
            peer.coordinator, hosts, peer.rank, cluster_detection_method="deactivate",
            initialization_timeout=int(seconds), coordinator_bind_address=peer.coordinator,
        )  # fmt: skip


class Mesh:
    def __init__(self, devices: jax.sharding.Mesh | jax.sharding.AbstractMesh, attention: str = "plain") -> None:
        self.devices, self._fused = devices, attention == "fused"
        self.batch, self.replicated = NamedSharding(devices, jax.P(AXES)), NamedSharding(devices, jax.P())

    @classmethod
    def claim(cls, name: str, role: RoleConfig, fsdp: int = 1, hosts: int = 1) -> Self:
        """The first `role.devices` devices of each host."""
        reserve_cpu_devices(role.devices)
        backend = None if role.device == "auto" else role.device
        try:
            found = [jax.local_devices(host, backend)[: role.devices] for host in range(hosts)]
        except RuntimeError:
            raise UserError(f"{name}.device is {role.device}, but JAX finds none; check the JAX install") from None
        devices = [device for host in found for device in host]
        if len(devices) < hosts * role.devices:
            raise UserError(f"{name}.devices is {role.devices}, but JAX finds {len(found[0])}; lower it")
        fsdp = fsdp or len(devices)
        grid = mesh_utils.create_device_mesh((len(devices) // fsdp, fsdp), devices)
        return cls(jax.sharding.Mesh(grid, AXES), role.attention)

    def sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        """A weight splits along its longest axis that divides evenly."""
        even = [axis for axis, size in enumerate(shape) if size % self.devices.shape["fsdp"] == 0]
        if not even or np.prod(shape) < SMALLEST_SPLIT:
            return self.replicated
        return NamedSharding(self.devices, jax.P(*[None] * max(even, key=lambda axis: shape[axis]), "fsdp"))

    def shardings(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: self.sharding(leaf.shape), tree)

    def place(self, weights: Mapping[str, np.ndarray | jax.Array]) -> dict[str, jax.Array]:
        return {
            name: jax.device_put(array, self.sharding(array.shape))
            if isinstance(array, jax.Array)
            else jax.make_array_from_callback(array.shape, self.sharding(array.shape), array.__getitem__)
            for name, array in weights.items()
        }

    def local_rows(self, size: int) -> list[int]:
        """The rows of a batch that this host's devices hold."""
        parts = self.batch.addressable_devices_indices_map((size,)).values()
        return sorted(row for part in parts if part for row in range(size)[part[0]])

    def split(self, rows: Tree) -> Tree:
        """A batch from each host's `local_rows`. Hosts that padded less than others are padded further."""
        if jax.process_count() > 1:
            widths = multihost_utils.process_allgather(jax.tree.map(lambda x: np.array(x.shape), rows))
            rows = jax.tree.map(lambda x, w: np.pad(x, [(0, n) for n in w.max(0) - x.shape]), rows, widths)
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(self.batch, x), rows)

    def jit(self, function: Callable[..., Any], mostly_prefix: bool = False, **options: Any) -> Callable[..., Any]:
        """`function`, compiled to run on this mesh."""
        if (
            mostly_prefix
            and isinstance(self.devices, jax.sharding.Mesh)
            and self.devices.devices.flat[0].platform == "cpu"
        ):
            # XLA's library kernels for a matmul with its neighbours are slower on square attention than the two apart.
            options["compiler_options"] = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}

        def on_mesh(*args: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self.batch.mesh.abstract_mesh), fused.ENABLED(self._fused):
                return function(*args)

        return jax.jit(on_mesh, **options)


def gather(array: jax.Array) -> np.ndarray:
    """The whole array, on every host."""
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


def digest(weights: Mapping[str, jax.Array]) -> str:
    """`wire.digest`, with one tensor at a time on the host."""
    return wire.combine({name: wire.array_digest(gather(weights[name])) for name in sorted(weights)})
