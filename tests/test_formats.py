"""Each reader, on files from the format's own library, and on the faults that published recordings have."""

import collections
import fractions
import json
import shutil

import av
import numpy as np
import pandas as pd
import pytest
import simplejpeg
import zarr
from commands import TESTS, egolap, here
from google.protobuf import descriptor_pb2, message_factory
from mcap_protobuf.writer import Writer
from recording import URDF, strew_litter, write_recording
from scipy.spatial.transform import Rotation
from zarr.core.dtype import VariableLengthBytes

from egolap.config.model import Conventions
from egolap.data import windows
from egolap.data.dataset import Dataset
from egolap.data.interpret import rotations
from egolap.data.loader import Loader
from egolap.data.mixture import Mixture
from egolap.errors import UserError
from egolap.language import frames, grammar

LISTING, ROWS = "meta/episodes/chunk-000/file-000.parquet", "data/chunk-000/file-000.parquet"
FRONT = "videos/observation.images.front"
SPEC = """holdout_every = 4
cameras = { base = "observation.images.front", left_wrist = "observation.images.wrist" }
[[arms]]
position.column = "observation.state"
rotation = { column = "observation.state", start = 3, form = "rotvec" }
gripper = { column = "observation.state", index = 6, open = 100, closed = 0 }
"""


def words(window):
    return grammar.write(windows.net_motion(window.actions), window.grippers, Conventions())


def grey(jpeg):
    return simplejpeg.decode_jpeg(jpeg).mean()


def edit(file, change):
    change(pd.read_parquet(file)).to_parquet(file)


@pytest.fixture
def lerobot(tmp_path):
    (tmp_path / "spec.toml").write_text(SPEC)
    root = shutil.copytree(TESTS / "data/lerobot/video", tmp_path / "source")

    def prepare(*more, source=root):
        here("data", "prepare", source, "--spec", tmp_path / "spec.toml", "--out", tmp_path / "set", *more)
        return Dataset(tmp_path / "set")

    return root, prepare


def assert_as_made(found, episodes):
    assert found.info.frame == "tool" and len(found.index) == episodes
    for window in (*found.train, *found.heldout):
        e, t = window.episode, window.frame
        assert abs(grey(window.images[0]) - (40 * e + 2 * t + 20)) < 3, (e, t)
        assert abs(grey(window.images[1]) - (230 - 40 * e - 2 * t)) < 8, (e, t)
        assert window.instruction == ["опусти", "lower it"][e % 2]
        sunk = (e + 1) * min(10, 11 + e - t)
        assert words(window) == f"move down {sunk} cm, " * (sunk > 0) + "close gripper"


@pytest.mark.parametrize(
    ("file", "fault"),
    [
        (LISTING, lambda table: table),
        (LISTING, lambda t: t.assign(**{f"{FRONT}/from_timestamp": t[f"{FRONT}/from_timestamp"] * 1.2})),  # drift
        (LISTING, lambda t: t.assign(**{"data/file_index": 3, "dataset_from_index": 0})),  # after a bad merge
        ("meta/tasks.parquet", lambda table: table[::-1].rename_axis(None)),
        (ROWS, lambda table: table.drop(columns="task_index").assign(timestamp=7.0)),
    ],
)
def test_lerobot_v3_with_several_episodes_in_a_file(lerobot, file, fault):
    root, prepare = lerobot
    assert [len(list(root.glob(f"videos/*{name}/*/*.mp4"))) for name in ("front", "wrist")] == [1, 2]
    edit(root / file, fault)
    assert_as_made(prepare(), 5)


def test_lerobot_with_an_episode_deleted_from_the_listing(lerobot):
    root, prepare = lerobot
    edit(root / LISTING, lambda table: table[table.episode_index != 1])
    with pytest.raises(UserError, match=r"lists 4 episodes, but data/ has rows for 1 more.*--partial"):
        prepare()
    info = json.loads((root / "meta/info.json").read_text())
    (root / "meta/info.json").write_text(json.dumps(info | {"total_episodes": 4}))  # so it was meant
    assert_as_made(found := prepare(), 4)
    assert "1 episode(s) have rows" in found.info.notes[0]


