"""Devices as a (data, fsdp) mesh. Batches are split over both axes, and each weight over the second."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np
import psutil
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import NamedSharding

from egolap import process, wire
from egolap.config.hardware import RoleConfig
from egolap.errors import DeviceError, TooLargeError, UserError
from egolap.model import fused
from egolap.training.setup import LearnerSetup

AXES = ("data", "fsdp")
AXIS_TYPES = (jax.sharding.AxisType.Auto,) * len(AXES)  # the compiler lays out what lies between inputs and outputs
SMALLEST_SHARDED = 4096  # elements; smaller tensors are replicated
DIGEST_BYTES = 128  # room for an array's digest, which has its type and shape too
# On attention, XLA's CPU kernels for a matmul fused with its neighbours are slower than the two apart.
UNFUSED_MATMULS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
}


def _after_compiling(event: str, duration_secs: float, **_: str | int) -> None:
    """Return the compiler's memory to the system. The allocator is set to keep what is freed."""
    if event.startswith("/jax/core/compile/") and duration_secs > 0.3:
        process.release_memory()


jax.monitoring.register_event_duration_secs_listener(_after_compiling)


def reserve_cpu_devices(count: int) -> None:
    """Ask for virtual CPU devices. Once JAX has started it is too late, and `Mesh.create` reports any shortfall."""
    if count > max(1, jax.config.values["jax_num_cpu_devices"]):
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


