"""From a recorded observation to targets in the same terms. The recorded motion stands in for the model's."""

import arms
import numpy as np
import pyarrow.parquet as pq
import pytest
from arms import CAMERAS, LIMIT_DEG, NAMES, driver_of, prepared, record, tips, wave
from hypothesis import given, settings
from hypothesis import strategies as st
from recording import write_columns
from scipy.spatial.transform import Rotation

from egolap.data import contract
from egolap.data.descriptions import read_chains
from egolap.data.mixture import Mixture
from egolap.data.prepare import prepare
from egolap.data.spec import Spec, load_spec
from egolap.errors import UserError

ZERO, SIGN = np.array([2000, 1000, 3000, 2048, 1500]), np.array([1, -1, -1, 1, -1])
TICKS = ["arms.0.joints.unit=ticks", "arms.0.joints.zero=2000,1000,3000,2048,1500", "arms.0.joints.sign=1,-1,-1,1,-1"]


def seen(row):
    return {"observation.state": row, "action": row} | CAMERAS


def push(metres, degrees=(0, 0, 0)):
    """A chunk that moves steadily, with the gripper open."""
    rows = np.linspace(0, 1, 31)[1:, None] * [*metres, *np.radians(degrees), 0]
    return rows + np.eye(7)[6]


@pytest.fixture(scope="module")
def waving(tmp_path_factory):
    return prepared(record(tmp_path_factory.mktemp("arm") / "recording"), "frame=base")


@pytest.mark.parametrize("frame", ["tool", "base", "joint"])
@pytest.mark.parametrize(
    ("overrides", "scale", "zero", "tolerance"),
    [
        ([], 1, 0, 0.02),
        (["arms.0.joints.unit=rad"], np.pi / 180, 0, 0.02),
        (["arms.0.joints.unit=percent"], 100 / LIMIT_DEG, 0, 0.02),
        (TICKS, SIGN * 4096 / 360, ZERO, 0.06),  # half a tick is 0.044°
    ],
    ids=["deg", "rad", "percent", "ticks"],
)
def test_five_joints_come_back_in_their_recorded_unit(tmp_path, waving, frame, overrides, scale, zero, tolerance):
    def convert(rows):
        return np.hstack([zero + scale * rows[:, :5], rows[:, 5:]])

    dataset = prepared(record(tmp_path / "recording", convert), f"frame={frame}", *overrides)
    driver, sample, rows = driver_of(dataset), dataset.train.sample_at(1, 8), convert(wave(1))
    if frame != "joint":
        np.testing.assert_allclose(sample.state[:3], tips(wave(1)[8])[0], atol=1e-6)
    reading = driver.read(seen(rows[8]))
    np.testing.assert_allclose(reading.state, sample.state, atol=1e-6)
    targets = driver.targets(reading, sample.actions)
    assert np.abs((targets.actions - rows[9:19])[:, :5] / scale).max() < tolerance
    np.testing.assert_allclose(targets.actions[:, 5], rows[8:18, 5])  # a command is in effect a frame later
    quick = driver.targets(reading, sample.actions, rate=250)
    assert np.abs((quick.actions[24::25] - rows[9:19])[:, :5] / scale).max() < 2 * tolerance
    assert (targets.names, targets.rate, targets.unreachable, targets.limited) == (NAMES, 10, False, False)


def test_two_arms_are_read_and_answered_left_first(tmp_path):
    rows = [np.hstack([wave(index), wave(index + 7)]) for index in range(3)]
    cameras = [f"observation.images.{name}" for name in ("top", "left_wrist", "right_wrist")]
    root = write_columns(
        tmp_path / "two", [{"observation.state": x, "action": x} | dict.fromkeys(cameras, 99) for x in rows]
    )
    (root / "arm.urdf").write_text(arms.URDF)
    dataset = prepared(root, spec="so101-two-arm")
    driver = driver_of(dataset)
    reading = driver.read({"observation.state": rows[1][0], "action": rows[1][0]} | dict.fromkeys(cameras, arms.IMAGE))
    targets = driver.targets(reading, dataset.train.sample_at(1, 0).actions)
    np.testing.assert_allclose(targets.actions, rows[1][1:11], atol=0.02)
    assert targets.names[5:7] == ["action[5]", "observation.state[6]"]


