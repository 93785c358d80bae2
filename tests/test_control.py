"""Following a chunk, against motions whose pose is known at every moment."""

import io
from typing import ClassVar

import av
import gymnasium
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from egolap import control
from egolap.config.closed_loop import SimConfig
from egolap.data import windows
from egolap.envs import runner
from egolap.errors import UserError
from egolap.policy import Answer

START = Rotation.from_euler("xyz", [0.3, -0.5, 2.0])
STATE = np.array([0.3, 0, 0.2, *START.as_matrix().T[:2].ravel(), 1])
TIMES = np.arange(1, 31) / 30
pytestmark = pytest.mark.filterwarnings("ignore:Gimbal lock")


def steady(velocity, spin_deg, times=TIMES):
    angles = Rotation.from_rotvec(np.outer(times, spin_deg), degrees=True).as_euler("xyz")
    return np.hstack([np.outer(times, velocity), angles, np.ones((len(times), 1))])


def degrees_between(first, second):
    return np.degrees((first.inv() * second).magnitude())


def rotations(states):
    first, second = states[:, 3:6], states[:, 6:9]
    return Rotation.from_matrix(np.stack([first, second, np.cross(first, second)], axis=-1))


SPINS = [(0, 0, 200), (0, 0, -340), (250, 0, 0), (0, 130, 0), (0, -290, 0), (1, 200, -1), (150, 20, 150), (0, 0, 500)]


@pytest.mark.parametrize("spin", SPINS)
@pytest.mark.parametrize("rate", [7, 12.5, 29.97, 30.0, 50, np.float32(62.5), 1000])
def test_targets_follow_a_steady_motion_past_any_wrap_at_any_rate(spin, rate):
    found = control.targets(STATE, steady([0.1, -0.2, 0], spin), "tool", rate)
    times = np.arange(1, int(rate) + 1) / rate
    np.testing.assert_allclose(found[:, :3], STATE[:3] + START.apply(np.outer(times, [0.1, -0.2, 0])), atol=1e-6)
    wanted = START * Rotation.from_rotvec(np.outer(times, spin), degrees=True)
    assert degrees_between(rotations(found), wanted).max() < 1


def test_a_rate_that_is_nearly_whole_or_under_one_still_reaches_the_end():
    chunk = steady([0.1, 0, 0], [0, 0, 0])
    for rate, count in [(1 / (0.1 + 0.2 - 0.2), 10), (0.5, 1), (1, 1)]:
        found = control.targets(STATE.tolist(), chunk, "base", rate)
        assert len(found) == count and found[-1, 0] == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"frame": "end-effector frame"}, "one of base, tool, head"),
        ({"frame": None}, "one of base, tool, head"),
        ({"rate": 0}, "steps a second"),
        ({"rate": np.nan}, "steps a second"),
        ({"chunk": np.zeros((30, 14))}, "7 columns"),
        ({"chunk": np.zeros(7)}, "7 columns"),
        ({"state": np.tile(STATE, 2)}, "10 numbers"),
        ({"chunk": np.full((30, 7), np.nan)}, "finite"),
    ],
)
def test_targets_refuse_what_they_would_misread(change, reason):
    with pytest.raises(UserError, match=reason):
        control.targets(**{"state": STATE, "chunk": np.zeros((30, 7)), "frame": "base", "rate": 10} | change)


@pytest.mark.parametrize("steps", [7, 16, 50])
@pytest.mark.parametrize("spin", SPINS)
def test_training_rows_pass_a_wrap_and_an_arm_that_has_none_keeps_its_bits(steps, spin):
    calm = steady([0.1, 0, 0], [40, -60, 100]).astype(np.float32)
    found = windows.resample(np.hstack([calm, steady([0, 0, 0], spin).astype(np.float32)]), steps)
    times = np.linspace(0, 1, steps + 1)[1:]
    wanted = Rotation.from_rotvec(np.outer(times, spin), degrees=True)
    assert degrees_between(Rotation.from_euler("xyz", found[:, 10:13]), wanted).max() < 1
    linear = [np.interp(times, np.linspace(0, 1, 31), [0, *column]) for column in calm.T[:6]]
    np.testing.assert_array_equal(found.T[:6], linear)


