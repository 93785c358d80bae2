"""What published benchmarks need that runs without their simulators: names, averages, commands and the fovea."""

import dataclasses
import math

import jax
import numpy as np
import pytest
from PIL import Image

from egolap.benchmarks import interpreters
from egolap.benchmarks.metaworld import METAWORLD
from egolap.config.model import FoveaConfig, ModelConfig
from egolap.data import fovea
from egolap.data.episode import Commands, Episode
from egolap.data.prepare import write_set
from egolap.data.spec import Layout
from egolap.envs.episodes import Episode as Running
from egolap.envs.episodes import follow
from egolap.envs.hosts import Hosts
from egolap.envs.simulate import simulate
from egolap.errors import UserError
from egolap.evaluation import published
from egolap.model import vision, weights
from egolap.robot_io import Answer
from egolap.sim import tasks
from egolap.trajectories import EpisodePlan

GROUPS = ("easy", "medium", "hard", "very-hard")


def test_names_expand_to_the_published_groups():
    assert [len(tasks.select([f"metaworld:{group}"])) for group in GROUPS] == [28, 11, 6, 5]
    assert len(tasks.select(["metaworld:MT50", "metaworld:reach"])) == 50
    assert tasks.select(["metaworld:pick-place-v3", "libero:long-9"]) == ["metaworld:pick-place", "libero:long-9"]
    assert len(tasks.select(["metaworld:very_hard", "libero:all"])) == 45
    with pytest.raises(UserError, match=r"give mt50, easy.*such as pick-place$"):
        tasks.select(["metaworld:pickplace"])


def test_a_benchmark_that_is_not_installed_says_how_to_be(tmp_path, monkeypatch):
    monkeypatch.setenv("EGOLAP_BENCHMARKS", str(tmp_path))
    (tmp_path / "metaworld").mkdir()
    (tmp_path / "metaworld" / interpreters.INSTALLED).write_text("metaworld==3.0.0")
    with pytest.raises(UserError, match="run `egolap install metaworld`"):
        Hosts("", 1).reset(0, "metaworld:reach", 0)
    refusals = {
        "install metaworld": (["metaworld:reach"], "robot"),
        "no demonstrator for libero:goal-0": (["libero:goal"], "robot"),
        "different robots": (["pick", "metaworld:reach"], "robot"),
        "has no hands": (["metaworld:reach"], "hand"),
    }
    for message, arguments in refusals.items():
        with pytest.raises(UserError, match=message):
            simulate(2, tmp_path / "set", *arguments)
        assert not (tmp_path / "set").exists()


def test_a_policy_that_gives_poses_is_refused_where_actions_are_a_controllers_own():
    latest = {"rate": 20, "action_shape": (7,), "state": np.array([0, 0, 0, 1, 0, 0, 0, 1, 0, 1.0])}
    episode = Running(plan=EpisodePlan(task="libero:goal-0", seed=0, max_steps=9), slot=0, latest=latest)
    chunk = np.arange(70.0).reshape(10, 7)
    np.testing.assert_array_equal(follow(episode, Answer(chunk, "base", native=False), 0.25), chunk[:5])
    with pytest.raises(UserError, match="takes an imported model's own actions"):
        follow(episode, Answer(chunk, "base"), 0.25)


def episodes(succeeds, names=tuple(METAWORLD.options)):
    """Four layouts of each task. `succeeds(group, seed)` is the step at which one does, or 0."""
    group_of = {task: group for group, members in METAWORLD.groups.items() for task in members}
    steps = {(task, seed): succeeds(group_of[task], seed) for task in names for seed in range(4)}
    return [
        {"task": f"metaworld:{task}", "seed": seed, "success": n > 0, "progress": float(n > 0), "steps": n or 500}
        for (task, seed), n in steps.items()
    ]


def test_the_published_average_counts_each_group_alike():
    ours = episodes(lambda group, seed: {"easy": 160, "medium": 161, "hard": 9 * (seed < 2)}.get(group, 0))
    start = episodes(lambda group, _: 9 * (group == "easy"))
    rows = {row["task"]: row for row in published.summarise(ours, start)}
    assert [rows[group]["success"] for group in GROUPS] == [1, 1, 0.5, 0]
    assert [rows[f"{group}, within 160 steps"]["success"] for group in GROUPS] == [1, 0, 0.5, 0]
    assert rows["mean of groups, within 160 steps"]["success"] == 0.375

    mean, half = rows["mean of groups"], 3.18245 * math.sqrt(4 * 0.125**2 / 3) / 2  # the layouts have ¾, ¾, ½ and ½
    assert (mean["success"], mean["baseline"], mean["difference"], mean["episodes"]) == (0.625, 0.25, 0.375, 200)
    assert mean["success_interval"] == pytest.approx((0.625 - half, 0.625 + half), abs=1e-5)
    assert mean["difference_interval"] == pytest.approx((0.375 - half, 0.375 + half), abs=1e-5)


