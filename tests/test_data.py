import dataclasses
import re
from pathlib import Path

import mujoco
import numpy as np
import pytest
from commands import here, launch, snapshot, wait_for
from recording import FRAMES, write_recording, write_video

from egolap.config.model import Conventions
from egolap.data import images, windows
from egolap.data.dataset import Dataset, episode_file
from egolap.data.descriptions import read_chain
from egolap.data.episode import Episode
from egolap.data.loader import Loader
from egolap.data.mixture import Mixture
from egolap.data.prepare import relabel, write_set
from egolap.data.spec import Layout, Spec
from egolap.data.statistics import Range
from egolap.errors import UserError
from egolap.language import grammar


@pytest.fixture
def prepare(tmp_path):
    command = write_recording(tmp_path / "my recording")
    return lambda *more: here(*command, "--out", tmp_path / "set", *more)


def words(window):
    return grammar.write(windows.net_motion(window.actions), window.grippers, Conventions())


def test_windows_say_what_the_robot_did(prepare, tmp_path):
    assert prepare()["heldout_episodes"] == 2
    dataset = Dataset(tmp_path / "set")
    assert {window.episode for window in dataset.train} == {1, 2}
    assert (len(dataset.train), len(dataset.heldout)) == (2 * FRAMES, 2 * (FRAMES - 10))
    assert words(dataset.train[4]) == "move down 10 cm, rotate counterclockwise 20 degrees, open gripper"
    assert words(dataset.train[5]) == "move down 10 cm, rotate counterclockwise 20 degrees, close gripper"
    assert words(dataset.train[FRAMES - 6]) == "move down 5 cm, rotate counterclockwise 10 degrees, close gripper"
    window = dataset.train[10]
    assert (window.frame, window.instruction, window.grippers) == (10, "放下 the cup", [True])
    seconds = np.arange(1, 31) / 30
    np.testing.assert_allclose(window.actions[:, [2, 5]], np.outer(seconds, [-0.1, np.radians(20)]), atol=1e-6)
    np.testing.assert_array_equal(window.actions[:, 6], seconds < 0.5)
    np.testing.assert_allclose(window.state[:3], [0, 0, 0.9], atol=1e-6)
    picture = images.letterbox(window.images[0], 16)
    assert np.abs(picture[4:12].astype(int) - 100).max() < 5
    assert not picture[:4].any() and not picture[12:].any()


def test_a_set_and_its_relabelled_copy_keep_the_resolved_spec(prepare, tmp_path):
    prepare("cameras.base=absent", "arms.0.forward=-y", "--partial")
    relabel(Dataset(tmp_path / "set"), tmp_path / "copy", lambda episode, frames: {}, {})
    for name in ("set", "copy"):
        spec = Spec.model_validate_json((tmp_path / name / "spec.json").read_bytes())
        assert (spec.frame, list(spec.cameras), spec.arms[0].forward) == ("tool", ["left_wrist"], "-y")


def test_loader_visits_each_window_once_an_epoch_in_a_seeded_order(prepare, tmp_path):
    prepare()
    train = Mixture(tmp_path / "set").train

    def epoch(seed, number):
        loader = Loader(train, seed)
        return [(loader[i].episode, loader[i].frame) for i in range(number * len(train), (number + 1) * len(train))]

    assert sorted(epoch(0, 0)) == sorted(epoch(0, 1000)) == [(window.episode, window.frame) for window in train]
    assert epoch(0, 1) == epoch(0, 1) != epoch(0, 0) != epoch(1, 0)


def test_percentile_normalisation():
    values = np.stack([np.arange(1001.0), np.full(1001, 3.0), np.arange(1001) == 5], axis=1)
    limits = Range.of(values)
    assert (limits.low, limits.high) == ([10, 3, 0], [990, 3, 1])
    np.testing.assert_allclose(
        limits.normalise(np.array([[500, 3, 1], [-50, 9, 0]])), [[0, 0, 1], [-55 / 49, 0, -1]], atol=1e-6
    )
    np.testing.assert_allclose(limits.restore(limits.normalise(values)), values, atol=1e-4)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "videos/wrist2.mp4").unlink(), "wrist2.mp4 is missing"),
        (lambda root: (root / "videos/wrist2.mp4").write_bytes(b"junk"), "wrist2.mp4 is damaged"),
        (lambda root: write_video(root / "videos/wrist2.mp4", 20), "episode 2 has 25 poses but 20"),
        (lambda root: (root / "data/1.parquet").write_bytes(b"PAR1"), "1.parquet is damaged"),
        (lambda root: (root / "meta/info.json").write_text(""), "info.json is damaged"),
        (lambda root: (root / "meta/tasks.jsonl").write_text(""), "uses task 7"),
        (lambda root: (root / "lift.urdf").write_text("<robot/>"), "link 'hand'"),
    ],
)
def test_a_damaged_recording_is_named_and_leaves_no_set(prepare, tmp_path, damage, message):
    damage(tmp_path / "my recording")
    with pytest.raises(UserError, match=message):
        prepare()
    assert not (tmp_path / "set").exists()


