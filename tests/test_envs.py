"""Users' environments: real child processes that crash, hang, or have an interpreter of their own."""

import contextlib
import os
import subprocess
import sys
import traceback
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
import toys
from commands import TESTS, alive, launch, wait_for

from egolap.envs.episodes import run_episodes
from egolap.envs.hosts import Hosts
from egolap.errors import JobError, UserError
from egolap.trajectories import EpisodePlan


def run(task, seeds=(4, 5, 6), python="", seconds=30, max_steps=99, decide=None):
    """Moves the first arm 1 cm forward in each episode, two steps at a time."""
    target = toys.Reach.state + 0.01 * np.eye(20)[0]
    plans = [EpisodePlan(task=task, seed=seed, max_steps=max_steps) for seed in seeds]
    with contextlib.closing(Hosts(python, seconds)) as hosts:
        return run_episodes(hosts, plans, decide or (lambda running: [np.array([target] * 2)] * len(running)), 2)


@pytest.fixture
def faults(tmp_path, monkeypatch):
    def plan(*lines, name="faults"):
        (tmp_path / name).write_text("\n".join(lines))
        monkeypatch.setenv("FAULTS", str(tmp_path / name))
        return tmp_path / name

    return plan


REWARDS = [0, pytest.approx(1 - np.hypot(0.002, 0.015) / 0.1, abs=1e-5)]


def test_termination_and_truncation_are_told_apart():
    (ended,), (cut,), (just,) = (
        run("Reach-v0", [0]),
        run("Endless-v0", [0], max_steps=5),
        run("Reach-v0", [0], max_steps=3),
    )
    assert (ended.rewards, ended.steps, cut.rewards, cut.steps) == (REWARDS, 3, [1, 1, 0.5], 5)
    flags = [(each.latest["terminated"], each.latest["truncated"]) for each in (ended, cut, just)]
    assert flags == [(True, False), (False, True), (True, False)]


def test_an_image_whose_memory_is_reused_stays_as_it_was_seen():
    seen = []

    def decide(running):
        seen.append(running[0].latest["images"]["base"])
        return [np.zeros((1, 20))]

    run("Endless-v0", [0], max_steps=3, decide=decide)
    assert [image.max() for image in seen] == [99, 51, 52]


@pytest.mark.parametrize("fault", ["raise", "hang"])
def test_a_passing_fault_changes_nothing(faults, fault, capfd):
    file = faults(fault)
    episodes = run("toys:Faulty-v0", seconds=2)
    assert not file.read_text() and [(each.rewards, each.error) for each in episodes] == [(REWARDS, "")] * 3
    assert not capfd.readouterr().out  # which would spoil --json


def test_an_episode_that_breaks_twice_is_given_up_with_the_reason(faults):
    faults("raise", "kill")
    found = [(each.rewards, each.error) for each in run("toys:Faulty-v0")]
    assert found == [(REWARDS, ""), ([], "it was ended by SIGKILL"), (REWARDS, "")]


def test_an_environment_that_always_breaks_ends_the_job(faults):
    faults(*["raise"] * 9, name="everywhere")
    with pytest.raises(JobError, match="keeps failing, last with the seed 4: RuntimeError: the physics") as raised:
        run("toys:Faulty-v0", [4])
    assert 'toys.py", line' in "".join(traceback.format_exception(raised.value))


def test_mistakes_are_named_at_once():
    with pytest.raises(UserError, match="cannot make the environment absent:Thing-v0"):
        run("absent:Thing-v0")
    with pytest.raises(UserError, match="cannot run the environments' interpreter /no/python"):
        run("toys:Reach-v0", python="/no/python")
    with pytest.raises(UserError, match="must observe a dict"):
        run("CartPole-v1")


def test_an_interpreter_that_has_only_gymnasium(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    (packages,) = tmp_path.glob("lib/python*/site-packages")
    for pattern in ("gymnasium", "numpy", "numpy.libs", "cloudpickle", "farama_notifications", "typing_extensions.py"):
        for found in Path(gymnasium.__file__).parents[1].glob(pattern):
            (packages / found.name).symlink_to(found)
    (packages / "only_there.py").symlink_to(TESTS / "toys.py")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert [each.rewards for each in run("only_there:Reach-v0", python=str(tmp_path / "bin/python"))] == [REWARDS] * 3


def test_a_hung_environment_dies_with_its_job(faults):
    file = faults("hang")
    job = launch(
        program=("-c", "import test_envs; test_envs.run('toys:Faulty-v0')"),
        env=dict(os.environ) | {"PYTHONPATH": str(TESTS)},
    )
    wait_for(lambda: not file.read_text(), job)
    (child,) = psutil.Process(job.pid).children()
    job.kill()
    job.communicate()
    wait_for(lambda: not alive(child.pid), seconds=10)
