"""`data inspect` without a spec, and `presets`."""

import json
import re
import tomllib
from urllib.parse import unquote

import numpy as np
import pytest
from arms import CAMERAS, NAMES, record, wave
from commands import egolap, here
from recording import write_columns, write_recording
from scipy.spatial.transform import Rotation

from egolap import hub
from egolap.cli.output import show_inspection
from egolap.data.dataset import Dataset
from egolap.data.spec import load_spec
from egolap.errors import UserError


def inspect(root, *arguments):
    """What it says, and the labels of the sheet's pictures."""
    sheet = root.parent / "sheet.html"
    found = here("data", "inspect", root, *arguments, "--out", sheet)
    return found, re.findall(r'<img alt="" src="data:image/jpeg[^>]*><span>(.*?)</span>', sheet.read_text())


def prepare_draft(root, found, *arguments):
    (root / "draft.toml").write_text(found["draft"])
    return here("data", "prepare", root, "--spec", root / "draft.toml", "--out", root.parent / "set", *arguments)


@pytest.mark.parametrize(
    ("robot_type", "preset"),
    [("so101_follower", "so101"), ("so_follower", "so101"), ("koch", None), (None, None), ("cr5", None)],
)
def test_it_names_the_right_robot_or_none_and_always_shows_pictures(tmp_path, robot_type, preset):
    """The camera is called as the CR5's is, and the columns as everyone's are."""
    episodes = [{"observation.state": wave(i), "action": wave(i), "observation.images.top": 99} for i in range(3)]
    names = dict.fromkeys(["observation.state", "action"], NAMES)
    root = write_columns(tmp_path / "in", episodes, names=names, robot_type=robot_type)
    found, labels = inspect(root)
    assert found["preset"] == preset and not found["problems"]
    assert {"base, now", "base, 1.0 s later", "frame 0", "frame 29"} <= set(labels)
    assert not [label for label in labels if "later" in label and "1.0 s" not in label]

    prepare_draft(root, found, *(["frame=joint"] if preset else []))
    sample = Dataset(tmp_path / "set").train.sample_at(1, 0)
    assert np.degrees(sample.state[:5]) == pytest.approx(wave(1)[0, :5]) and sample.grippers == [True]


def test_servo_ticks_are_drafted_as_ticks(tmp_path):
    found, _ = inspect(record(tmp_path / "in", lambda rows: 2048 + rows * 4096 / 360))
    prepare_draft(tmp_path / "in", found)
    assert np.degrees(Dataset(tmp_path / "set").train.sample_at(1, 0).state[:5]) == pytest.approx(wave(1)[0, :5])


def test_a_black_episode_or_an_unreadable_spec_leaves_the_other_pictures(tmp_path):
    episodes = [{"observation.state": wave(i), "action": wave(i)} | dict.fromkeys(CAMERAS, 99 * i) for i in range(3)]
    root = write_columns(tmp_path / "in", episodes)
    found, labels = inspect(root, "--spec", "so101")
    assert found["problems"] == ["episode 0 has only black cameras"] and "left_wrist, now" in labels
    found, labels = inspect(root, "--spec", "droid")
    assert "there is no column" in found["problems"][0] and len(labels) == 2 * 4


def test_missing_videos_and_lfs_pointers_are_named(tmp_path):
    write_recording(root := tmp_path / "in")
    for video in root.glob("videos/*"):
        video.unlink()
    found, _ = inspect(root)
    assert (found["episodes_with_all_files"], found["first_missing_file"]) == (0, [str(root / "videos/wrist0.mp4")])
    for file in root.glob("data/*"):
        file.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n")
    with pytest.raises(UserError, match=r"0\.parquet is a Git LFS pointer.*git lfs pull"):
        inspect(root)


def test_a_long_list_of_columns_says_that_it_is_cut(capsys):
    show_inspection({"columns": list(map(str, range(45)))}, as_json=False)
    assert capsys.readouterr().out.splitlines()[39:] == ["columns  39", "columns  and 5 more, which --json lists"]


def test_real_recordings_get_their_own_presets(recordings, tmp_path):
    found = here("data", "inspect", recordings / "egodex/add_remove_lid", "--out", tmp_path / "sheet.html")
    assert (found["preset"], found["draft"], found["problems"]) == ("egodex", 'extends = "egodex"\n', [])