@pytest.mark.parametrize("form", ["euler", "rotvec", "xyzw", "wxyz", "6d", "3x3"])
def test_a_pose_comes_back_in_its_recorded_form_and_never_wraps(tmp_path, form):
    """The gripper points down and rolls through the half turn, where angles wrap and a quaternion may change sign."""
    seconds = np.arange(30)[:, None] / 10
    angles = [2.9, 0.1, 0.2] + seconds * [0.5, 0.1, 0.1]
    turns = Rotation.from_euler("xyz", angles)
    quaternions = turns.as_quat() * -np.sign(turns.as_quat()[:, :1])
    half_angles = np.arccos(quaternions[:, 3:])
    written = {
        "euler": np.degrees(angles),
        "rotvec": np.degrees(2 * half_angles) * quaternions[:, :3] / np.sin(half_angles),
        "xyzw": quaternions,
        "wxyz": np.roll(quaternions, 1, axis=1),
        "6d": turns.as_matrix().mT[:, :2].reshape(-1, 6),
        "3x3": turns.as_matrix().reshape(-1, 9),
    }[form]
    rows = np.hstack([[300, 0, 200] + seconds * [50, 20, -10], written, seconds > 0.55])
    arm = {
        "position": {"column": "pose", "unit": "mm"},
        "rotation": {"column": "pose", "start": 3, "form": form, "unit": "deg" if len(written.T) == 3 else "rad"},
        "gripper": {"column": "pose", "index": len(rows.T) - 1, "open": 0, "closed": 1},
        "forward": "-y",
    }
    spec = Spec(cameras={"left_wrist": "wrist"}, arms=[arm], allow=["rotation-form"])
    dataset = prepare(write_columns(tmp_path / "in", [{"pose": rows, "wrist": 99}] * 2), spec, tmp_path / "set")
    driver = driver_of(dataset)
    targets = driver.targets(driver.read({"pose": rows[0], "wrist": arms.IMAGE}), dataset.train[0].actions)
    np.testing.assert_allclose(targets.actions, rows[1:11], atol=1e-3)
    fenced = driver_of(dataset, workspace=[0, -1, 0.195, 1, 1, 1])
    low = fenced.targets(fenced.read({"pose": rows[0], "wrist": arms.IMAGE}), dataset.train[0].actions)
    assert (low.actions[:, 2].min(), low.miss_cm, low.limited) == (pytest.approx(195), pytest.approx(0.5), True)


