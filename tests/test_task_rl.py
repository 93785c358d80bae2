"""`egolap rl`, as users run it."""

import json
import os
import shutil
import signal

import av
import numpy as np
import pytest
import toys
from commands import egolap, here, launch, outcome, role_pid, rows, wait_for
from test_imported import imported, moving

import egolap as api
from egolap import control
from egolap.actors import explorer
from egolap.checkpoints import manifest, store
from egolap.errors import JobError, UserError

TOY = ["env.tasks=Reach-v0", "env.batch=16", "env.episodes_per_request=32", "episodes_per_step=32", "update.batch=16"]
TOY += ["critic.updates=20", "critic.batch=64", "critic.learning_rate=5e-3", "checkpoint.every=99", "fleet.actors=0"]


@pytest.fixture(scope="session")
def job(sft):
    return ["rl", "smoke", "--init", sft, "episodes=24", "checkpoint.keep=9", "fleet.staleness=1", "guided.anchor=0.5"]


@pytest.fixture(scope="session")
def whole(once, job):
    return once("task-rl", *job, "fleet.actors=0")


def weights_of(run):
    return store.load(manifest.find(run, best=False).folder / manifest.WEIGHTS)


def changed_parts(run):
    before, after = weights_of(run / "start"), weights_of(run)
    assert before.keys() == after.keys()  # the critic and any adapters are not in the model
    return {name.partition(".")[0] for name in before if not np.array_equal(before[name], after[name])}


def miss_m(checkpoint):
    """How far the served policy's mean motion is from the toy's best."""
    seen = toys.Reach("rgb_array").observe()
    answers = api.Policy(checkpoint).answer([api.Request(**seen, seed=seed) for seed in range(64)])
    ends = [control.targets(seen["state"], each.actions, "base", 10)[2, :2] for each in answers]
    return np.linalg.norm(np.mean(ends, 0) - seen["state"][:2] - toys.BEST_M)


@pytest.mark.parametrize(
    "settings",
    [
        ["guided.noise=0.2"],
        pytest.param(["guided.noise=0.2", "env.tasks=Blind-v0"], marks=pytest.mark.long),
        pytest.param(["method=ppo", "update.passes=2"], marks=pytest.mark.long),
        pytest.param(["method=group", "update.passes=2"], marks=pytest.mark.long),
    ],
    ids=["guided", "blind", "ppo", "group"],
)
def test_the_served_policy_finds_the_best_action(sft, tmp_path, settings):
    here(
        "rl",
        "smoke",
        "--init",
        sft,
        "--out",
        tmp_path,
        *TOY,
        "episodes=1280",
        "optimizer.learning_rate=3e-3",
        *settings,
    )
    before, after = miss_m(sft), miss_m(tmp_path)
    assert after < 0.4 * before
    assert changed_parts(tmp_path) == {"expert"} and max(row["sampler_mismatch"] for row in rows(tmp_path)) < 1e-5


def test_a_killed_run_resumes_to_the_same_bits_with_its_replay(job, whole, tmp_path):
    driver = launch(*job, "--out", tmp_path, "fleet.actors=0", "episodes=999")
    wait_for(lambda: manifest.saved_steps(tmp_path), driver)
    driver.kill()
    driver.communicate()
    for step in manifest.saved_steps(tmp_path)[1:]:  # if it got further before the kill
        shutil.rmtree(manifest.step_folder(tmp_path, step))
    (tmp_path / "rollouts/step-000001.parquet").rename(tmp_path / "aside")
    with pytest.raises(UserError, match=r"step-000001\.parquet is missing, and the critic learns from it"):
        here(*job, "--out", tmp_path, "fleet.actors=0")
    (tmp_path / "aside").rename(tmp_path / "rollouts/step-000001.parquet")
    with pytest.raises(UserError, match=r"env\.tasks is \['pick-can'\], but"):
        here(*job, "--out", tmp_path, "env.tasks=pick-can")
    here(*job, "--out", tmp_path, "fleet.actors=0")
    assert outcome(tmp_path) == outcome(whole)


@pytest.mark.long
@pytest.mark.parametrize("actors", [3, 1])
def test_neither_the_fleets_size_nor_deaths_change_anything(job, whole, tmp_path, actors):
    driver = launch(*job, "--out", tmp_path, f"fleet.actors={actors}")
    for step, role in enumerate(["actor 0", "learner 0"], 1):
        wait_for(lambda step=step: len(rows(tmp_path)) >= 2 * step - 1, driver)
        os.kill(wait_for(lambda role=role: role_pid(tmp_path, role), driver), signal.SIGKILL)
    assert "learner 0 failed" in driver.communicate(timeout=400)[1] and driver.returncode == 0
    assert outcome(tmp_path) == outcome(whole)


@pytest.mark.long
@pytest.mark.parametrize("mesh", [["learner.hosts=2"], ["learner.devices=2", "sampler.devices=2", "fleet.actors=0"]])
def test_a_sharded_learner_gives_the_one_device_gradients(job, whole, tmp_path, mesh):
    egolap(*job, "--out", tmp_path, "episodes=12", *mesh)
    for key in ("gradient_norm", "critic_gradient_norm"):
        ours, theirs = ([row[key] for row in rows(run)[1:3]] for run in (tmp_path, whole))
        np.testing.assert_allclose(ours, theirs, rtol=5e-3)


