"""Sets from arrays, episodes of any length, and a person's grasp."""

import dataclasses
import tracemalloc

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from egolap.config.model import Conventions
from egolap.data import grasps, writing
from egolap.data.dataset import read_episode
from egolap.data.episode import Episode, Lens, Poses
from egolap.data.prepare import write_set
from egolap.data.spec import Layout
from egolap.errors import UserError
from egolap.language import prompt, tokens

BASE = Layout(frame="base")


def turning(frames=20, mount=None, **changes):
    """A gripper that points down, slides forward, and turns counterclockwise, seen from above, at 30°/s."""
    t = np.arange(frames)
    turns = Rotation.from_euler("z", 3 * t[:, None], degrees=True) * (mount or Rotation.identity())
    episode = Episode(
        index=1,
        fps=10,
        positions_m=np.outer(t, [0.01, 0, 0])[:, None],
        rotations=turns.as_matrix()[:, None],
        grippers=np.ones((frames, 1)),
        images={},
        instructions=["turn"] * frames,
    )
    return dataclasses.replace(episode, **changes)


@pytest.mark.parametrize(
    ("angles", "way", "axes"),
    [
        ([180, 0, 0], "up", {"down": "z"}),  # a Franka's flange
        ([180, 0, -90], "up", {"down": "z", "forward": "-y"}),
        ([0, 90, 0], "backward", {"down": "x", "forward": "z"}),
    ],
)
def test_a_robots_own_axes_are_refused_until_they_are_named(tmp_path, angles, way, axes):
    episode = turning(mount=Rotation.from_euler("xyz", angles, degrees=True))
    with pytest.raises(UserError, match=f"mostly points {way}.*down="):
        write_set("a", [1], lambda _: episode, BASE, tmp_path / "set")
    window = write_set("a", [1], lambda _: episode, BASE, tmp_path / "set", **axes).train[0]
    np.testing.assert_allclose(window.actions[-1], [0.1, 0, 0, 0, 0, np.radians(30), 1], atol=1e-6)
    np.testing.assert_allclose(window.state[3:9], [1, 0, 0, 0, 1, 0], atol=1e-6)


def test_a_gripper_that_points_forward_needs_no_axes(tmp_path):
    episode = turning(mount=Rotation.from_euler("y", -90, degrees=True))
    assert len(write_set("a", [1], lambda _: episode, BASE, tmp_path / "set").train) == 20


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "blank"),
        (" \n", "blank"),
        ("...", "blank"),
        (None, "blank"),
        ("go " * 400, "1200 bytes"),
        ("放" * 300, "900"),
    ],
)
def test_an_instruction_that_cannot_be_trained_on_names_its_episode(tmp_path, text, message):
    episode = turning(index=7, instructions=["turn"] * 19 + [text])
    with pytest.raises(UserError, match=f"episode 7 has, at frame 19, .*{message}"):
        write_set("a", [7], lambda _: episode, BASE, tmp_path / "set")


def test_the_longest_instruction_fits_a_tokenizer_of_bytes():
    codec = tokens.Tokenizer(tokens.fit_tokenizer([], Conventions(), 1024), Conventions())
    for frame in prompt.FRAME_NAMES:
        text = prompt.write_prompt("q" * writing.LONGEST_INSTRUCTION, frame, np.ones(20))
        assert len(codec.prompt(text)) <= len(text.encode()) + 2 <= tokens.MAX_PROMPT_TOKENS


@pytest.mark.parametrize("frame", ["base", "tool", "head"])
def test_blocks_give_the_windows_of_the_whole(tmp_path, monkeypatch, frame):
    rng, count = np.random.default_rng(0), 100
    head = Poses(
        rng.normal(0, 0.01, (count, 3)) - [1, 0, 0], Rotation.from_rotvec(rng.normal(0, 0.1, (count, 3))).as_matrix()
    )
    episode = turning(
        count,
        fps=12.5,
        times_s=rng.choice([0.08, 0.08, 0.08, 0.16], count).cumsum(),
        grippers=rng.random((count, 1)),
        images={name: rng.integers(0, 255, (count, 8, 8, 3), np.uint8) for name in ("base", "left_wrist")},
        rationales=list(map(str, range(count))),
        head=head,
        tracked=np.arange(count)[:, None] // 10 != 5,
        lens=Lens((8, 8), (4, 4), (4, 4), head),
    )
    whole = write_set("a", [1], lambda _: episode, Layout(frame=frame), tmp_path / "whole")
    monkeypatch.setattr(writing, "BLOCK_FRAMES", 7)
    parts = write_set("a", [1], lambda _: episode, Layout(frame=frame), tmp_path / "parts")
    assert read_episode(parts.folder, 1)["trace"].num_chunks > 10
    assert read_episode(parts.folder, 1).to_pylist() == read_episode(whole.folder, 1).to_pylist()
    assert (parts.info.statistics, parts.info.counts) == (whole.info.statistics, whole.info.counts)
    assert parts.train[60].images == whole.train[60].images


def test_memory_does_not_grow_with_an_episodes_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "BLOCK_FRAMES", 256)
    episode = turning(20_000)
    tracemalloc.start()
    entry = writing.write_episode(episode, BASE, tmp_path, heldout=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert entry.windows == 20_000 and peak < entry.bytes / 5


@pytest.mark.parametrize("fps", [15, 30, 60])
@pytest.mark.parametrize("width_cm", [1.5, 5, 9])
def test_a_hand_holds_between_its_reach_and_its_withdrawal_whatever_the_width(fps, width_cm):
    """It rests, reaches from 1 to 1.5 s, carries from 2.5 to 3 s, and withdraws from 4 to 4.5 s."""
    seconds = np.arange(6 * fps) / fps
    along = np.interp(seconds, [1, 1.5, 2.5, 3, 4, 4.5], [0, 20, 20, 40, 40, 0])
    gap_cm = np.interp(seconds, [1, 1.4, 1.6, 3.9, 4.1, 4.5], [4, width_cm + 2, width_cm, width_cm, width_cm + 2, 4])
    noise = np.random.default_rng(0).normal(0, 0.05, (len(seconds), 3))
    held = grasps.holding(np.outer(along, [1, 0, 0]) + noise, gap_cm, fps, closed_cm=3, open_cm=9)
    assert held[(seconds > 1.7) & (seconds < 3.8)].all() and not held[(seconds < 1.4) | (seconds > 4.1)].any()


def test_a_relaxed_hand_rests_between_two_holds():
    seconds = np.arange(9 * 30) / 30
    along = np.interp(seconds % 4, [1, 1.5, 2.5, 3], [0, 20, 20, 0])
    gap_cm = np.interp(seconds % 4, [1, 1.5, 2.5, 3], [4, 8, 8, 4])
    held = grasps.holding(np.outer(along, [1, 0, 0]), gap_cm, 30, closed_cm=3, open_cm=9)
    assert held[::30].tolist() == [False, False, True, False, False, False, True, False, False]
