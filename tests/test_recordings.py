"""Real recordings, by other people."""

import collections
import dataclasses
import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.ndimage
import simplejpeg
from commands import here, rows
from recording import strew_litter
from scipy.spatial.transform import Rotation

from egolap.config.grpo import RewardConfig
from egolap.config.model import Conventions
from egolap.data import windows
from egolap.data.dataset import Dataset
from egolap.data.descriptions import read_chain, read_chains
from egolap.data.interpret import Interpreter
from egolap.data.sources import open_source
from egolap.data.spec import load_spec
from egolap.errors import UserError
from egolap.language import grammar
from egolap.policy import Policy
from egolap.rewards.equations import cost_terms
from egolap.runs.records import read_rollouts

CR5 = "kinematics/dobot_cr5/cr5_robot.urdf"


def interpreter(spec, urdf):
    return Interpreter(spec, read_chains(spec, urdf))


def test_kinematics_match_the_cr5_controller(recordings):
    chain = read_chain(recordings / CR5, "Link6")
    columns = [f"observation.state.J{joint}" for joint in range(1, 7)]
    columns += [f"observation.cartesian_position.{axis}" for axis in ("X", "Y", "Z", "Rx", "Ry", "Rz")]
    files = sorted(recordings.glob("cr5_fk_check/*.parquet"))
    logged = np.concatenate([np.column_stack(pq.read_table(file, columns=columns).columns) for file in files])
    position, rotation = chain.pose(logged[:, :6])
    error = Rotation.from_matrix(rotation).inv() * Rotation.from_euler("xyz", logged[:, 9:12], degrees=True)
    assert np.degrees(error.magnitude()).max() < 0.5
    tip_mm = 1000 * position + rotation @ [-4.4, -100.8, 143.8]  # the controller reports a point on the tool
    assert np.median(np.linalg.norm(tip_mm - logged[:, 6:9], axis=1)) < 2


def test_standing_still_has_its_known_cost_on_real_recordings(recordings):
    spec = load_spec("cr5")
    source, reader = open_source(recordings / "cr5_banana"), interpreter(spec, recordings / CR5)
    targets, still = [], []
    for episode in (reader.episode(index, source.read(index)) for index in source.indices[::10]):
        by_count = dataclasses.replace(episode, times_s=None)  # as the known cost was computed
        for chunk, now in zip(windows.chunks(by_count, spec.frame)[:-10], episode.grippers, strict=False):
            targets += grammar.parse(grammar.write(windows.net_motion(chunk), [None], Conventions()), [None])
            still.append([0] * 6 + [now[0] >= 0.5])
    cost = cost_terms(np.array(still, float), np.array(targets), RewardConfig()).sum(1).mean()
    assert cost == pytest.approx(52.1, abs=0.05)


def test_the_cr5s_speed_does_not_jump_where_its_recorder_dropped_a_frame(recordings):
    source, reader = open_source(recordings / "cr5_banana"), interpreter(load_spec("cr5"), recordings / CR5)
    by_count, by_time = [], []
    for episode in (reader.episode(index, source.read(index)) for index in source.indices):
        steps_m = np.linalg.norm(np.diff(episode.positions_m[:, 0], axis=0), axis=1)
        for t in np.flatnonzero(np.diff(episode.ticks)[1:] > 1.5) + 1:
            if steps_m[t - 1] > 0.01:
                first_rows = windows.chunks(episode, "base", slice(t - 1, t + 1))[:, 0, :3]
                by_time.append(np.linalg.norm(first_rows[1]) / np.linalg.norm(first_rows[0]))
                by_count.append(steps_m[t] / steps_m[t - 1])
    assert len(by_time) > 30 and np.median(by_count) > 1.5
    assert np.median(by_time) == pytest.approx(1, abs=0.1)


def test_kinematics_match_abcs_recorded_positions(recordings):
    chain = read_chain(recordings / "kinematics/yam_abc/yam.xml", "grasp_site")
    series = json.loads((recordings / "abc_joints_sample/example.json").read_text())["series"]
    for side, base in {"left": 0, "right": [0, -0.61, 0]}.items():
        position, _ = chain.pose(np.array([row["joints_rad"] for row in series[side]]))
        np.testing.assert_allclose(position + base, [row["recorded_xyz_m"] for row in series[side]], atol=1e-4)