class Mesh:
    """A role's devices, and how weights and batches are laid out on them."""

    def __init__(self, devices: jax.sharding.Mesh | jax.sharding.AbstractMesh, attention: str = "plain") -> None:
        self.devices = devices
        self.batch = NamedSharding(devices, jax.P(AXES))
        self.replicated = NamedSharding(devices, jax.P())
        self._fused_attention = attention == "fused"

    @classmethod
    def create(cls, name: str, role: RoleConfig, fsdp: int = 1, hosts: int = 1) -> Self:
        """A mesh of the first `role.devices` devices of each host. `name` is the role's table in the config."""
        reserve_cpu_devices(role.devices)
        platform = None if role.device == "auto" else role.device
        try:
            by_host = [jax.local_devices(host, platform)[: role.devices] for host in range(hosts)]
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[0]
            raise DeviceError(
                f"{name}.device is {role.device}, but JAX cannot open it: {cause}; run `egolap doctor`"
            ) from error
        devices = [device for host in by_host for device in host]
        if len(devices) < hosts * role.devices:
            raise UserError(f"{name}.devices is {role.devices}, but JAX finds {len(by_host[0])}; lower it")
        fsdp = fsdp or len(devices)
        grid = mesh_utils.create_device_mesh((len(devices) // fsdp, fsdp), devices, allow_split_physical_axes=True)
        return cls(jax.sharding.Mesh(grid, AXES, AXIS_TYPES), role.attention)

    @classmethod
    def for_learner(cls, setup: LearnerSetup) -> Self:
        """Join the learner's other hosts, if it has any, and make a mesh of all their devices."""
        hardware = setup.hardware
        reserve_cpu_devices(hardware.devices)
        if hardware.hosts > 1:
            jax.config.update("jax_enable_preemption_service", False)  # the driver handles SIGTERM
            jax.distributed.initialize(
                setup.coordinator,
                hardware.hosts,
                setup.rank,
                cluster_detection_method="deactivate",
                initialization_timeout=int(setup.start_seconds),
                coordinator_bind_address=setup.coordinator,
            )
        mesh = cls.create("learner", hardware, hardware.fsdp, hardware.hosts)
        mesh.check_fits("learner", hardware, setup.planned_gib)
        return mesh

    def check_fits(self, name: str, role: RoleConfig, planned_gib: float) -> None:
        """Refuse a role whose plan needs more memory than JAX may use on one of its devices."""
        device = self.devices.local_devices[0]
        host_share = psutil.virtual_memory().total / role.devices  # a CPU device states no limit
        available = role.memory_gib or (device.memory_stats() or {}).get("bytes_limit", host_share) / 2**30
        if planned_gib > available:
            raise TooLargeError(
                f"the {name} needs about {planned_gib:.3g} GiB on each device, and {device.device_kind} offers "
                f"{available:.3g}; start from the gpu-24gb preset, try settings with `egolap plan`, "
                f"or overrule this with {name}.memory_gib"
            )

    @property
    def size(self) -> int:
        return self.devices.size

    def sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        """How a weight of this shape is laid out: split along its longest axis that divides evenly."""
        even = [axis for axis, size in enumerate(shape) if size % self.devices.shape["fsdp"] == 0]
        if not even or np.prod(shape) < SMALLEST_SHARDED:
            return self.replicated
        longest = max(even, key=lambda axis: shape[axis])
        return NamedSharding(self.devices, jax.P(*[None] * longest, "fsdp"))

    def shardings(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: self.sharding(leaf.shape), tree)

    def shard_weights(self, weights: Mapping[str, np.ndarray | jax.Array]) -> dict[str, jax.Array]:
        """Put weights on the devices. Each host must hold the whole of each."""
        sharded = {}
        for name, array in weights.items():
            sharding = self.sharding(array.shape)
            if isinstance(array, jax.Array):
                sharded[name] = jax.device_put(array, sharding)
            else:
                sharded[name] = jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
        return sharded

    def local_rows(self, size: int) -> list[int]:
        """The rows of a batch of `size` that this host's devices hold."""
        slices = self.batch.addressable_devices_indices_map((size,)).values()
        return sorted(row for part in slices if part for row in range(size)[part[0]])

    def shard_batch[Tree](self, rows: Tree) -> Tree:
        """Make a batch on the devices from each host's `local_rows`. Hosts that padded less are padded further."""
        if jax.process_count() == 1:
            return jax.device_put(rows, self.batch)  # one call, and so quicker on small arrays
        shapes = multihost_utils.process_allgather(jax.tree.map(lambda x: np.array(x.shape), rows))
        rows = jax.tree.map(_pad_to_largest, rows, shapes)
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(self.batch, x), rows)

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """Compile `function` for this mesh."""
        on_cpu = isinstance(self.devices, jax.sharding.Mesh) and self.devices.devices.flat[0].platform == "cpu"
        if on_cpu:
            options["compiler_options"] = UNFUSED_MATMULS

        def on_mesh(*args: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self.batch.mesh.abstract_mesh), fused.ENABLED(self._fused_attention):
                return function(*args)

        return jax.jit(on_mesh, **options)


def _pad_to_largest(array: np.ndarray, shapes_by_host: np.ndarray) -> np.ndarray:
    return np.pad(array, [(0, missing) for missing in shapes_by_host.max(axis=0) - array.shape])


def replicate(array: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    """Starts to bring the whole array within every host's reach. Reading the result involves no other host."""
    if isinstance(array, np.ndarray) or array.is_fully_addressable or array.is_fully_replicated:
        return array
    assert isinstance(array.sharding, NamedSharding)
    return jax.device_put(array, array.sharding.update(spec=jax.P()))


def gather(array: jax.Array | np.ndarray) -> np.ndarray:
    """The whole array, on every host."""
    return np.asarray(replicate(array))


def digest(weights: Mapping[str, jax.Array | np.ndarray]) -> str:
    """`wire.digest` of sharded weights. The hosts take the tensors in turn, so that each reads only its share."""
    names, hosts = sorted(weights), jax.process_count()
    digests = np.zeros((len(names), DIGEST_BYTES), np.uint8)
    for index, name in enumerate(names):
        whole = jax.block_until_ready(replicate(weights[name]))  # one at a time, to bound the memory
        if index % hosts == jax.process_index():
            text = wire.array_digest(np.asarray(whole)).encode()
            digests[index, : len(text)] = list(text)
    if hosts > 1:
        digests = multihost_utils.process_allgather(digests).max(axis=0)
    return wire.combine({name: bytes(row).rstrip(b"\0").decode() for name, row in zip(names, digests, strict=True)})