def test_no_average_is_given_for_part_of_a_group():
    rows = published.summarise(episodes(lambda *_: 9, ["reach", *METAWORLD.groups["hard"]]))
    assert [row["task"] for row in rows] == ["hard", "hard, within 160 steps"]


def test_chunks_are_cut_from_commands_and_states_from_measurements(tmp_path):
    still, turned = np.zeros((31, 1, 3)), np.tile(np.diag([1.0, -1, -1]), (31, 1, 1, 1))
    pushing = Commands(np.linspace([[5, 0, 0]], [[5.3, 0, 0]], 31), turned, np.full((31, 1), 0.2))
    episode = Episode(
        index=1,
        fps=30,
        positions_m=still,
        rotations=turned,
        grippers=np.full((31, 1), 0.6),
        commands=pushing,
        images={"base": np.full((31, 8, 8, 3), 99, np.uint8)},
        instructions=["push"] * 31,
    )
    sample = write_set("wall", [1], lambda _: episode, Layout(frame="tool"), tmp_path / "set", down="z").train[0]
    np.testing.assert_allclose(sample.state, [0, 0, 0, 1, 0, 0, 0, 1, 0, 0.6], atol=1e-6)
    np.testing.assert_allclose(
        sample.actions[[0, -1]], [[0.01, 0, 0, 0, 0, 0, 0.2], [0.3, 0, 0, 0, 0, 0, 0.2]], atol=1e-6
    )
    with pytest.raises(UserError, match="NaN"):
        dataclasses.replace(episode, commands=pushing._replace(positions_m=still * np.nan))
    with pytest.raises(UserError, match="a command for each frame and arm"):
        dataclasses.replace(episode, commands=Commands(*(np.repeat(each, 2, axis=1) for each in pushing)))


@pytest.mark.parametrize("seed", range(4))
def test_the_fovea_is_what_pillow_crops_around_the_projected_tool(seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(256, size=(64, 128, 3), dtype=np.uint8)
    config = FoveaConfig(projection=[[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 1]], widths=[0.0625, 0.25, 0.5, 1])
    across, down = rng.random(2)
    ours = fovea.foveate(config, image, np.array([2 * across, 2 * down, 1]), 32)
    padded, centre = Image.fromarray(image).crop((-128, -128, 256, 192)), 128 + np.array([128 * across, 64 * down])
    for view, width in zip(
        [ours[:16, :16], ours[:16, 16:], ours[16:, :16], ours[16:, 16:]], config.widths, strict=True
    ):
        half = width * np.array([64, 32])
        theirs = padded.resize((16, 16), Image.Resampling.BILINEAR, (*(centre - half), *(centre + half)))
        np.testing.assert_allclose(view, np.asarray(theirs), atol=1)


def test_the_stem_is_a_strided_convolution():
    sizes = {"image_size": 16, "patch_size": 8, "layers": 1, "width": 8, "mlp_width": 8, "heads": 2, "stem_width": 3}
    model = ModelConfig(vision=sizes, trunk={"width": 8})
    drawn = jax.tree.map(jax.numpy.asarray, weights.initialise(weights.part(model, "vision"), 0))
    images = np.random.default_rng(0).uniform(0, 255, (1, 1, 16, 16, 3)).astype(np.float32)
    kernel, layout = drawn["vision.stem.kernel"].reshape(4, 4, 3, 3), ("NHWC", "HWIO", "NHWC")
    convolved = jax.lax.conv_general_dilated(images[0] / 127.5 - 1, kernel, (4, 4), "VALID", dimension_numbers=layout)
    as_pixels = 127.5 * (jax.nn.relu(2 * convolved)[None] + 1)  # three channels, so a plain encoder can take them
    plain = model.vision.model_copy(update={"image_size": 4, "patch_size": 2, "stem_width": 0})
    ours = vision.encode_images(model.vision, drawn, jax.numpy.asarray(images))
    np.testing.assert_allclose(ours, vision.encode_images(plain, drawn, as_pixels), atol=1e-4)
