"""The suite's looks change what the cameras see, and nothing else."""

import collections
import io

import gymnasium
import numpy as np
import pytest
from commands import here
from PIL import Image

from egolap.data.mixture import Mixture
from egolap.envs.hosts import Hosts
from egolap.errors import UserError
from egolap.sim import demonstrations, tasks
from egolap.sim.looks import LOOKS, SEEN_LOOKS
from egolap.sim.tabletop import Tabletop


def test_a_suffix_gives_each_task_a_look():
    chosen = tasks.select(["colour@slate", "pick-can@standard", "pick-can", "pick-can@seen", "mine:Kitchen-v0"])
    assert chosen == ["pick-by-colour@slate", "place-by-colour@slate", "pick-can", "pick-can@seen", "mine:Kitchen-v0"]
    assert [tasks.is_builtin(name) for name in chosen] == [True, True, True, True, False]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pick@slat", "no look 'slat'; give seen, or one of standard, .*slate"),
        ("pick@", "no look ''"),
        ("pik@slate", "no task 'pik'"),
        ("mine:Kitchen-v0@slate", "takes no look"),
    ],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(UserError, match=message):
        tasks.select([name])


def test_a_look_changes_every_camera_and_no_motion():
    standard, _ = demonstrations.demonstrate(Tabletop("pick-can"), 5)
    for look in ("pine", "teal"):
        episode, _ = demonstrations.demonstrate(Tabletop("pick-can", look=look), 5)
        np.testing.assert_array_equal(episode.positions_m, standard.positions_m)
        assert episode.instructions == standard.instructions
        for camera, images in episode.images.items():
            assert (images[0] != standard.images[camera][0]).mean() > 0.3


@pytest.mark.parametrize("embodiment", ["robot", "hand"])
def test_the_recorded_lens_follows_the_camera_mount(embodiment):
    """A pinhole projection through the recorded pose must land on the ball's pixels."""
    env = Tabletop("pick-ball", embodiment, render_mode="rgb_array", look="teal")
    episode, _ = demonstrations.demonstrate(env, 1)
    size, focal, centre, poses = episode.lens
    env.reset(seed=1)
    forward, left, up = poses.rotations[0].T @ (env.things[0, :3] - poses.positions_m[0])
    projected = (np.array(centre) - np.array(focal) * [left, up] / forward) / size

    image = env.render().astype(int)
    channel = list(tasks.COLOURS).index(env.colours[0])
    rows, columns = np.nonzero(image[..., channel] > 2.5 * np.delete(image, channel, -1).max(-1))
    seen = (np.array([columns.mean(), rows.mean()]) + 0.5) / len(image)
    np.testing.assert_allclose(projected, seen, atol=0.01)


def test_the_seed_picks_among_the_seen_looks_whichever_task_has_its_turn():
    env = gymnasium.make("egolap.sim.tabletop:pick-block-v0", look="seen").unwrapped
    fixed = {LOOKS[name]: Tabletop("pick-block", look=name) for name in SEEN_LOOKS}
    by_turn = collections.defaultdict(set)
    for seed in range(0, 14 * 20, 7):  # the turns of two of the 14 tasks
        images = env.reset(seed=seed)[0]["images"]
        np.testing.assert_equal(images, fixed[env.look].reset(seed=seed)[0]["images"])
        by_turn[seed % 14].add(env.look)
    assert list(by_turn.values()) == [set(fixed)] * 2


def test_looks_reach_evaluation_and_simulated_sets(tmp_path):
    red, _, blue = np.median(Hosts("", 1).reset(0, "pick-can@slate", 0)["images"]["base"], axis=(0, 1))
    assert blue > red  # the standard table is brown

    reds = []
    for look in ("standard", "teal"):
        here("data", "simulate", "--out", tmp_path / look, "--episodes", 2, "--tasks", f"pick-can@{look}")
        window, *_ = next(iter(Mixture(tmp_path / look).train.splits[0].episodes()))
        reds.append(np.asarray(Image.open(io.BytesIO(window.images[0])))[..., 0].mean())
    assert reds[1] < 0.7 * reds[0]
