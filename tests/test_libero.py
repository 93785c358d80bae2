"""LIBERO through its adapter, on the real simulator, with tiny models in the shape of released ones."""

import contextlib
import json
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest
from commands import here
from test_imported import imported

import egolap
from egolap.benchmarks import interpreters
from egolap.benchmarks.libero import LIBERO
from egolap.checkpoints import manifest
from egolap.envs.hosts import Hosts

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not interpreters.is_installed(LIBERO), reason="needs `egolap install libero`"),
]
SOUP = "libero_object/pick_up_the_alphabet_soup_and_place_it_in_the_basket"
RELEASES = {"pi05_libero": 8, "LAP-3B-Libero": 10}  # and the sizes of their states


def tiny(folder, like):
    def within(limit, size):
        return {"q01": [-limit] * size, "q99": [limit] * size}

    return imported(folder / like, like, within(4, RELEASES[like]), within(0.3, 7))


def test_each_client_sees_and_does_what_liberos_own_loop_would(tmp_path):
    actions = np.random.default_rng(0).uniform(-1, 1, (14, 7))
    actions[6:] = 0  # comes to rest, since robosuite takes its pictures a few milliseconds before a step ends
    actions[:, 6] = 1  # closes
    file = tmp_path / "oracle.pickle"
    file.write_bytes(pickle.dumps((SOUP, 3, actions.tolist())))
    subprocess.run([interpreters.python(LIBERO), Path(__file__).with_name("libero_oracle.py"), file], check=True)
    theirs = {key: np.array(value) for key, value in pickle.loads(file.read_bytes()).items()}
    position, fingers = theirs["robot0_eef_pos"], theirs["robot0_gripper_qpos"]
    assert fingers[0] < 0.035
    states = {
        "pi05_libero": [*position, *theirs["vector"], *fingers],
        "LAP-3B-Libero": [*position, *theirs["matrix"][:, 0], *theirs["matrix"][:, 1], fingers[0] / 0.04],
    }
    for (like, state), closed, frame in zip(states.items(), (1, 0.2), (None, "tool"), strict=True):
        actions[:, 6] = closed
        with contextlib.closing(Hosts("", 120, manifest.find(tiny(tmp_path, like)).metadata)) as hosts:
            hosts.reset(0, "libero:object-0", 7)  # so that the environment has been used before
            hosts.step(0, "libero:object-0", actions.tolist(), True, False)
            hosts.reset(0, "libero:object-0", 1_000_053)
            hosts.reset(1, "libero:goal-0", 0)  # and another's OpenGL context is the latest
            ours = hosts.step(0, "libero:object-0", actions.tolist(), False, False)
        assert (ours["instruction"], ours["frame"]) == ("pick up the alphabet soup and place it in the basket", frame)
        np.testing.assert_allclose(ours["state"], state, atol=1e-4)
        for camera, key in (("base", "agentview_image"), ("left_wrist", "robot0_eye_in_hand_image")):
            assert np.abs(ours["images"][camera] - theirs[key][::-1, ::-1]).mean() < 1


@pytest.mark.parametrize("like", RELEASES)
def test_an_imported_model_runs_to_the_suites_horizon(tmp_path, like):
    config = egolap.SimConfig(tasks=["libero:spatial-0"], episodes=1, workers=0, batch=1)
    result = egolap.evaluate_in_simulation(tiny(tmp_path, like), config)
    stored = json.loads(Path(result["videos"], "episodes.json").read_text())
    assert stored["settings"]["replan_seconds"] == 0.25
    assert [(each["steps"], each["success"], each["error"]) for each in stored["episodes"]] == [(220, False, "")]


def test_an_imported_model_trains(tmp_path):
    job = ["episodes=2", "episodes_per_step=2", "critic.warmup_steps=0", "fleet.actors=0", "sim.every=0"]
    start, tasks = tiny(tmp_path, "pi05_libero"), ["env.tasks=libero:goal-0", "env.max_steps=12"]
    here("rl", "smoke", "--init", start, "--out", tmp_path / "run", *job, *tasks)
    assert egolap.read_rollouts(tmp_path / "run")["steps"].to_pylist() == [12, 12]
    assert manifest.find(tmp_path / "run").weights_digest != manifest.find(start).weights_digest
