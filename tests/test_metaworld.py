"""Meta-World through its adapter, on the real simulator."""

import contextlib
import json
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest
from commands import here

import egolap
from egolap import control
from egolap.benchmarks import interpreters
from egolap.benchmarks.metaworld import METAWORLD
from egolap.data import fovea, windows
from egolap.data.prepare import write_set
from egolap.data.spec import Layout
from egolap.envs import experts
from egolap.envs.episodes import run_episodes
from egolap.envs.hosts import Hosts
from egolap.errors import UserError
from egolap.trajectories import EpisodePlan

pytestmark = [
    pytest.mark.peers,
    pytest.mark.skipif(not interpreters.is_installed(METAWORLD), reason="needs `egolap install metaworld`"),
]


def expert_success(folder, tasks, layouts):
    """Each episode's success: natively, through the adapter, and replayed from a prepared set in ten rows."""
    script, file = Path(__file__).with_name("metaworld_experts.py"), folder / "experts.pickle"
    subprocess.run(
        [interpreters.python(METAWORLD), script, interpreters.ADAPTERS, file, str(layouts), *tasks], check=True
    )
    runs = pickle.loads(file.read_bytes())
    found = {way: [run[way] for run in runs] for way in ("native", "adapter")}

    def read(index):
        return experts.as_episode(index, runs[index - 1]["recording"])

    layout = Layout(frame="base", holdout_every=10**6)
    train = write_set("experts", range(1, len(runs) + 1), read, layout, folder / "set").train
    plans = [EpisodePlan(task=f"metaworld:{run['task']}", seed=run["seed"], max_steps=500) for run in runs]

    def replay(episode):
        chunk = windows.resample(train.sample_at(episode.slot + 1, episode.steps // 3).actions, 10)
        return control.targets(episode.latest["state"], chunk, "base", episode.latest["rate"])[:6]

    with contextlib.closing(Hosts("", 60)) as hosts:
        episodes = run_episodes(hosts, plans, lambda running: list(map(replay, running)), 8)
    found["chunks"] = [episode.latest["success"] for episode in episodes]
    return {way: np.array(successes) for way, successes in found.items()}


def test_experts_do_as_well_through_the_adapter_and_through_prepared_chunks(tmp_path):
    """The first task needs a gentle grip, and the second moves its furniture between layouts."""
    found = expert_success(tmp_path, ["assembly", "drawer-open"], 2)
    assert {way: successes.tolist() for way, successes in found.items()} == dict.fromkeys(found, [True] * 4)


@pytest.mark.long
def test_all_experts_keep_their_success(tmp_path):
    found = {way: each.mean() for way, each in expert_success(tmp_path, list(METAWORLD.options), 10).items()}
    print(found)
    assert found["native"] > 0.95
    assert found["adapter"] == pytest.approx(found["native"], abs=0.01)
    assert found["chunks"] == pytest.approx(found["native"], abs=0.025)  # a blind replay loses a few marginal grasps


def towards(observation, offset, steps=6):
    return [(observation["state"] + np.pad(offset, (0, 7))).tolist()] * steps


def test_an_episode_depends_on_its_seed_alone_and_shows_only_the_hand():
    task = "metaworld:drawer-open"
    with contextlib.closing(Hosts("", 60)) as hosts, contextlib.closing(Hosts("", 60, training=True)) as training:
        first = hosts.reset(0, task, 5)
        alone = hosts.step(0, task, towards(first, [0.03, 0, -0.02], 30), True, False)
        hosts.reset(0, task, 5)  # in the environment that has just been used
        other = hosts.reset(1, task, 6)  # which moves the drawer in the model that both share
        beside = hosts.step(0, task, towards(first, [0.03, 0, -0.02], 30), True, False)
        training.reset(0, task, 5)
        quick = training.step(0, task, towards(first, [0.03, 0, -0.02], 30), True, False)
    for key in ("state", "privileged"):
        np.testing.assert_array_equal(beside[key], alone[key])
        np.testing.assert_allclose(quick[key], alone[key], atol=1e-3)
    np.testing.assert_array_equal(beside["images"]["base"], alone["images"]["base"])
    np.testing.assert_allclose(alone["state"][:3] - first["state"][:3], [0.03, 0, -0.02], atol=0.006)
    np.testing.assert_array_equal(other["state"], first["state"])
    assert (other["images"]["base"] != first["images"]["base"]).any()

    # The preset's camera matrix points between the fingers, of which one is cyan and the other white.
    config = egolap.load_config(egolap.PretrainConfig, "metaworld").model.vision.fovea
    narrowest = fovea.foveate(config, alone["images"]["base"], alone["state"][:3], 32)[:16, :16].astype(int)
    cyan = np.argwhere(narrowest[..., 2] - narrowest[..., 0] > 120)
    white = np.argwhere(narrowest.min(-1) > 235)
    assert white[:, 1].mean() < 7.5 < cyan[:, 1].mean() and abs(max(cyan[:, 0].max(), white[:, 0].max()) - 7.5) < 4


def test_missing_graphics_libraries_are_named(monkeypatch):
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_FILENAMES", "/nowhere.json")  # as on a machine with no driver
    with (
        contextlib.closing(Hosts("", 60)) as hosts,
        pytest.raises(UserError, match=r"cannot render.*apt install libegl1"),
    ):
        hosts.reset(0, "metaworld:reach", 0)


@pytest.mark.long
def test_the_preset_runs_from_demonstrations_to_rl(tmp_path):
    tasks, sft, rl = "metaworld:reach,metaworld:door-close", tmp_path / "sft", tmp_path / "rl"
    here("pretrain", "metaworld", "--out", sft, "steps=3", "simulated_episodes=12", f"simulated_tasks={tasks}")
    here("grpo", "metaworld", "--init", sft, "--out", tmp_path / "grpo", "steps=1", "fleet.actors=0")
    short = ["episodes=4", "episodes_per_step=4", "critic.warmup_steps=0", "critic.updates=2", "env.max_steps=12"]
    here("rl", "metaworld", "--init", sft, "--out", rl, "fleet.actors=0", f"env.tasks={tasks}", *short)
    config = egolap.SimConfig(episodes=2, workers=0)
    result = egolap.evaluate_in_simulation(rl, config, rl / "start")
    stored = json.loads(Path(result["videos"], "episodes.json").read_text())
    assert [row["task"] for row in result["tasks"]] == tasks.split(",")
    assert {each["steps"] for each in stored["episodes"] if not each["success"]} == {500}