def test_a_set_is_never_overwritten_and_its_damage_is_found(prepare, tmp_path):
    prepare()
    before = snapshot(tmp_path / "set")
    with pytest.raises(UserError, match="already exists"):
        prepare("holdout_every=2")
    assert snapshot(tmp_path / "set") == before
    file = episode_file(tmp_path / "set", 2)
    flipped = bytearray(before[file])
    flipped[5000] ^= 1
    for content in (flipped, before[file][:-1]):
        file.write_bytes(content)
        with pytest.raises(UserError, match=file.name):
            Dataset(tmp_path / "set").verify()


def test_preparing_resumes_after_a_kill_and_after_a_repair(tmp_path):
    command = [*write_recording(root := tmp_path / "recording", 150), "--out", tmp_path / "set"]
    job, work = launch(*command), tmp_path / ".set.partial"
    wait_for(lambda: any(file.stat().st_size > 500 for file in work.glob("*.jsonl")), job)
    job.kill()
    job.wait()
    (root / "videos/wrist140.mp4").write_bytes(b"junk")
    with pytest.raises(UserError, match=r"episode 140: \S+wrist140.mp4 is damaged.*--partial"):
        here(*command)
    written = {index: episode_file(work / "set", index).stat().st_mtime_ns for index in (0, 1, 2, 139)}
    write_video(root / "videos/wrist140.mp4", FRAMES)
    write_video(root / "videos/wrist1.mp4", FRAMES + 1)  # changed since it was read
    episode_file(work / "set", 2).write_bytes(b"torn")
    assert here(*command)["spare_video_frames"] == 1
    kept = [
        index for index, time in written.items() if episode_file(tmp_path / "set", index).stat().st_mtime_ns == time
    ]
    here(*command[:-1], tmp_path / "unbroken")
    assert kept == [0, 139] and not work.exists()
    assert Dataset(tmp_path / "set").digest == Dataset(tmp_path / "unbroken").digest


def test_what_is_left_out_is_counted(prepare, tmp_path):
    (tmp_path / "my recording/data/1.parquet").write_bytes(b"junk")
    (tmp_path / "my recording/videos/wrist3.mp4").unlink()
    found = prepare("--partial")
    assert (found["episodes"], found["episodes_skipped"], found["frames"]) == (2, 2, 2 * FRAMES)
    assert found["train_windows"] + found["heldout_windows"] + found["frames_in_a_heldout_last_second"] == 2 * FRAMES
    assert re.fullmatch(r"episode 1: .*damaged.*\nepisode 3: .*missing\n", Path(found["reasons"]).read_text())


def test_files_as_people_save_them_read_the_same(prepare, tmp_path):
    prepare()
    for name in ("spec.toml", "meta/info.json", "meta/tasks.jsonl", "meta/episodes.jsonl"):
        file = tmp_path / "my recording" / name
        file.write_bytes(b"\xef\xbb\xbf\r\n" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    prepare("--out", tmp_path / "наш набор")
    assert Dataset(tmp_path / "наш набор").digest == Dataset(tmp_path / "set").digest


def test_idle_filtering_keeps_grasps_and_opposite_motions(tmp_path):
    """Still, a grasp at frame 30, still, and from frame 60 the arms part at 2 cm/s."""
    t = np.arange(90)
    positions = np.zeros((90, 2, 3))
    positions[..., 1] = np.outer(np.maximum(t - 60, 0), [0.002, -0.002])
    images = {"base": np.full((90, 8, 8, 3), 99, np.uint8)}
    episode = Episode(
        index=1, fps=10, positions_m=positions, rotations=np.tile(np.eye(3), (90, 2, 1, 1)), instructions=["go"] * 90,
        grippers=np.stack([t < 30, t >= 0], axis=1).astype(float), images=images,
    )  # fmt: skip
    found = write_set("a", [1], lambda _: episode, Layout(frame="base", drop_idle=True), tmp_path / "set")
    assert [window.frame for window in found.train] == [*range(20, 30), *range(53, 87)]
    assert found.info.counts["frames_idle"] == 90 - 44 and found.train.sample_at(1, 53).frame == 53
    with pytest.raises(UserError, match="episode 1 moves at 20 m/s; are its positions in millimetres"):
        dataclasses.replace(episode, positions_m=1000 * positions)


def test_an_mjcf_chain_is_mujocos(tmp_path):
    (tmp_path / "arm.xml").write_text(
        text := """<mujoco><worldbody><body pos="0.1 0 0.2" euler="10 20 30"><geom size="0.1"/>
        <joint axis="0 1 1" pos="0.1 0.2 0" ref="15"/><joint type="slide" axis="1 0 0"/>
        <body pos="0 0.3 0" xyaxes="0 1 0 0 0 1"><geom size="0.1"/><joint/>
        <site name="tip" pos="0.1 0 0" euler="0 45 0"/>
        </body></body></worldbody></mujoco>"""
    )
    model = mujoco.MjModel.from_xml_string(text)
    data = mujoco.MjData(model)
    data.qpos = [0.7, -0.2, 1.9]
    mujoco.mj_kinematics(model, data)
    position, rotation = read_chain(tmp_path / "arm.xml", "tip").pose(data.qpos[None])
    np.testing.assert_allclose([*position[0], *rotation.ravel()], [*data.site_xpos[0], *data.site_xmat[0]], atol=1e-9)
