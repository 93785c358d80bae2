"""`egolap data prepare --address`: a worker on each of a Ray cluster's CPUs."""

from collections.abc import Generator, Sequence

from egolap.cluster import ray_backend
from egolap.cluster.fleet import Fleet, FleetSpec
from egolap.cluster.workers import Role
from egolap.config.hardware import ClusterConfig, RoleConfig
from egolap.data.prepare import Order, Preparer
from egolap.data.writing import Entry


def on_cluster(address: str, order: Order, indices: Sequence[int]) -> Generator[Entry, None, None]:
    """Prepare the episodes with these indices, and yield each one's entry."""
    cluster = ClusterConfig(address=address)
    with ray_backend.connect(cluster) as backend:
        spec = FleetSpec(
            name="worker",
            role=Role(Preparer, (order,)),
            size=min(backend.cpus, len(indices)),
            hardware=RoleConfig(device="cpu", cpus=1),
            deadline_seconds=cluster.step_seconds,
        )
        with Fleet(backend, cluster, spec) as fleet:
            yield from fleet.map(Preparer.write, indices)
