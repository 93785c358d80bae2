"""Where a role may run among TPU slices. libtpu starts only once every host of a slice has joined, and no other."""

import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from egolap.config.hardware import LearnerConfig, RoleConfig
from egolap.errors import UserError

NAME, TOPOLOGY = "ray.io/tpu-slice-name", "ray.io/tpu-topology"  # labels that Ray gives each TPU node
MOST_ISOLATED = 2  # chips; Ray cuts a process with no more than these off from the rest of its slice


class Slice(NamedTuple):
    """The hosts of a slice that are up."""

    hosts: int
    chips_per_host: int
    chips: int  # of the whole slice, by its topology

    @property
    def is_whole(self) -> bool:
        return self.hosts * self.chips_per_host >= self.chips


def find(nodes: Iterable[Mapping[str, Any]], resources: Iterable[str] = ()) -> dict[str, Slice]:
    """Groups the living nodes of `ray.nodes()` that have TPUs, and these custom resources, into slices."""
    members = collections.defaultdict(list)
    for node in nodes:
        if node["Alive"] and NAME in node["Labels"] and {"TPU", *resources} <= node["Resources"].keys():
            members[node["Labels"][NAME]].append(node)
    slices = {}
    for name, (first, *others) in sorted(members.items()):
        chips = math.prod(map(int, first["Labels"].get(TOPOLOGY, "0").split("x")))
        slices[name] = Slice(1 + len(others), int(first["Resources"]["TPU"]), chips)
    return slices


def selector(name: str, role: RoleConfig, slices: Mapping[str, Slice]) -> dict[str, str] | None:
    """Returns the labels of the nodes on which a TPU role can start, or None if its slice may yet come up."""
    hosts = role.hosts if isinstance(role, LearnerConfig) else 1
    if hosts == 1 and (role.devices <= MOST_ISOLATED or not slices):
        return {}
    whole = {key: found for key, found in slices.items() if found.is_whole}
    chips = {key: found.chips_per_host for key, found in whole.items() if found.hosts == hosts}
    if hosts == 1 and (roomy := [key for key in chips if chips[key] >= role.devices]):
        return {NAME: f"in({','.join(roomy)})"}
    if exact := [key for key in chips if chips[key] == role.devices]:
        return {NAME: exact[0]}  # the same one for every host
    if not slices or len(whole) < len(slices):
        return None
    raise UserError(
        f"{name} needs a whole TPU slice of {hosts} hosts × {role.devices} chips, and the cluster has "
        f"{describe(slices)}; set its hosts and devices to those of one slice"
    )


def describe(slices: Mapping[str, Slice]) -> str:
    """Lists slices for a message."""
    parts = [
        f"{key} ({found.hosts} × {found.chips_per_host}{'' if found.is_whole else f', of {found.chips} chips'})"
        for key, found in slices.items()
    ]
    return ", ".join(parts) or "none"
