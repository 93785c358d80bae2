import numpy as np
import pyarrow.parquet as pq
import pytest
from commands import here, snapshot
from recording import FRAMES, write_recording, write_video
from scipy.spatial.transform import Rotation

from egolap.config.jobs import RewardConfig
from egolap.config.model import Conventions
from egolap.data import images, windows
from egolap.data.dataset import Dataset, episode_file
from egolap.data.kinematics import Chain
from egolap.data.lerobot import LeRobot
from egolap.data.loader import Loader
from egolap.data.spec import load_spec
from egolap.data.statistics import Range
from egolap.errors import UserError
from egolap.language import grammar
from egolap.rewards.equations import cost_terms
from egolap.sim import demonstrations, tabletop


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


def test_loader_visits_each_window_once_an_epoch_in_a_seeded_order(prepare, tmp_path):
    prepare()
    train = Dataset(tmp_path / "set").train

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
        limits.normalise(np.array([[500, 3, 1], [-50, 9, 0]])), [[0, 0, 1], [-1, 0, -1]], atol=1e-6
    )
    np.testing.assert_allclose(limits.restore(limits.normalise(values[10:991])), values[10:991], atol=1e-4)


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
def test_a_damaged_recording_is_named_and_leaves_nothing(prepare, tmp_path, damage, message):
    damage(tmp_path / "my recording")
    with pytest.raises(UserError, match=message):
        prepare()
    assert [entry.name for entry in tmp_path.iterdir()] == ["my recording"]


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


def test_kinematics_match_the_cr5_controller(recordings):
    chain = Chain(recordings / "kinematics/dobot_cr5/cr5_robot.urdf", "Link6")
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
    reader = LeRobot(recordings / "cr5_banana", spec, recordings / "kinematics/dobot_cr5/cr5_robot.urdf")
    targets, still = [], []
    for episode in map(reader.read, reader.indices[::10]):
        for chunk, now in zip(windows.chunks(episode, spec.frame)[:-10], episode.grippers, strict=False):
            targets += grammar.parse(grammar.write(windows.net_motion(chunk), [None], Conventions()), [None])
            still.append([0] * 6 + [now[0] >= 0.5])
    cost = cost_terms(np.array(still, float), np.array(targets), RewardConfig()).sum(1).mean()
    assert cost == pytest.approx(52.1, abs=0.05)


@pytest.mark.parametrize("seed", range(10))
def test_the_demonstrator_puts_the_block_on_the_plate(seed):
    rng = np.random.default_rng(seed)
    world = tabletop.Tabletop(rng)
    assert not world.solved
    channel = list(tabletop.COLOURS).index(world.colour)
    view = world.images()["base"].astype(int)
    columns = np.nonzero(view[..., channel] > 2 * np.delete(view, channel, -1).max(-1))[1]
    assert (columns.mean() < tabletop.IMAGE_SIZE / 2) == (world.block[1] > 0)  # left is left
    for command, _ in demonstrations.script(world, rng):
        world.step(command)
    assert world.solved
