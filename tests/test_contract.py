"""What a checkpoint demands of a set and of a request, and how pre-training adapts it."""

import json

import numpy as np
import pytest
from commands import here
from hypothesis import given
from hypothesis import strategies as st
from recording import write_recording
from sets import FRAMES, IMAGE, STATE, slide

from egolap.checkpoints import manifest
from egolap.data import contract
from egolap.data.mixture import Mixture
from egolap.errors import UserError
from egolap.policy import Policy, Request

PRETRAIN = ["pretrain", "smoke", "validation.every=0", "steps=2"]
GRPO = ["grpo", "smoke", "fleet.actors=0", "steps=1"]


def robot_of(folder, before=None):
    return contract.adapt(before or {}, Mixture(folder))["one-arm"]


def largest_loss(robot, folder):
    """Of any training window's motion, on its way to the expert and back."""
    return max(np.abs(robot.denormalise(robot.normalise(w.actions)) - w.actions).max() for w in Mixture(folder).train)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    here(*PRETRAIN, "--data", slide(folder / "set"), "--out", folder / "sft")
    return folder / "sft"


def test_normalisation_keeps_rare_motion_and_a_rarely_closed_gripper(tmp_path):
    def grippers(index):
        measured = np.linspace(0.97, 1, FRAMES)
        measured[-1] *= index != 1
        return measured

    folder = slide(tmp_path / "set", 200, lambda index: 0.8 if index == 1 else 0.01, grippers=grippers)
    stored = Mixture(folder).sets["slide"].info.statistics
    assert stored.actions.high[0] < 0.011 and stored.actions.low[6] > 0.96
    robot = robot_of(folder)
    assert (robot.statistics.actions.low[6], robot.statistics.actions.high[6]) == (0, 1)
    assert largest_loss(robot, folder) < 1e-5
    assert max(np.abs(robot.normalise(window.actions)).max() for window in Mixture(folder).train) < 5


@given(st.lists(st.floats(-3, 3), min_size=7, max_size=7))
def test_any_motion_survives_normalisation(first, row):
    (robot,) = manifest.Checkpoint.open(first / "checkpoints/step-000002").metadata.embodiments.values()
    np.testing.assert_allclose(robot.denormalise(robot.normalise(np.array([row]))), [row], atol=1e-4)


def test_fine_tuning_keeps_widens_or_replaces_the_statistics(first, tmp_path):
    before = manifest.find(first).metadata.embodiments
    old = before["one-arm"].statistics
    assert robot_of(slide(tmp_path / "slower", speed=0.05), before).statistics == old
    wider = robot_of(slide(tmp_path / "faster", speed=0.13), before).statistics
    assert (wider.actions.high[0], wider.state.low[0]) == pytest.approx((0.13, old.state.low[0]), abs=1e-4)

    here(
        *PRETRAIN,
        "--init",
        first,
        "--data",
        slide(tmp_path / "far", speed=0.4, start=(1.5, 0, 0)),
        "--out",
        tmp_path / "b",
    )
    (other,) = manifest.find(tmp_path / "b").metadata.embodiments.values()
    assert other.statistics.actions.high[0] == pytest.approx(0.4) and other.statistics.state.low[0] > 1.4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"frame": "tool"}, "in the tool frame, and the checkpoint's in the base frame"),
        ({"cameras": ("base", "left_wrist")}, "has the cameras base, left_wrist"),
        ({"start": (0.3, 0.4, 0.2)}, "100% of its poses are far outside"),
        ({"yaw": 90}, "poses are far outside .* tool axes"),
        ({"speed": -0.1, "start": (0.5, 0, 0.2)}, "motions are far outside"),
        ({"category": "crane"}, "it is crane, and the checkpoint knows one-arm"),
    ],
)
def test_a_set_that_does_not_fit_is_refused_where_nothing_can_adapt(first, tmp_path, change, message):
    data = slide(tmp_path / "set", **change)
    for command in ([*GRPO, "--init", first, "--out", tmp_path / "rl"], ["eval", first]):
        with pytest.raises(UserError, match=message):
            here(*command, "--data", data)
    assert not (tmp_path / "rl").exists()


def test_other_tool_axes_are_refused_even_if_the_ranges_cannot_tell(tmp_path):
    """The turntable faces every way, so turning the tool's axes changes no range."""
    prepare = write_recording(tmp_path / "recording", 12)
    here(*prepare, "--out", tmp_path / "a")
    here(*prepare, "--out", tmp_path / "b", "arms.0.forward=y")
    with pytest.raises(UserError, match="tool axes are forward=y down=z, and the checkpoint's forward=x down=z"):
        contract.robots_for_datasets(contract.adapt({}, Mixture(tmp_path / "a")), Mixture(tmp_path / "b"))


def test_a_fork_onto_another_robot_serves_that_robot(first, tmp_path):
    data = slide(tmp_path / "set", frame="tool", cameras=("left_wrist",))
    here(*PRETRAIN, "--fork", first, "--data", data, "--out", tmp_path / "fork", "steps=3")
    here(*PRETRAIN, "--out", tmp_path / "fork", "steps=4")
    (answer,) = Policy(tmp_path / "fork").answer([Request("push the block", {"left_wrist": IMAGE}, STATE)])
    assert answer.frame == "tool"
    inherited = json.loads((tmp_path / "fork/checkpoints/step-000002/checkpoint.json").read_text())
    assert inherited["card"]["embodiments"]["one-arm"]["frame"] == "base"


def test_episodes_that_were_trained_on_are_never_scored_as_held_out(first, tmp_path):
    with pytest.raises(UserError, match="holds out episode 3, but the checkpoint was trained on it"):
        here("eval", first, "--data", slide(tmp_path / "resplit", holdout_every=3))
    contract.check_unseen(manifest.find(first).metadata.trained_episodes, Mixture(slide(tmp_path / "more", 25)))


@pytest.mark.parametrize(
    ("index", "values", "message"),
    [
        (slice(0, 3), [350, 0, 200], "give metres"),
        (slice(0, 3), [35, 0, 20], "give metres"),
        (slice(3, 9), [0] * 6, "rotation matrix"),
        (slice(3, 9), [0.1, 0.2, 0.3, 0, 0, 1], "rotation matrix"),
        (9, 85, "gripper must lie"),
    ],
)
def test_an_impossible_state_is_refused(first, index, values, message):
    robots, state = manifest.find(first).metadata.embodiments, STATE.copy()
    assert contract.robot_for_request(robots, state, ["base"]) == robots["one-arm"]
    state[index] = values
    with pytest.raises(UserError, match=message):
        contract.robot_for_request(robots, state, ["base"])
