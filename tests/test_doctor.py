"""`egolap doctor`, on this machine and with faults put in its way."""

import json
import os
import subprocess
import sys

import jax
import pytest
from commands import TESTS, egolap
from test_scale import NODES

from egolap.cluster.ray_backend import private_environment
from egolap.doctor import checks, examination, subjects
from egolap.model import fused

CHECKS = [
    "device",
    "plain attention",
    "fused attention",
    "repeatable bits",
    "kill and resume",
    "update",
    "plan",
    "vllm",
]


def test_a_missing_device_fails_with_a_table_and_a_cure():
    out = egolap("doctor", "--device", "gpu", status=1).stdout
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in out.splitlines() if line.startswith("|")]
    assert cells[2][:2] == ["device", "failed"] and "cuda" in cells[2][2]
    assert {status for _, status, _ in cells[3:]} == {"skipped"}
    assert 'To mend device: install "jax[cuda13]"' in out


def test_a_check_that_hangs_is_a_failure(monkeypatch):
    monkeypatch.setattr(examination, "SECONDS", 0.2)
    result = examination.doctor("cpu")
    assert not result["ok"] and "no answer" in result["checks"][0]["detail"]


@pytest.mark.long
def test_a_kernel_with_a_wrong_backward_pass_is_caught(tmp_path, monkeypatch):
    def forgets_the_keys(queries, keys, *others, kernel=fused._kernel):
        return kernel(queries, jax.lax.stop_gradient(keys), *others)

    monkeypatch.setattr(fused, "_kernel", forgets_the_keys)
    subjects.make_all(tmp_path)
    found = checks.precision(tmp_path)
    assert (found["plain attention"].status, found["fused attention"].status) == ("ok", "failed")


@pytest.mark.long
def test_a_worker_of_a_cluster_passes_every_check(tmp_path):
    env = private_environment(tmp_path) | {"PYTHONPATH": str(TESTS), "XLA_FLAGS": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", NODES], env=os.environ | env, **pipes) as cluster:
        result = json.loads(egolap("doctor", "--address", cluster.stdout.readline().strip(), "--json", env=env).stdout)
    statuses = {each["check"]: each["status"] for each in result["checks"]}
    assert statuses == dict.fromkeys(["cluster", *CHECKS], "ok") | {"vllm": "skipped"}
