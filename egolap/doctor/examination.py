"""Runs the checks in turn. Each has a process of its own, so that a crash or a hang is a finding like any other."""

import contextlib
import dataclasses
import logging
import platform
import sys
import tempfile
import time
from importlib import metadata
from typing import Any

from egolap import child
from egolap.cluster import ray_backend, slices
from egolap.cluster.workers import Role
from egolap.config.hardware import ClusterConfig, RoleConfig
from egolap.doctor.finding import Finding, judge
from egolap.errors import JobError, UserError

SECONDS = 440  # for all the checks of a machine
START_SECONDS = 30  # for a worker on a cluster
INSTALL = (
    'install "jax[cuda13]" or "jax[tpu]", and see that no other process holds the device; '
    "on a TPU slice of several hosts, give --address"
)
REPORT = "if the device is not short of memory, report this table"
# The functions of `checks`, each with its share of the time, and the cure if it crashes or hangs.
CHECKS = {
    "device": (60, INSTALL),
    "precision": (120, REPORT),
    "repeatability": (120, REPORT),
    "resume": (180, REPORT),
    "update": (240, REPORT),
    "vllm": (180, "use sampling.backend=jax"),
}
log = logging.getLogger(__name__)


def doctor(device: str = "auto", address: str = "") -> dict[str, Any]:
    """Checks one device of this machine, or of the Ray cluster at `address`. `ok` is false if a check fails."""
    findings = _on_cluster(device, address) if address else Examiner().examine(device)
    checks = [{"check": name} | dataclasses.asdict(finding) for name, finding in findings.items()]
    return {"ok": all(each.status != "failed" for each in findings.values()), "versions": versions(), "checks": checks}


def versions() -> str:
    """Names the software that a result depends on."""
    packages = (
        f"{name} {found.version}" for name in ("egolap", "jax", "ray") for found in metadata.distributions(name=name)
    )
    return ", ".join([*dict.fromkeys(packages), f"Python {platform.python_version()}"])


class Examiner:
    """The role that checks the machine on which it runs. It leaves the device to its child processes."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + SECONDS

    def versions(self) -> str:
        return versions()

    def examine(self, device: str) -> dict[str, Finding]:
        """Runs every check, unless the device itself fails."""
        findings: dict[str, Finding] = {}
        with tempfile.TemporaryDirectory(prefix="egolap-doctor-") as scratch:
            for name, (seconds, cure) in CHECKS.items():
                if findings and findings["device"].status == "failed":
                    findings[name] = Finding("skipped", "there is no working device")
                    continue
                log.info("checking: %s", name)
                try:
                    findings |= _run(name, device, scratch, min(seconds, self._deadline - time.monotonic()))
                except JobError as error:
                    findings[name] = Finding("failed", str(error), cure)
        return findings


def _run(name: str, device: str, scratch: str, seconds: float) -> dict[str, Finding]:
    command = [sys.executable, "-m", "egolap.doctor.checks", name, scratch]
    chosen = {} if device == "auto" else {"JAX_PLATFORMS": ray_backend.JAX_PLATFORMS[device]}
    return {key: Finding(**fields) for key, fields in child.json_of(command, chosen, seconds).items()}


def _on_cluster(device: str, address: str) -> dict[str, Finding]:
    """Checks that the cluster has a worker with the driver's software, and then that worker's machine."""
    config, role = ClusterConfig(address=address), RoleConfig.model_validate({"device": device})
    try:
        with ray_backend.connect(config) as backend:
            nodes = [node for node in backend.nodes() if node["Alive"]]
            if device == "auto":
                kinds = (kind for kind in ("tpu", "gpu") if any(kind.upper() in node["Resources"] for node in nodes))
                role = RoleConfig.model_validate({"device": next(kinds, "cpu")})
            with contextlib.ExitStack() as stack:
                worker = backend.spawn("examiner", role)
                stack.callback(worker.kill)
                worker.build(START_SECONDS, Role(Examiner, ()))
                theirs = worker.call(START_SECONDS, Examiner.versions)
                detail = f"nodes: {len(nodes)}; TPU slices: {slices.describe(slices.find(nodes))}; worker: {theirs}"
                cluster = judge(theirs == versions(), detail, "install the same versions on every node")
                return {"cluster": cluster} | worker.call(SECONDS + START_SECONDS, Examiner.examine, role.device)
    except (UserError, JobError) as error:
        cure = "compare `ray status` with --address and --device; a cluster with a token needs RAY_AUTH_MODE=token"
        return {"cluster": Finding("failed", str(error), cure)}