def test_an_unreachable_target_is_reported_with_its_distance(waving):
    driver = driver_of(waving, workspace=[-9, -9, -9, 9, 9, 9], top_joint_speed=1000)
    row = np.array([0, 10, 10, 60, 0, 40.0])
    targets = driver.targets(driver.read(seen(row)), push([0.4, 0, 0]))
    goal = tips(row)[0] + [0.4, 0, 0]
    beyond_reach = np.linalg.norm(goal - [0.03, 0, 0.11]) - 0.41  # from the shoulder, with the arm straight
    assert targets.unreachable and targets.miss_cm == pytest.approx(100 * beyond_reach, abs=1)
    assert targets.miss_cm == pytest.approx(100 * np.linalg.norm(tips(targets.actions[-1])[0] - goal), abs=0.5)

    # Five joints cannot turn a level tool sideways on the spot. It stays where it is, and says so.
    level = np.array([0, 10, 10, -20, 0, 40.0])
    turned = driver.targets(driver.read(seen(level)), push([0, 0, 0], [20, 0, 0]))
    assert turned.unreachable and turned.miss_deg == pytest.approx(20, abs=1)
    assert np.linalg.norm(tips(turned.actions) - tips(level), axis=1).max() < 0.004


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from([5, 12.5, 30, 125]))
def test_no_chunk_takes_the_arm_past_a_limit(waving, seed, rate):
    rng = np.random.default_rng(seed)
    row = np.append(rng.uniform(-LIMIT_DEG, LIMIT_DEG, 5), 40)
    low, high = tips(row)[0] - rng.uniform(0.01, 0.1, 3), tips(row)[0] + rng.uniform(0.01, 0.1, 3)
    driver = driver_of(waving, workspace=[*low, *high], top_joint_speed=60)
    chunk = push(rng.normal(0, 0.15, 3), rng.normal(0, 40, 3)) + rng.normal(0, 0.01, (30, 7))
    targets = driver.targets(driver.read(seen(row)), chunk, rate)
    joints = np.vstack([row, targets.actions])[:, :5]
    assert len(targets.actions) == int(rate) and np.abs(joints).max() <= LIMIT_DEG + 1e-6
    assert np.abs(np.diff(joints, axis=0)).max() * rate <= 60 + 1e-6
    assert (tips(joints) > low - 0.0021).all() and (tips(joints) < high + 0.0021).all()
    assert targets.top_speeds == [pytest.approx(60)] * 5 + [None]


def test_the_default_limits_are_a_little_beyond_the_recordings(waving):
    rows = np.stack([wave(index) for index in range(4)])
    driver, row = driver_of(waving), wave(1)[0]
    targets = driver.targets(driver.read(seen(row)), push([0, 0, 0.5]))
    fastest = np.abs(np.diff(rows, axis=1)).max((0, 1))[:5] * 10
    assert targets.top_speeds[:5] == pytest.approx(1.5 * fastest) and targets.limited
    assert tips(targets.actions)[:, 2].max() <= tips(rows.reshape(-1, 6))[:, 2].max() + 0.052
    faster = driver_of(waving, top_joint_speed=999)
    assert faster.targets(faster.read(seen(row)), push([0, 0, 0])).top_speeds[0] == pytest.approx(arms.TOP_SPEED_DEG)


def test_an_arm_that_rests_past_its_limit_is_not_jerked_back(waving):
    driver, row = driver_of(waving), np.array([0, 10, 10, LIMIT_DEG + 8, 0, 40.0])
    targets = driver.targets(driver.read(seen(row)), push([0, 0, 0]))
    np.testing.assert_allclose(targets.actions, [row] * 10, atol=1e-3)
    with pytest.raises(UserError, match="joint 4 is far past its limits"):
        driver.targets(driver.read(seen(row * [1, 1, 1, 1.5, 1, 1])), push([0, 0, 0]))


def test_a_sagging_arm_is_held_by_its_last_command_up_to_five_degrees(waving):
    driver, row = driver_of(waving), np.array([0, 10, 10, 70, 0, 25.0])
    observation = {"observation.state": row} | CAMERAS
    reading = driver.read(observation, dict(zip(NAMES, [0, 7, -10, 70, 0, 0], strict=True)))
    np.testing.assert_allclose(driver.targets(reading, push([0, 0, 0])).actions[:, :3], [[0, 7, 5]] * 10, atol=1e-3)
    # Fingers around a wide object measure as open, so the command comes first.
    assert reading.state[-1] == 0 and driver.read(observation).state[-1] > 0.5
    with pytest.raises(UserError, match=r"a finite number for shoulder_pan\.pos"):
        driver.read(observation, [1, 2])