def test_lerobot_v3_beside_litter_and_a_copied_file(lerobot):
    root, prepare = lerobot
    shutil.copy(root / ROWS, copy := root / ROWS.replace("file-000", "file-000 copy"))
    edit(copy, state_times(2))
    strew_litter(root)
    assert_as_made(prepare(), 5)


@pytest.mark.parametrize("unfinished", [ROWS, LISTING])
def test_lerobot_v3_with_an_unfinished_file(lerobot, unfinished):
    """Episodes 3 and 4 are in second files, one of which has no footer."""
    root, prepare = lerobot
    edit(root / LISTING, lambda table: table.assign(**{"data/file_index": table.episode_index // 3}))
    for name in (ROWS, LISTING):
        table = pd.read_parquet(root / name)
        table[table.episode_index < 3].to_parquet(root / name)
        table[table.episode_index >= 3].to_parquet(second := root / name.replace("file-000", "file-001"))
        second.write_bytes(second.read_bytes()[: -20 if name == unfinished else None])
    with pytest.raises(UserError, match=r"file-001.parquet is damaged.*--partial"):
        prepare()
    assert_as_made(found := prepare("--partial"), 3)
    assert "file-001.parquet is damaged" in found.info.notes[0]


def test_lerobot_with_embedded_images_by_hub_name(tmp_path):
    home = tmp_path / "hub/datasets--local--image"
    shutil.copytree(TESTS / "data/lerobot/image", home / "snapshots" / ("a" * 40))
    (home / "refs").mkdir()
    (home / "refs/main").write_text("a" * 40)
    (tmp_path / "spec.toml").write_text(SPEC)
    command = ["data", "prepare", "local/image", "--spec", tmp_path / "spec.toml", "--out", tmp_path / "set"]
    egolap(*command, env={"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"})
    assert_as_made(Dataset(tmp_path / "set"), 2)


def state_times(scale):
    return lambda t: t.assign(**{"observation.state": t["observation.state"].map(lambda x: x * np.float32(scale))})


@pytest.mark.parametrize(
    ("file", "fault", "settings", "message"),
    [
        (ROWS, state_times([1000] * 3 + [1] * 4), [], "episode 0 moves at 100 m/s; are its positions in millimetres"),
        (ROWS, state_times(1), ["arms.0.position.unit=mm"], "no arm moves over 0.75 mm"),
        (ROWS, state_times([1] * 3 + [57.3] * 3 + [1]), [], "reaches 180 radians; is its unit deg"),
        (ROWS, state_times(1), ["arms.0.rotation.unit=deg"], "is the unit rad"),
        (ROWS, state_times(1), ["arms.0.rotation.form=xyzw"], "episode 0: a quaternion has length 100"),
        (ROWS, state_times([1] * 6 + [0]), [], r"the gripper is always closed.*allow=\['still-gripper'\]"),
        (ROWS, state_times(1), ["arms.0.gripper.open=1"], "the gripper runs from 0 to 100"),
        (ROWS, lambda table: table.drop(index=30), [], "episode 2: .* has 13 rows for it, but meta/episodes says 14"),
        (
            "meta/tasks.parquet",
            lambda table: table.rename(index={"lower it": " | "}),
            [],
            "episode 1: its instruction is",
        ),
        (
            LISTING,
            lambda t: t.assign(**{"videos/observation.images.wrist/file_index": 0}),
            [],
            "episode 0: .* its timestamps do not fit",
        ),
        (
            ROWS,
            lambda table: table.assign(task_index=1 - table.task_index),
            [],
            "episode 0: its rows have the task 'lower it', but meta/episodes says 'опусти'",
        ),
        (ROWS, state_times(1), ["cameras.base=top"], r"no camera top \(it has observation.images.front"),
    ],
)
def test_implausible_recordings_are_caught(lerobot, file, fault, settings, message):
    root, prepare = lerobot
    edit(root / file, fault)
    with pytest.raises(UserError, match=message):
        prepare(*settings)


def test_a_drafted_spec_reads_an_unknown_recording(lerobot, tmp_path):
    root, prepare = lerobot
    found = here("data", "inspect", root, "--out", tmp_path / "sheet.html")
    (tmp_path / "spec.toml").write_text(found["draft"])
    assert_as_made(prepare(), 5)
    assert "rotation vector" in str(found["could_not_tell"]) and found["sheet"]


def test_joints_in_percent_or_past_their_limits(tmp_path):
    command = [*write_recording(root := tmp_path / "recording"), "--out", tmp_path / "set"]
    limited = URDF.replace('"continuous">', '"revolute"><limit lower="-1" upper="1"/>')
    (root / "lift.urdf").write_text(limited.replace('"prismatic">', '"prismatic"><limit lower="0" upper="200"/>'))
    with pytest.raises(UserError, match=r"joint 1 of the arm is far past its limits.*another calibration"):
        here(*command)
    with pytest.raises(UserError, match="is the unit percent"):
        here(*command, "arms.0.joints.unit=deg", "arms.0.joints.maybe_percent=true")
    here(*command, "arms.0.joints.unit=percent")
    np.testing.assert_allclose(
        Dataset(tmp_path / "set").train[0].actions[-1, [2, 5]], [-0.1, np.radians(0.2)], atol=1e-5
    )


def test_every_rotation_form_and_euler_angles_at_any_pitch():
    angles = np.random.default_rng(0).uniform(-3, 3, (200, 3))
    angles[:20, 1] = np.pi / 2 * np.tile([1, -1], 10)
    turns = Rotation.from_euler("xyz", angles)
    matrices = turns.as_matrix()
    for form, values in {
        "euler": frames.euler(matrices), "rotvec": turns.as_rotvec(), "xyzw": turns.as_quat(),
        "wxyz": -turns.as_quat()[:, [3, 0, 1, 2]], "6d": matrices.mT.reshape(-1, 9)[:, :6],
        "3x3": matrices.reshape(-1, 9), "4x4": np.pad(matrices, [(0, 0), (0, 0), (0, 1)]).reshape(-1, 12),
    }.items():  # fmt: skip
        np.testing.assert_allclose(rotations(values, form), matrices, atol=1e-7, err_msg=form)


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.parametrize("store", ["abc123.zarr", "2026-01-02-03-04-05"])  # as in the bucket, and as downloaded
def test_egoverse_hands_under_a_turning_head(tmp_path, store):
    """In a z-up world the head starts out looking along +y, and turns left at 90°/s. The left hand is still.

    The right moves along +y at 12 cm/s and pinches at frame 25. It blinks out at 5, and the left is lost from 70.
    """
    t, count = np.arange(128), 120
    optical = Rotation.from_matrix([[1, 0, 0], [0, 0, 1], [0, -1, 0]])
    turned = Rotation.from_euler("z", 3 * t[:, None], degrees=True) * optical
    arrays = {"obs_head_pose": np.hstack([np.tile([0, 0, 1.5], (128, 1)), turned.as_quat(scalar_first=True)])}
    for side, right in {"left": -1, "right": 1}.items():
        hand = np.zeros((128, 21, 3))
        hand[:, 5], hand[:, 17], hand[:, 8] = [-0.03 * right, 0.09, 0], [0.03 * right, 0.09, 0], [0, 0.15, 0]
        hand[:, 4] = hand[:, 8] - np.outer(np.where((right > 0) & (t >= 25), 0.02, 0.1), [0, 0, 1])
        hand += [0.2 * right, 0.3, 1.2] + np.outer(t, [0, 0.004 * (right > 0), 0])[:, None]
        hand[slice(5, 8) if right > 0 else slice(70, None)] = 1e9
        arrays[f"{side}.obs_keypoints"] = hand.reshape(128, 63)
    group = zarr.open_group(tmp_path / "source" / store, mode="w")
    group.attrs.update(embodiment="human_bimanual", total_frames=count, fps=30, task_description="fold")
    for name, values in arrays.items():
        group.create_array(name, data=values * (t < count)[:, None], chunks=(32, values.shape[1]), shards=values.shape)
    jpegs = [simplejpeg.encode_jpeg(np.full((36, 64, 3), 50 + i, np.uint8)) for i in t]
    notes = [json.dumps({"text": "捏住", "start_idx": 10, "end_idx": 30}).encode()]
    for name, values in {"images.front_1": jpegs, "annotations": notes}.items():
        shape = (len(values),)
        group.create_array(name, shape=shape, chunks=(1,), shards=shape, dtype=VariableLengthBytes())[:] = np.array(
            values, object
        )

    strew_litter(tmp_path / "source")
    command = ["data", "prepare", tmp_path / "source", "--spec", "egoverse", "--out"]
    found = here(*command, tmp_path / "set")
    assert (found["category"], found["frames"], found["frames_with_hands_missing"]) == ("human", count, 30)
    sample_at = Dataset(tmp_path / "set").train.sample_at
    assert words(sample_at(0, 0)) == "Left arm: open gripper. Right arm: move forward 12 cm, close gripper"
    assert words(sample_at(0, 30)) == "Left arm: open gripper. Right arm: move right 12 cm, close gripper"
    assert words(sample_at(0, 90)) == "Left arm: open gripper. Right arm: move left 12 cm, close gripper"
    flat = [1, 0, 0, 0, 1, 0, 1]
    np.testing.assert_allclose(sample_at(0, 0).state, [0.345, 0.2, -0.3, *flat, 0.345, -0.2, -0.3, *flat], atol=1e-5)
    assert [sample_at(0, frame).instruction for frame in (9, 10, 30)] == ["fold", "捏住", "fold"]
    assert (sample_at(0, 40).frame, round(grey(sample_at(0, 70).images[0]))) == (70, 120)

    group.create_array("contact", data=1.0 * (t >= 80))
    here(*command, tmp_path / "measured", "hands.1.gripper={column='contact',open=0,closed=1}")
    assert [Dataset(tmp_path / "measured").train.sample_at(0, frame).grippers[1] for frame in (79, 80)] == [True, False]

    group.attrs.update(embodiment="ARIA_BIMANUAL")
    with pytest.raises(UserError, match=r"no left\.obs_aria_keypoints, so its keypoints are in Aria's order"):
        here(*command, tmp_path / "aria")
    for side in ("left", "right"):
        group.create_array(f"{side}.obs_aria_keypoints", data=np.zeros((128, 63)))
    group.create_array("obs_rgb_timestamps_ns", data=17 * 10**17 + (t + 3 * (t > 10)) * 10**9 // 30)
    assert here(*command, tmp_path / "aria")["frames_dropped_by_the_recorder"] == 3


def protobuf(name, **fields):
    kind, file = descriptor_pb2.FieldDescriptorProto, descriptor_pb2.FileDescriptorProto(name=name, syntax="proto3")
    declared = file.message_type.add(name=name)
    for number, (field, held) in enumerate(fields.items(), 1):
        label = kind.LABEL_REPEATED if held == "DOUBLE" else kind.LABEL_OPTIONAL
        declared.field.add(name=field, number=number, type=getattr(kind, f"TYPE_{held}"), label=label)
    return message_factory.GetMessages([file])[name]


@pytest.mark.parametrize("codec", ["h264", "h265"])
def test_abc_mcap_with_a_clock_for_each_topic(tmp_path, codec):
    """Two lifts sink 10 and 5 cm/s. Cameras run at 20 Hz, with brightness rising 60 a second; joints at 200 Hz.

    The joints' messages from 1.4 to 1.6 s are lost.
    """
    state, text = protobuf("State", position="DOUBLE", pose="DOUBLE"), protobuf("Text", data="STRING")
    picture, start = protobuf("Video", data="BYTES", format="STRING"), 1_743_701_335 * 10**9
    processor = av.CodecContext.create("libx264" if codec == "h264" else "libx265", "w")
    processor.width, processor.height, processor.pix_fmt, processor.time_base = (
        64,
        64,
        "yuv420p",
        fractions.Fraction(1, 20),
    )
    processor.options = {"tune": "zerolatency", "x265-params": "log-level=none"}
    shown = [av.VideoFrame.from_ndarray(np.full((64, 64, 3), 30 + 3 * i, np.uint8)) for i in range(60)]
    packets = [bytes(packet) for frame in (*shown, None) for packet in processor.encode(frame)]
    (folder := tmp_path / "data/train/lift/episode_1").mkdir(parents=True)
    with Writer(str(folder / "episode.mcap")) as log:
        log.write_message("/instruction", text(data="lower both"), start)
        for topic in ("/top-left-camera", "/left-wrist-camera", "/right-wrist-camera"):
            for i, packet in enumerate(packets):
                log.write_message(topic, picture(data=packet, format=codec), start + i * 50_000_000)
        for seconds in np.arange(0.5, 3.5, 0.005):
            for side, speed in {"left": 0.1, "right": 0.05}.items():
                when = start + round(seconds * 1e9)
                if not 1.402 < seconds < 1.598:
                    log.write_message(f"/{side}-arm-state", state(position=[0, speed * seconds]), when)
                log.write_message(f"/{side}-ee-action", state(position=[seconds < 2]), when)
    (tmp_path / "lift.urdf").write_text(URDF.replace('"hand"', '"grasp_site"'))
    strew_litter(tmp_path / "data")
    found = here(
        "data",
        "prepare",
        tmp_path / "data",
        "--spec",
        "abc",
        "--urdf",
        tmp_path / "lift.urdf",
        "--out",
        tmp_path / "set",
    )
    sample_at = Dataset(tmp_path / "set").train.sample_at
    assert words(sample_at(0, 0)) == "Left arm: move down 10 cm, open gripper. Right arm: move down 5 cm, open gripper"
    assert found["frames_dropped_by_the_recorder"] == 6
    later = sample_at(0, 36 - 6)  # at 1.7 s
    assert words(later).count("close gripper") == 2 and later.instruction == "lower both"
    np.testing.assert_allclose(list(map(grey, later.images)), [130] * 3, atol=4)


def test_a_mixture_fills_batches_by_share_whatever_the_sizes(lerobot, sft, tmp_path):
    lerobot[1]()
    text = f"extends = 'paper-robot-only'\n[sets]\nabc.path = '{sft}/data'\nabc.share = 30\n"
    text += "droid = { path = 'set', share = 10 }\nagibot = 0\ngalaxea = 0\nmolmoact2 = 0\nopen-x = 0\n"
    (tmp_path / "mix.toml").write_text(text)
    mixture = Mixture(tmp_path / "mix.toml")
    drawn = [Loader(mixture.train, 5)[i] for i in range(4 * len(mixture.sets["droid"].train))]
    for first in range(0, len(drawn) - 8, 8):
        assert collections.Counter(window.dataset for window in drawn[first : first + 8]) == {"abc": 6, "droid": 2}
    small = [(window.episode, window.frame) for window in drawn if window.dataset == "droid"]
    assert sorted(small) == [(window.episode, window.frame) for window in mixture.sets["droid"].train]
    assert [mixture.heldout[i].dataset for i in mixture.heldout.evenly_spaced(8)] == ["abc"] * 6 + ["droid"] * 2
    assert mixture.heldout.evenly_spaced(10**6) == list(range(len(mixture.heldout)))