def test_the_cr5s_words_agree_with_its_wrist_camera(recordings):
    """Forward is the image's top, so moving forward takes the banana down the image, and moving left takes it right."""
    spec, source = load_spec("cr5"), open_source(recordings / "cr5_banana")
    motions, shifts = [], []
    for index in range(0, 81, 6):
        episode = interpreter(spec, recordings / CR5).episode(index, source.read(index))
        places = list(map(banana, episode.images["left_wrist"]))
        for t, chunk in enumerate(windows.chunks(episode, "tool")[:-3]):
            if places[t] is not None and places[t + 3] is not None and episode.grippers[t, 0]:
                motions.append([*chunk[8, :6], *np.outer(chunk[8, [2, 5]], places[t]).ravel()])
                shifts.append(places[t + 3] - places[t])
    (forward, left, *_) = np.linalg.lstsq(motions, shifts)[0]
    assert forward[0] > abs(forward[1]) and left[1] > abs(left[0])


def banana(jpeg):
    """Rows down and columns right of the centre, if it is in full view."""
    yellow = ((simplejpeg.decode_jpeg(jpeg) > [150, 120, 70]) == [True, True, False]).all(-1)
    if yellow.sum() > 80 and yellow.sum() == yellow[1:-1, 1:-1].sum():
        return np.array(scipy.ndimage.center_of_mass(yellow)) - np.array(yellow.shape) / 2
    return None


def test_egodex_hands_project_onto_the_image_where_the_words_say(recordings):
    """The state's forward, left and up against the publisher's own camera model."""
    import h5py

    source = open_source(recordings / "egodex")
    episode = interpreter(load_spec("egodex"), None).episode(0, source.read(0))
    with h5py.File(source.episodes[0]) as store:
        seen = (np.linalg.inv(store["transforms/camera"]) @ store["transforms/rightHand"])[:, :3, 3]
    assert episode.instructions[0].startswith("Remove the lid")
    palm = windows.states(episode)[:, 10:13]
    assert np.linalg.norm(palm - seen[:, [2, 0, 1]] * [1, -1, -1], axis=1).max() < 0.05  # from the wrist


# Model-labelled, from pictures of every fourth or fifth frame: when the left and the right hand hold something.
HOLDS = {
    "egodex/add_remove_lid/0": ([(28, 74)], [(28, 90)]),
    "egodex/assemble_disassemble_furniture_bench_stool/14": ([(24, 84)], [(28, 81)]),
}


def test_egodex_grasps_agree_with_the_pictures(recordings):
    def changes(held):
        return [(t, held[t]) for t in np.flatnonzero(np.diff(held)) + 1]

    agreed, frames = [], []
    for name, hands in HOLDS.items():
        episode = interpreter(load_spec("egodex"), None).episode(0, open_source(recordings / f"{name}.hdf5").read(0))
        for held, holds in zip(episode.grippers.T < 0.5, hands, strict=True):
            seen = np.array([any(start <= t < end for start, end in holds) for t in range(len(held))])
            agreed += [any(abs(t - u) <= 10 and now == then for u, then in changes(seen)) for t, now in changes(held)]
            frames += list(held == seen)
    print(f"{sum(agreed)} of {len(agreed)} changes and {np.mean(frames):.0%} of {len(frames)} frames agree")
    assert sum(agreed) >= 7 and np.mean(agreed) > 0.8 and np.mean(frames) > 0.9


@pytest.mark.parametrize("name", ["egodex", "bridge_rlds"])
def test_litter_is_not_taken_for_recordings(recordings, tmp_path, name):
    strew_litter(shutil.copytree(recordings / name, tmp_path / name))
    clean, littered = open_source(recordings / name), open_source(tmp_path / name)
    assert [littered.read(i).frames for i in littered.indices] == [clean.read(i).frames for i in clean.indices]


def test_a_lens_that_the_recording_contradicts_is_refused(recordings):
    recording = open_source(recordings / "egodex").read(0)
    halved = ["lens.size=[960,540]", "lens.focal=[368.3,368.3]", "lens.centre=[480,270]"]
    assert interpreter(load_spec("egodex", halved), None).episode(0, recording).lens.size == (960, 540)
    with pytest.raises(UserError, match=r"focal length \[736.6.*the spec has \[900"):
        interpreter(load_spec("egodex", ["lens.focal=[900,900]"]), None).episode(0, recording)