def test_training_on_another_recording_keeps_each_robots_own_profile(tmp_path, waving):
    ticks = prepared(
        record(tmp_path / "a/in", lambda x: np.hstack([ZERO + SIGN * x[:, :5] * 11, x[:, 5:]])), "frame=base", *TICKS
    )
    (tmp_path / "both.toml").write_text(
        f"[sets]\ndeg = {{ path = '{waving.folder}', share = 1 }}\nticks = {{ path = '{ticks.folder}', share = 1 }}"
    )
    robots = contract.adapt({}, Mixture(tmp_path / "both.toml"))
    wider = prepared(record(tmp_path / "b/in", lambda x: x * [1.2, 1, 1, 1, 1, 1]), "frame=base")
    after = contract.with_profiles(robots, Mixture(wider.folder), trained_on=False)
    assert list(after) == ["deg", "ticks"] and after["ticks"] == robots["ticks"]
    assert np.degrees(after["deg"].profile.extents[0].joints.high[0]) == pytest.approx(30, abs=0.1)


def test_the_so101_preset_takes_each_calibrations_description(recordings):
    def pose(name, degrees):
        (chain,) = read_chains(load_spec("so101"), recordings / "kinematics/so100_so101" / name)
        return chain.pose(np.radians([degrees]))

    position, rotation = pose("so101_new_calib.urdf", [20, -30, 40, 50, 0])
    for ours, theirs in zip(pose("so101_new_calib.xml", [20, -30, 40, 50, 0]), (position, rotation), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    # The old file has other zeros, and its base faces along -y.
    old_position, old_rotation = pose("so101_old_calib.urdf", [20, -120, 130, 50, 0])
    facing = Rotation.from_euler("z", 90, degrees=True).as_matrix()
    np.testing.assert_allclose(facing @ old_rotation[0, :, 2], rotation[0, :, 2], atol=1e-3)
    assert old_position[0, 2] - position[0, 2] == pytest.approx(0.0948817 - 0.0624, abs=1e-3)
    with pytest.raises(UserError, match="no joint leads to"):  # an SO-100's gripper has other axes
        pose("so100.urdf", [0] * 5)


@pytest.mark.parametrize("name", ["cr5_partial_av1", pytest.param("cr5_banana", marks=pytest.mark.long)])
def test_a_real_cr5s_joints_come_back_within_half_a_degree(recordings, tmp_path, name):
    urdf = recordings / "kinematics/dobot_cr5/cr5_robot.urdf"
    dataset = prepare(recordings / name, load_spec("cr5"), tmp_path / "set", urdf, partial=True)
    driver, errors, in_gaps = driver_of(dataset), [], []
    for samples in [*dataset.train.episodes(), *dataset.heldout.episodes()]:
        table = pq.read_table(recordings / name / f"data/chunk-000/episode_{samples[0].episode:06d}.parquet")
        joints, action, seconds = (
            np.array(table[key].to_pylist()) for key in ("observation.state", "action", "timestamp")
        )
        steps = np.diff(seconds.ravel())
        steady = steps.max() < 0.15 and abs(steps.mean() * 10 - 1) <= 0.02  # then frames count as evenly spaced
        seconds = np.arange(len(joints)) / 10 if steady else seconds.ravel()
        for sample in samples:
            now = sample.frame
            reading = driver.read(
                {"observation.state": joints[now], "action": action[now], "observation.images.top": None}
            )
            targets = driver.targets(reading, sample.actions)
            due = seconds[now] + np.arange(1, 11) / 10
            recorded = np.stack([np.interp(due, seconds, joint) for joint in joints.T], axis=1)
            errors.append(np.degrees(np.abs(targets.actions[:, :6] - recorded).max(1)))
            # Where the recorder dropped a frame, there are no recorded joints to match.
            in_gaps.append(np.append(np.diff(seconds), 0)[np.searchsorted(seconds, due) - 1] >= 0.15)
            assert not targets.unreachable and set(targets.actions[:, 6]) <= {0, 1}
    errors, in_gaps = np.array(errors), np.array(in_gaps)
    print(f"{len(errors)} windows: median {np.median(errors):.4f}°, at most {errors[~in_gaps].max():.3f}°")
    print(f"{in_gaps.mean():.1%} of rows are in gaps: at most {errors[in_gaps].max():.3f}° from a straight line")
    assert errors[~in_gaps].max() < 0.5
