"""A robot without a URDF, alone and in a mixture, from its recordings to its client."""

import itertools
import re
import signal

import numpy as np
import pytest
from arms import CAMERAS, NAMES, prepared, record, wave
from commands import finish, here, launch

from egolap.client import Client, RefusedError
from egolap.errors import UserError
from egolap.policy import Policy, Request


@pytest.fixture(scope="module")
def joints(tmp_path_factory):
    recording = record(tmp_path_factory.mktemp("joints") / "recording", phases=np.linspace(0, 0.2, 22))
    return prepared(recording, "frame=joint", urdf=False, out="joints")


def test_its_windows_are_offsets_of_the_joints(joints):
    sample, rows = joints.train.sample_at(1, 8), wave(0.2 / 21)
    np.testing.assert_allclose(np.degrees(sample.state[:5]), rows[8, :5], atol=1e-4)
    np.testing.assert_allclose(np.degrees(sample.actions[2::3, :5]), rows[9:19, :5] - rows[8, :5], atol=1e-4)
    assert (sample.grippers, (sample.actions[:, 5] >= 0.5).sum()) == ([True], 23)  # it closes at frame 15 + 1
    assert (joints.info.category, joints.info.frame) == ("one-arm-5-joints", "joint")


def test_what_needs_language_actions_says_so(joints, sft, tmp_path):
    with pytest.raises(UserError, match="pass --urdf FILE, or add frame=joint"):
        prepared(joints.folder.parent / "recording", urdf=False, out="other")
    with pytest.raises(UserError, match="set insulation=false"):
        here("pretrain", "smoke", "--data", joints.folder, "--out", tmp_path / "run")
    for command in (
        ["grpo", "smoke", "--init", sft, "--data", joints.folder],
        ["study", "smoke", "--data", joints.folder],
        ["codec", "fast", "smoke", "--data", joints.folder],
        ["annotate", joints.folder, "--model", "m", "--base-url", "http://127.0.0.1:1"],
    ):
        with pytest.raises(UserError, match=r"needs language actions, and .* is in joint space"):
            here(*command, "--out", tmp_path / "out")


@pytest.mark.slow
def test_it_trains_beside_an_arm_with_poses_and_the_client_drives_each(joints, tmp_path):
    root = joints.folder.parent
    prepared(root / "recording", out="poses")
    (root / "both.toml").write_text("[sets]\njoints = 1\nposes = 1")
    here("pretrain", "demo", "--data", root / "both.toml", "--out", tmp_path, "steps=150", "model.expert.size=7")
    found = here("eval", tmp_path, "--observations", 32)
    assert found["joint_error_deg"] < found["still_joint_error_deg"] and found["error_cm"] < found["still_error_cm"]
    assert found["greedy_cost"] > 0
    assert sum("standing still" in fact for fact in here("report", tmp_path)["findings"]) == 2

    policy, observation = Policy(tmp_path), {"observation.state": wave(0)[3]} | CAMERAS
    as_tensors = {key: value.transpose(2, 0, 1) / 255 + 1e-6 for key, value in CAMERAS.items()}
    with pytest.raises(UserError, match="name its embodiment: joints, poses"):
        policy.act(observation, "wave")
    with pytest.raises(UserError, match=r"lacks observation\.images\.wrist"):
        policy.act(dict(list(observation.items())[:2]), "wave")
    with pytest.raises(UserError, match="no language actions"):
        policy.answer([Request("wave", {"base": CAMERAS["observation.images.front"]}, np.zeros(6))], "action")
    with pytest.raises(UserError, match="has no workspace"):
        Policy(tmp_path, workspace=[0, 0, 0, 1, 1, 1])

    server = launch("serve", tmp_path, "--port", 0, env={"EGOLAP_TOKEN": "sesame"})
    try:
        address = next(found[0] for line in server.stderr if (found := re.search(r"ws://\S+", line)))
        for name in ("joints", "poses"):
            expected = policy.act(observation | as_tensors | {"task": "wave"}, rate=50, embodiment=name)
            with Client(address, "sesame", name) as client:
                played = list(itertools.islice(client.drive("wave", lambda: observation, rate=50), 5))
                with pytest.raises(RefusedError, match="has 3 values, but the spec needs 6"):
                    next(client.drive("wave", lambda: observation | {"observation.state": np.zeros(3)}))
            assert list(played[0]) == NAMES
            np.testing.assert_allclose([list(row.values()) for row in played], expected.actions[:5], atol=1e-4)
    finally:
        server.send_signal(signal.SIGTERM)
        finish(server)
