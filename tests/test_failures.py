"""What a failure in a worker leaves behind, and which failures are tried again."""

import os
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from commands import egolap, here

from egolap import files
from egolap.actors.sampler import Sampler
from egolap.cluster import ray_backend
from egolap.cluster.fleet import Fleet, FleetSpec
from egolap.cluster.workers import Backend, Role
from egolap.config.hardware import ClusterConfig
from egolap.errors import JobError
from egolap.orchestrator.versions import Versions
from egolap.runs.folder import RunFolder
from egolap.training import sync
from egolap.training.state import TrainState


def faulty_code(*_):
    raise ValueError("shapes 3 and 4 differ")


def only_traceback(run):
    (file,) = run.glob("logs/*")
    return file, file.read_text()


@pytest.mark.parametrize(
    ("role", "owner", "method"), [("learner 0", TrainState, "__init__"), ("actor 0", Sampler, "rollout")]
)
def test_an_exception_in_a_role_is_named_and_its_traceback_kept(grpo, tmp_path, monkeypatch, role, owner, method):
    monkeypatch.setattr(owner, method, faulty_code)
    with pytest.raises(JobError, match=f"{role} failed: ValueError: shapes 3 and 4 differ") as raised:
        here(*grpo, "--out", tmp_path, "fleet.actors=0")
    file, trace = only_traceback(tmp_path)
    assert str(file) in str(raised.value) and "in faulty_code" in trace


@pytest.mark.slow
def test_a_reward_function_that_raises_on_ray_is_not_retried(grpo, tmp_path):
    messages = egolap(*grpo, "--out", tmp_path, "rewards.function=test_failures:faulty_code", status=1).stderr
    file, trace = only_traceback(tmp_path)
    assert "shapes 3 and 4 differ" in messages and str(file) in messages and "replacing it" not in messages
    assert "in faulty_code" in trace


class Failing:
    """A role whose first process meets a device error, and every later one a fault in the code."""

    def __init__(self, attempts: str) -> None:
        self.attempts = Path(attempts)

    def work(self) -> None:
        self.attempts.write_text(self.attempts.read_text() + "x")
        if self.attempts.read_text() == "x":
            raise jax.errors.JaxRuntimeError("UNAVAILABLE: the device has halted")
        faulty_code()


def run_failing(folder):
    spec = FleetSpec(name="worker", role=Role(Failing, (f"{folder}/attempts",)), deadline_seconds=99)
    with ray_backend.connect(ClusterConfig()) as backend:
        backend.logs = files.path(folder) / "logs"
        with Fleet(backend, ClusterConfig(), spec) as fleet, pytest.raises(JobError, match="shapes 3 and 4 differ"):
            fleet.call(Failing.work)


@pytest.mark.slow
def test_on_ray_a_device_error_is_retried_and_a_fault_in_the_code_is_not(tmp_path):
    (tmp_path / "attempts").touch()
    messages = egolap(program=("-c", f"import test_failures; test_failures.run_failing({str(tmp_path)!r})")).stderr
    assert (tmp_path / "attempts").read_text() == "xx" and messages.count("replacing it") == 1
    device, code = sorted(tmp_path.glob("logs/*"), key=os.path.getmtime)
    assert "the device has halted" in device.read_text() and "in faulty_code" in code.read_text()


def test_in_one_process_a_late_sampler_is_not_built_again(grpo, tmp_path, monkeypatch):
    samplers, over = set(), threading.Event()

    def late(self, request):
        samplers.add(self)
        over.wait(3)

    monkeypatch.setattr(Sampler, "rollout", late)
    with pytest.raises(JobError, match=r"actor 0 gave no answer within 1 s.* fleet.deadline_seconds"):
        here(*grpo, "--out", tmp_path, "fleet.actors=0", "fleet.deadline_seconds=1")
    over.set()
    assert len(samplers) == 1


def test_a_broken_connection_is_not_called_a_failed_write(grpo, tmp_path, monkeypatch):
    def disconnected(*_):
        raise ConnectionResetError("the peer has gone")

    monkeypatch.setattr(RunFolder, "append", disconnected)
    with pytest.raises(JobError, match=r"^ConnectionResetError: the peer has gone"):
        here(*grpo, "--out", tmp_path, "fleet.actors=0")


class Replaceable(Backend):
    """Threads that stand in for processes, so that a lost one is replaced."""

    remote = True


class Squarer:
    def __init__(self, calls, last_done):
        self.calls, self.last_done = calls, last_done

    def square(self, number):
        self.calls.append(number)
        if number == 0:
            assert self.last_done.wait(30)  # so the first item ends after later ones
        if number == 2 and self.calls.count(2) == 1:
            raise jax.errors.JaxRuntimeError("UNAVAILABLE: the device has halted")
        if number == 4:
            self.last_done.set()
        return number**2


def test_a_fleets_map_keeps_the_order_and_redoes_a_lost_item(tmp_path):
    backend, calls = Replaceable(), []
    backend.logs = files.path(tmp_path)
    spec = FleetSpec(name="worker", role=Role(Squarer, (calls, threading.Event())), size=2, deadline_seconds=60)
    with Fleet(backend, ClusterConfig(), spec) as fleet:
        assert list(fleet.map(Squarer.square, range(5))) == [0, 1, 4, 9, 16]
        assert sorted(each["restarts"] for each in fleet.processes()) == [0, 1]
    assert sorted(calls) == [0, 1, 2, 2, 3, 4]


class Mirror:
    """An actor that answers with the weights that it holds."""

    def __init__(self):
        self.held = None

    def load(self, update):
        self.held = sync.decode(update, self.held)

    def rollout(self, request):
        return float(self.held.tensors["w"][0])


@pytest.mark.parametrize("first_asked", [1, 2])
def test_after_a_rollback_an_idle_actor_drops_the_lost_weights(first_asked):
    def published(*values):
        versions, previous = Versions(Backend(), staleness=2), None
        for number, value in enumerate(values):
            version = sync.Version(number, {"w": np.full(1000, value, np.float32)})
            versions.publish(sync.encode(version, previous))
            previous = version
        return versions

    spec = FleetSpec(name="actor", role=Role(Mirror, ()), deadline_seconds=60)
    with Fleet(Backend(), ClusterConfig(), spec) as fleet:

        def ask(weights):
            return fleet.gather(fleet.submit(Mirror.rollout, [None], weights))

        assert ask(published(0, 10).at_least(1)) == [10]
        assert ask(published(0, 11, 12).at_least(first_asked)) == [10 + first_asked]
