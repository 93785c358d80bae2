"""Real Ray, real processes and real signals."""

import ipaddress
import os
import shutil
import signal
import subprocess
import threading
import time

import numpy as np
import psutil
import pytest
from commands import alive, egolap, finish, here, launch, outcome, role_pid, rows, wait_for

from egolap.cluster.workers import LocalWorker, Role, WorkerLostError
from egolap.learner.learner import Learner
from egolap.training import sync

long = pytest.mark.long
ROLES = ["driver", "learner 0", "actor 0", "reward service"]


def slow(group):
    """Costs nothing, but leaves a test time to act between steps."""
    time.sleep(0.1)
    return np.zeros(len(group.texts))


def hangs(group):
    """Inside JAX, as a sampler is when its job fails. Python cannot end such a thread without aborting."""
    import jax.numpy as jnp

    while True:
        jnp.ones((200, 200)).sum().block_until_ready()


@pytest.fixture
def job(grpo, tmp_path):
    return [*grpo, "--out", tmp_path / "run", "rewards.function=test_fleet:slow"]


def family(job):
    return psutil.Process(job.pid).children(recursive=True)


def assert_gone(processes):
    wait_for(lambda: not any(alive(process.pid) for process in processes), seconds=20)


@pytest.mark.parametrize(
    ("actors", "staleness"),
    [
        pytest.param(3, 1, marks=pytest.mark.slow),
        *(pytest.param(*case, marks=long) for case in [(1, 0), (3, 0), (1, 1)]),
    ],
)
def test_the_fleets_size_changes_nothing_and_a_local_run_is_closed(job, unbroken, tmp_path, actors, staleness):
    expected, run, home = outcome(unbroken(staleness)), tmp_path / "run", tmp_path / "home"
    home.mkdir()
    driver = launch(*job, f"fleet.actors={actors}", f"fleet.staleness={staleness}", env={"HOME": str(home)})
    wait_for(lambda: rows(run), driver)
    processes = family(driver)
    sockets = [each for p in [*processes, psutil.Process(driver.pid)] if alive(p.pid) for each in p.net_connections()]
    assert here("status", run)["state"] == "running"
    finish(driver)
    assert outcome(run) == expected
    addresses = {ipaddress.ip_address(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end}
    assert addresses and all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in addresses)
    assert_gone(processes)
    assert not list(home.iterdir())


def test_every_role_dies_and_nothing_is_lost(job, unbroken, tmp_path):
    expected, run = outcome(unbroken(1)), tmp_path / "run"
    driver = launch(*job, "fleet.staleness=1", env={"JAX_PLATFORMS": "cuda"})  # so the driver can open no device
    for step, role in enumerate(["reward service", "actor 0", "learner 0"], 1):
        wait_for(lambda step=step: len(rows(run)) >= step, driver)
        os.kill(wait_for(lambda role=role: role_pid(run, role), driver), signal.SIGKILL)
    wait_for(lambda: len(rows(run)) == 5, driver)
    processes = family(driver)
    driver.kill()
    _, messages = driver.communicate()
    assert all(f"{role} failed" in messages for role in ROLES[1:])
    assert_gone(processes)
    here(*job, "fleet.staleness=1", "fleet.actors=0")
    assert outcome(run) == expected


@long
@pytest.mark.parametrize("actors", [1, 2])
def test_a_frozen_actor_costs_at_most_one_deadline(job, unbroken, tmp_path, actors):
    expected, run = outcome(unbroken()), tmp_path / "run"
    driver = launch(*job, f"fleet.actors={actors}", f"fleet.deadline_seconds={20 if actors == 1 else 9999}")
    wait_for(lambda: rows(run), driver)
    os.kill(frozen := wait_for(lambda: role_pid(run, "actor 0"), driver), signal.SIGSTOP)
    assert finish(driver).stderr.count("actor 0 gave no answer within 20 s") == (actors == 1)
    assert outcome(run) == expected
    wait_for(lambda: not alive(frozen), seconds=10)


@pytest.mark.long
def test_with_no_room_for_an_actor_the_job_ends_with_a_message(job):
    result = egolap(*job, "sampler.resources.unicorn=1", "cluster.start_seconds=20", "cluster.restarts=0", status=1)
    assert "no actor is able to work" in result.stderr and "unicorn" in result.stderr


def test_a_reward_function_that_hangs_is_named(job):
    settings = ["fleet.actors=0", "rewards.function=test_fleet:hangs", "rewards.seconds=0.5"]
    assert "test_fleet:hangs" in egolap(*job, *settings, status=1).stderr


def test_a_local_worker_can_be_killed_while_a_call_is_starting(monkeypatch):
    worker, starting, start, done = LocalWorker("actor"), threading.Event(), threading.Thread.start, []
    worker.build(5, Role(list, ()))

    def start_late(thread):
        starting.set()
        time.sleep(0.1)
        start(thread)

    caller = threading.Thread(target=worker.submit, args=(lambda _: time.sleep(0.1) or done.append(1),))
    monkeypatch.setattr(threading.Thread, "start", start_late)
    start(caller)
    starting.wait()
    worker.kill()
    assert done == [1]
    with pytest.raises(WorkerLostError, match="stopped"):
        worker.call(5, len)


