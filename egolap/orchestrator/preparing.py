"""`egolap data prepare --address`: a worker on each of a Ray cluster's CPUs."""

from collections.abc import Generator, Sequence

from egolap.cluster import ray_backend
from egolap.config.jobs import ClusterConfig, RoleConfig
from egolap.data.prepare import Order, Preparer
from egolap.data.writing import Entry
from egolap.orchestrator import pool


def on_cluster(address: str, order: Order, indices: Sequence[int]) -> Generator[Entry, None, None]:
    settings, hardware = ClusterConfig(address=address), RoleConfig(device="cpu", cpus=1)
    with ray_backend.connect(settings) as site:
        yield from pool.spread(site, settings, site.cpus, hardware, (Preparer, order), Preparer.write, indices)