def test_another_frame_gives_the_same_targets():
    state, chunk = np.concatenate([STATE, [0, 0, 0, 0, 1, 0, -1, 0, 0, 0]]), np.tile(steady([1, 2, 3], [9, 0, 5]), 2)
    in_tool = control.change_frame(chunk, state, to_tool=True)
    np.testing.assert_allclose(in_tool[-1, 7:10], [2, -1, 3])
    np.testing.assert_allclose(control.targets(state, in_tool, "tool", 10), control.targets(state, chunk, "base", 10))
    np.testing.assert_allclose(control.change_frame(in_tool, state, to_tool=False), chunk)


def test_limits_slow_only_the_arm_that_is_too_fast():
    calm, limits = steady([0.1, 0, 0], [0, 0, 200]), control.Limits(speed_m_s=0.5, turn_deg_s=210)
    found, slowed = control.limit(calm, limits)
    assert not slowed and found.tobytes() == calm.tobytes()  # though its yaw wraps
    found, slowed = control.limit(np.hstack([calm, steady([0.6, 0, -0.8], [0, 300, 0])]), limits)
    assert slowed and found[:, :7].tobytes() == calm.tobytes()
    wanted = steady([0.3, 0, -0.4], [0, 210, 0])
    np.testing.assert_allclose(found[:, 7:10], wanted[:, :3], atol=1e-12)
    assert degrees_between(*(Rotation.from_euler("xyz", x) for x in (found[:, 10:13], wanted[:, 3:6]))).max() < 1e-4


@pytest.mark.parametrize("rows", [1, 10, 30])
def test_no_chunk_gets_past_the_limits(rows):
    chunk = np.random.default_rng(rows).normal(0, 2, (rows, 7))
    found, _ = control.limit(chunk, control.Limits(speed_m_s=0.25, turn_deg_s=45))
    path = np.vstack([STATE, control.targets(STATE, found, "base", rows)])
    assert rows * np.linalg.norm(np.diff(path[:, :3], axis=0), axis=1).max() == pytest.approx(0.25)
    assert rows * degrees_between(rotations(path[:-1]), rotations(path[1:])).max() == pytest.approx(45)
    np.testing.assert_array_equal(found[:, 6], chunk[:, 6].clip(0, 1))


class Obedient(gymnasium.Env):
    """A tool that reaches every target, 12.5 times a second."""

    metadata: ClassVar = {"render_fps": 12.5, "render_modes": ["rgb_array"]}

    def __init__(self, render_mode):
        self.render_mode = render_mode

    def reset(self, seed=None, options=None):
        return self.step(STATE)[0], {}

    def step(self, action):
        info = {"success": action[9] == 0, "progress": action[0] - STATE[0]}
        return {"instruction": "go", "images": {}, "state": action}, 0, False, False, info

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class Forward:
    metadata = None

    def __init__(self, *_, **__):
        pass

    def answer(self, requests, mode):
        return [Answer(steady([0.1, 0, 0], [0, 0, 0]), "base", "move forward 10 cm, close gripper")]


gymnasium.register("Obedient-v0", Obedient)


@pytest.mark.parametrize(
    ("kind", "steps", "metres", "closed"), [("expert", 25, 0.2, False), ("language", 13, 0.1, True)]
)
def test_an_environment_is_driven_and_filmed_at_its_fractional_rate(monkeypatch, kind, steps, metres, closed):
    monkeypatch.setattr(runner, "Policy", Forward)
    driver = runner.EpisodeRunner("", SimConfig(control=kind, max_steps=steps, batch=1, replan_seconds=1))
    (outcome,) = driver.run(runner.EpisodeRequest(task="Obedient-v0", seeds=[0], record_video=True))
    assert outcome.progress == pytest.approx(metres, abs=1e-6) and outcome.success == closed
    with av.open(io.BytesIO(outcome.video)) as video:
        assert [frame.time for frame in video.decode(video=0)] == pytest.approx(np.arange(steps) / 12.5)