@pytest.mark.parametrize(("number", "actors"), [(signal.SIGTERM, 0), pytest.param(signal.SIGINT, 1, marks=long)])
def test_a_signal_saves_and_a_second_job_is_refused(job, unbroken, tmp_path, number, actors):
    expected, run = outcome(unbroken()), tmp_path / "run"
    driver = launch(*job, f"fleet.actors={actors}", "checkpoint.every=1000", start_new_session=True)
    wait_for(lambda: rows(run), driver)
    driver.send_signal(signal.SIGSTOP)
    assert "another job is running" in egolap(*job, status=2).stderr
    driver.send_signal(signal.SIGCONT)
    os.killpg(driver.pid, number)  # as a terminal does
    finish(driver, 128 + number)
    status = here("status", run)
    assert status["state"] == "stopped" and 0 < status["checkpoint_step"] == status["step"] < 6
    here(*job, "fleet.actors=0")
    assert outcome(run) == expected


def test_a_full_disk_loses_nothing(job, unbroken, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        settings = ["--out", disk / "run", "fleet.actors=0", "checkpoint.keep=1"]
        here(*job, *settings, "steps=2")
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - 200_000))
        assert "no space left on the disk" in egolap(*job, *settings, status=1).stderr.splitlines()[-1]
        assert here("status", disk / "run")["checkpoint_step"] == 2
        (disk / "filler").unlink()
        here(*job, *settings)
        assert outcome(disk / "run") == outcome(unbroken())
        assert [folder.name for folder in disk.glob("run/checkpoints/*")] == ["step-000006"]
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def kill_at_random(command, run, steps, kills, roles, seed):
    """SIGKILL some role at each of `kills` seeded steps: at once, a little later, or inside the next save."""
    rng, driver = np.random.default_rng(seed), None

    def saving():
        return any(not (folder / "checkpoint.json").exists() for folder in run.glob("checkpoints/step-*"))

    for index, step in enumerate(np.linspace(1, steps * 0.85, kills).round()):
        driver = driver or launch(*command)
        wait_for(lambda driver=driver: role_pid(run, "driver") == driver.pid, driver)
        wait_for(lambda step=step: len(rows(run)) >= step, driver)
        time.sleep(rng.uniform(0, 0.2) * (index % 3 == 1))
        role = roles[index % len(roles)]
        victim = wait_for(lambda role=role: role_pid(run, role), driver)
        if index % 3 == 0:
            wait_for(saving, driver)
        os.kill(victim, signal.SIGKILL)
        wait_for(lambda victim=victim: not alive(victim))
        if role == "driver":
            driver = driver.communicate() and None
    finish(driver or launch(*command))


@long
@pytest.mark.parametrize("kills", [2, 20])
def test_pretraining_survives_sigkill(sft, tmp_path, kills):
    command = [
        "pretrain",
        "smoke",
        "--data",
        sft / "data",
        "--out",
        tmp_path,
        "checkpoint.every=5",
        "checkpoint.keep=1",
    ]
    kill_at_random(command, tmp_path, 120, kills, ["driver"], seed=0)
    assert outcome(tmp_path) == outcome(sft)


@long
@pytest.mark.parametrize("staleness", [0, 1])
def test_grpo_survives_twenty_sigkills(job, tmp_path, staleness):
    command = [
        *job,
        "steps=70",
        f"fleet.staleness={staleness}",
        "checkpoint.keep=1",
        "cluster.restarts=9",
    ]  # two epochs
    here(*command, "--out", tmp_path / "unbroken", "fleet.actors=0")
    kill_at_random(command, tmp_path / "run", 70, 20, ROLES, seed=staleness)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")


@long
def test_memory_stays_flat_over_500_steps(grpo, tmp_path):
    driver = launch(
        *grpo, "--out", tmp_path, "steps=520", "fleet.staleness=1", "checkpoint.every=20", "checkpoint.keep=1"
    )

    def memory_at(step):
        """The raylet maps the object store, so its share shows how much of the store has been used."""
        wait_for(lambda: time.sleep(0.2) or len(rows(tmp_path)) >= step, driver)
        return {each.pid: each.memory_info().rss / 2**20 for each in [psutil.Process(driver.pid), *family(driver)]}

    early, late = memory_at(100), memory_at(500)
    finish(driver)
    print(f"all processes: {sum(early.values()):.0f} MiB at step 100, {sum(late.values()):.0f} MiB at step 500")
    assert max(late[pid] - early[pid] for pid in early.keys() & late.keys()) < 30


def test_the_learner_trains_on_while_its_last_weights_are_packed(job, unbroken, tmp_path, monkeypatch):
    expected, begun, overlapped = outcome(unbroken(1)), [threading.Event() for _ in range(7)], []
    update, pack = Learner.update, sync.in_process

    def noted(self, step, batch):
        begun[step].set()
        return update(self, step, batch)

    def held_back(version):
        if 0 < version.number < 6:
            overlapped.append(begun[version.number + 1].wait(20))
        return pack(version)

    monkeypatch.setattr(Learner, "update", noted)
    monkeypatch.setattr(sync, "in_process", held_back)
    here(*job, "fleet.actors=0", "fleet.staleness=1")
    assert overlapped == [True] * 5 and outcome(tmp_path / "run") == expected