def test_episodes_are_recorded_and_shown(whole, sft, tmp_path):
    episodes = api.read_rollouts(whole).to_pylist()
    assert [each["version"] for each in episodes[::4]] == [0, 0, 1, 2, 3, 4]
    assert {(each["steps"], each["terminated"], each["truncated"], len(each["rewards"])) for each in episodes} == {
        (9, False, True, 3)
    }
    assert len({each["seed"] for each in episodes}) == 24
    assert manifest.find(whole).metadata.model.expert.denoising_steps == 2
    status = here("status", whole)
    assert status["episodes"] == 24 and [each["task"] for each in status["training_success"]] == [
        "pick-ball",
        "pick-block",
    ]
    with av.open(next(whole.glob("failures/*.webm"))) as video:
        assert [(frame.width, frame.height) for frame in video.decode(video=0)] == [(96, 32)] * 3
    found = here("report", whole, "--out", tmp_path / "page.html")["findings"]
    assert "No recent training episode succeeded in pick-ball, pick-block." in found
    assert all(part in (tmp_path / "page.html").read_text() for part in ("Explained variance", "data:video/webm"))
    with pytest.raises(UserError, match="was run without a dataset"):
        here("eval", whole)


@pytest.mark.slow
def test_a_run_that_gets_worse_serves_its_start_and_is_compared(sft, whole, tmp_path, monkeypatch):
    monkeypatch.setattr(toys.Reach, "info", lambda self, _: {"success": self.seed % 2, "privileged": [0]})
    job = ["rl", "smoke", "--init", sft, *TOY, "episodes=64", "sim.every=1"]
    assert here(*job, "--out", tmp_path / "a")["best_step"] == 0
    here(*job, "--fork", tmp_path / "a", "--out", tmp_path / "b", "episodes=96", "guided.gain=5", "sim.every=0")
    assert [manifest.find(tmp_path / run).metadata.model.expert.denoising_steps for run in "ab"] == [10, 2]
    sim = ["--sim", "episodes=6", "--sim", "workers=0", "--sim", "batch=4"]
    arms = here("compare", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "page.html", *sim)["arms"]
    assert [arm["tasks"] for arm in arms] == [{"Reach-v0": 0.5}] * 2 and "guided.gain=5" in arms[1]["name"]
    assert "Success in training" in (tmp_path / "page.html").read_text()


@pytest.mark.long
@pytest.mark.parametrize(
    ("settings", "parts"),
    [
        (["train=trunk", "lora.rank=2", "precision=bfloat16"], {"expert", "trunk"}),
        (["train=all", "supervised.flow_weight=1", "supervised.batch_size=4"], {"expert", "trunk", "vision"}),
    ],
)
def test_more_than_the_expert_can_train_and_resume(job, tmp_path, settings, parts):
    job = [*job, "fleet.actors=0", "update.microbatches=2", *settings]
    here(*job, "--out", tmp_path / "whole", "episodes=16")
    for episodes in (8, 16):
        here(*job, "--out", tmp_path / "parts", f"episodes={episodes}")
    assert changed_parts(tmp_path / "whole") == parts and outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


@pytest.mark.long
def test_cached_prefixes_change_nothing(job, tmp_path):
    for gib in (0, 1):
        here(
            *job,
            "--out",
            tmp_path / str(gib),
            "fleet.actors=0",
            "method=ppo",
            "update.passes=3",
            f"update.cache_gib={gib}",
        )
    assert outcome(tmp_path / "0") == outcome(tmp_path / "1")


@pytest.mark.long
def test_an_imported_model_trains_in_its_own_action_space(tmp_path):
    model = imported(tmp_path, "pi05_base", moving(3, 4), moving(4, 5))
    job = ["rl", "smoke", "--init", model, "fleet.actors=0", "episodes=8"]
    with pytest.raises(UserError, match="state must be a row"):
        here(*job, "--out", tmp_path / "wrong")
    assert not (tmp_path / "wrong").exists()
    here(*job, "--out", tmp_path / "run", "env.tasks=toys:Joints-v0", "sim.every=2")
    assert changed_parts(tmp_path / "run") == {"expert"}
    for each in api.read_rollouts(tmp_path / "run").to_pylist():  # the reward is the first column, over three rows
        assert each["rewards"] == pytest.approx(3 * 0.5 * np.array(each["actions"][::5]), abs=1e-4)


def test_actors_that_differ_from_the_learner_stop_the_job(job, tmp_path, monkeypatch):
    draw = explorer.Decisions
    monkeypatch.setattr(explorer, "Decisions", lambda *fields: draw(*fields[:3], fields[3] + 0.2, fields[4]))
    with pytest.raises(
        JobError, match=r"step 1: the actors' and the learner's actions differ by 0\.2 at equal weights"
    ):
        here(*job, "--out", tmp_path, "fleet.actors=0")


@pytest.mark.long
def test_wandb_gets_each_tasks_success(job, tmp_path):
    from test_report import wandb_history

    env = {"WANDB_MODE": "offline", "HOME": str(tmp_path)}
    egolap(*job, "--out", tmp_path / "run", "fleet.actors=0", "wandb.project=test", "episodes=8", env=env)
    first, second = wandb_history(next(tmp_path.glob("run/wandb/offline-*/*.wandb")))
    assert (first["success/pick-ball"], second["episodes"]) == (0, 8) and "samples" in json.dumps(first)