def test_the_first_files_of_a_hub_dataset():
    cameras = [f"videos/{camera}/chunk-000/file-{i:03d}.mp4" for camera in ("top", "wrist") for i in range(9)]
    sizes = {"meta/info.json": 1, "data/chunk-000/file-000.parquet": 1 << 20} | dict.fromkeys(cameras, 1 << 29)
    assert hub._first_files(sizes) == ["meta/info.json", "data/chunk-000/file-000.parquet", cameras[0], cameras[9]]
    shards = {f"1.0/x-train.tfrecord-{i:05d}": 100 << 20 for i in range(9)}
    assert hub._first_files(shards | {"1.0/features.json": 1}) == ["1.0/features.json", *list(shards)[:2]]


@pytest.mark.slow
def test_only_the_beginning_of_a_hub_dataset_is_downloaded(tmp_path, local_server):
    root, commit, asked = record(tmp_path / "in", phases=range(20)), "a" * 40, set()
    (root / "data/chunk-000").mkdir()
    for index in range(20):
        (root / f"data/{index}.parquet").rename(root / f"data/chunk-000/{index:03d}.parquet")
    info = json.loads((root / "meta/info.json").read_text()) | {
        "data_path": "data/chunk-000/{episode_index:03d}.parquet"
    }
    (root / "meta/info.json").write_text(json.dumps(info))
    files = {str(file.relative_to(root)): file.read_bytes() for file in root.rglob("*") if file.is_file()}

    def answer(path):
        if "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": commit} for name, data in files.items()]
            return 200, {}, json.dumps(tree).encode()
        if "/resolve/" not in path:
            return (
                200,
                {},
                json.dumps({"id": "lab/wave", "sha": commit, "siblings": [{"rfilename": x} for x in files]}).encode(),
            )
        asked.add(name := unquote(path.partition("/resolve/")[2].partition("/")[2]))
        return 200, {"ETag": str(list(files).index(name)), "X-Repo-Commit": commit}, files[name]

    env = {
        "HF_ENDPOINT": local_server(answer),
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_ETAG_TIMEOUT": "9",
    }
    found = json.loads(egolap("data", "inspect", "lab/wave", "--json", env=env, cwd=tmp_path).stdout)
    assert sum(name.endswith("parquet") for name in asked) == 6 and found["episodes"] == 20
    assert not [problem for problem in found["problems"] if "missing" in problem]


@pytest.mark.parametrize(("grippers", "works"), [((-1, 1), True), ((1, 0), False)])
def test_the_libero_spec_reads_a_rotation_vector_and_refuses_a_rescaled_gripper(tmp_path, grippers, works):
    seconds = np.arange(40)[:, None] / 20
    pointing_down = Rotation.from_euler("z", 20 * seconds, degrees=True) * Rotation.from_euler("x", 180, degrees=True)
    state = np.hstack([[0, 0, 1] + seconds * [0.1, 0, 0], pointing_down.as_rotvec(), 0 * seconds, 0 * seconds])
    action = np.hstack([np.zeros((40, 6)), np.where(seconds < 0.5, *grippers)])
    episode = {
        "observation.state": state,
        "action": action,
        "observation.images.image": 99,
        "observation.images.image2": 99,
    }
    root = write_columns(tmp_path / "in", [episode] * 2, fps=20, robot_type="panda")
    found, _ = inspect(root)
    assert found["preset"] == "libero"
    if not works:
        with pytest.raises(UserError, match="gripper is always closed"):
            prepare_draft(root, found)
        return
    prepare_draft(root, found)
    sample = Dataset(tmp_path / "set").train[0]
    np.testing.assert_allclose(sample.actions[-1], [0.1, 0, 0, 0, 0, np.radians(20), 0], atol=1e-6)
    assert sample.grippers == [True]


def test_presets_are_listed_and_print_as_files_that_load(tmp_path):
    listed = here("presets")
    assert listed["spec"]["cr5"] == "Dobot CR5 with a two-finger gripper" and "paper" in listed["mixture"]
    assert "pretrain" in tomllib.loads(here("presets", "cr5")["toml"])
    for name in listed["spec"]:
        (tmp_path / "copy.toml").write_text(here("presets", "--spec", name)["toml"])
        assert load_spec(tmp_path / "copy.toml") == load_spec(name) and load_spec(name).recognise
    assert here("presets", "libero") == here("presets", "--spec", "libero")
    with pytest.raises(UserError, match=r"no spec is called 'smoke'; choose from abc"):
        here("presets", "--spec", "smoke")