def test_incomplete_downloads_say_what_is_missing_and_offer_the_rest(recordings, tmp_path):
    partial = ["data", "prepare", recordings / "cr5_partial_av1", "--spec", "cr5", "--urdf", recordings / CR5]
    with pytest.raises(UserError, match=r"episode_000001.parquet is missing .*lack files: 80; whole: 1\).*--partial"):
        here(*partial, "--out", tmp_path / "a")
    blind = ["data", "prepare", recordings / "agibot_lerobot_v30", "--spec", "agibot", "--out", tmp_path / "b"]
    with pytest.raises(UserError, match=r"no video files for \S+top_head, .*poses, but no images.*--partial"):
        here(*blind)
    with pytest.raises(UserError, match="the left gripper is always closed"):
        here(*blind, "--partial")
    found = here(*blind, "--partial", "allow=['still-gripper']")
    assert (found["episodes"], found["frames"]) == (25, 9469)
    turns = np.abs([window.actions[0, [3, 4, 5, 10, 11, 12]] for window in Dataset(tmp_path / "b").heldout])
    assert np.degrees(turns.max()) < 20  # in a thirtieth of a second, although the quaternions flip their signs


def test_a_draft_finds_what_the_preset_knows(recordings, tmp_path, monkeypatch):
    inspect = ["data", "inspect", recordings / "bridge_rlds", "--out", tmp_path / "sheet.html"]
    assert here(*inspect)["preset"] == "bridge"
    monkeypatch.setattr("egolap.data.recognition.recognise", lambda *_: None)  # as for a robot that has no preset
    found = here(*inspect)
    (tmp_path / "draft.toml").write_text(found["draft"])
    (arm,), (known,) = load_spec(tmp_path / "draft.toml").arms, load_spec("bridge").arms
    assert (arm.rotation.form, arm.down, arm.forward, arm.gripper.open) == ("euler", known.down, known.forward, 1)
    assert "frame rate" in str(found["could_not_tell"])
    assert "move down" in (tmp_path / "sheet.html").read_text()
    black = ["data", "prepare", recordings / "bridge_rlds", "--spec", "bridge", "--out", tmp_path / "set"]
    with pytest.raises(UserError, match="left_wrist camera is black in every episode"):
        here(*black, "cameras.left_wrist=observation/image_3")


@pytest.mark.long
def test_pretraining_and_grpo_on_a_real_mixture(recordings, tmp_path):
    for name, source, *more in [
        ("cr5", "cr5_partial_av1", "--urdf", recordings / CR5, "--partial"),
        ("droid", "droid_lerobot_v30", "--partial", "instruction.default=tidy up"),
        ("bridge", "bridge_rlds", "cameras.left_wrist=observation/image_1"),
        ("egodex", "egodex"),
    ]:
        here("data", "prepare", recordings / source, "--spec", name, "--out", tmp_path / name, "image_size=32", *more)
    (mix := tmp_path / "mix.toml").write_text("[sets]\ncr5 = 3\ndroid = 1\nbridge = 2\negodex = 2\n")
    here("pretrain", "smoke", "--data", mix, "--out", tmp_path / "sft", "steps=60")
    assert rows(tmp_path / "sft")[-1]["heldout_text_loss"] < rows(tmp_path / "sft")[0]["text_loss"] / 2
    job = [
        "fleet.actors=0",
        "observations=8",
        "steps=2",
        "sampling.max_tokens=32",
        "sampling.batch=8",
        "update.batch=8",
    ]
    here("grpo", "smoke", "--init", tmp_path / "sft", "--data", mix, "--out", tmp_path / "rl", *job)
    groups = [row for row in read_rollouts(tmp_path / "rl").to_pylist() if row["slot"] == 0]
    assert collections.Counter(row["dataset"] for row in groups) == {"cr5": 6, "droid": 2, "bridge": 4, "egodex": 4}
    assert all(("Left arm" in row["target"]) == (row["dataset"] == "egodex") for row in groups)
    here("report", tmp_path / "rl")
    robots = Policy(tmp_path / "rl").robots
    assert [robots[name].frame for name in ("cr5", "droid", "egodex")] == ["tool", "base", "head"]
    assert robots["cr5"].statistics == robots["droid"].statistics != robots["egodex"].statistics
    lows = [Dataset(tmp_path / name).info.statistics.actions.low for name in ("cr5", "droid", "bridge")]
    assert (robots["cr5"].statistics.actions.low <= np.min(lows, axis=0)).all()
