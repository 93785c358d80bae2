"""Messages as openpi's and LAP's own robot scripts send them."""

import shutil

import numpy as np
import pytest
from commands import TESTS, here
from test_imported import write_statistics, write_tokenizer

from egolap import wire
from egolap.errors import UserError
from egolap.policy import Policy
from egolap.serving import protocol

IMAGE = np.full((224, 224, 3), 99, np.uint8)
DROID = {
    "observation/exterior_image_1_left": IMAGE,
    "observation/wrist_image_left": IMAGE,
    "observation/joint_position": np.zeros(7),
    "observation/gripper_position": np.zeros(1),
    "prompt": "go",
}
LIBERO = {
    "observation/image": IMAGE,
    "observation/wrist_image": IMAGE,
    "observation/state": np.zeros(8),
    "prompt": "go",
}
POSE = np.array([0.3, 0, 0.2, 1, 0, 0, 0, -1, 0, 1])
LAP = {
    "observation": {"base_0_rgb": IMAGE, "state": POSE, "cartesian_position": POSE[:9], "euler": np.zeros(3)},
    "prompt": "go",
}
ALOHA = {
    "state": np.array([0.1, -0.9, 1.1, 0.2, -0.3, 0.4, 0.25, -0.1, -0.8, 1.2, -0.2, 0.3, -0.4, 0.9]),
    "images": {f"cam_{name}": IMAGE.transpose(2, 0, 1) for name in ("high", "low", "left_wrist", "right_wrist")},
}
# What openpi's own transforms (commit 215abfb) make of that state, and of a model's row that is 0.25 throughout.
ALOHA_STATE = [0.1, 0.9, -1.1, 0.2, -0.3, 0.4, -0.51308, -0.1, 0.8, -1.2, -0.2, 0.3, -0.4, 0.50164]
ALOHA_ROW = [0.35, -1.15, 0.85, 0.45, -0.05, 0.65, 0.67173, 0.15, -1.05, 0.95, 0.05, 0.55, -0.15, 0.67173]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Imports a release with these robots' sizes. Its model always says 0.25."""

    def load(like, **robots):
        folder = tmp_path_factory.mktemp(like)
        shutil.copytree(TESTS / "data/openpi/params", folder / "source/params")
        for name, sizes in robots.items():
            write_statistics(folder / "source/assets" / name, *({"q01": [-1] * n, "q99": [1] * n} for n in sizes))
        write_tokenizer(folder / "source/tokenizer.json")
        here("import", folder / "source", "--like", like, "--out", folder / "model")
        with pytest.MonkeyPatch.context() as patch:  # the tiny model has seven columns, and the released ones 32
            patch.setattr("egolap.checkpoints.manifest.Embodiment.action_size", 7)
            policy = Policy(folder / "model")
        policy.requests, process = [], policy._io.process
        policy._io.process = lambda request, mode: policy.requests.append(request) or process(request, mode)
        policy._encode = lambda batch: None
        policy._sample_actions = lambda _, noise: np.full((*noise.shape[:2], 32), 0.25)
        return policy

    return load


def ask(policy, message, **options):
    return wire.decode(wire.pack(protocol.reply(policy, wire.pack(message), protocol.ClientOptions(**options))))


def test_the_base_model_serves_aloha_and_droid_by_their_own_statistics(load):
    policy = load("pi05_base", franka=(8, 8), droid=(8, 8), arx=(14, 14), trossen=(14, 14))
    reply = ask(policy, ALOHA, prompt="fold the towel")
    (request,) = policy.requests
    assert (request.embodiment, request.instruction, len(request.images)) == ("trossen", "fold the towel", 3)
    np.testing.assert_allclose(request.state, ALOHA_STATE, atol=1e-5)
    np.testing.assert_allclose(reply["actions"], [ALOHA_ROW] * 50, atol=1e-5)
    assert [key for key, value in reply.items() if isinstance(value, np.ndarray)] == [
        "actions"
    ]  # its broker slices each
    assert protocol.metadata(policy)["reset_pose"] == [0, -1.5, 1.5, 0, 0, 0]
    with pytest.raises(UserError, match="with --prompt"):
        ask(policy, ALOHA)
    assert ask(policy, DROID, rows=10)["actions"].shape == (10, 8) and policy.requests[-1].embodiment == "droid"


@pytest.mark.parametrize(
    ("like", "robots", "own", "shape"),
    [
        ("pi05_droid", {"droid": (8, 8)}, DROID, (15, 8)),
        ("pi05_libero", {"libero": (8, 7)}, LIBERO, (10, 7)),
        ("LAP-3B", {"combined": (10, 7)}, LAP, (16, 7)),
    ],
)
def test_a_release_serves_its_own_client_and_refuses_the_others(load, like, robots, own, shape):
    policy = load(like, **robots)
    assert ask(policy, own)["actions"].shape == shape
    for other in (each for each in (DROID, LIBERO, LAP, ALOHA) if each is not own):
        with pytest.raises(UserError, match="would move the robot wrongly"):
            ask(policy, other, prompt="go")


def test_a_model_that_egolap_trained_refuses_them_all(sft):
    policy = Policy(sft)
    two_arms = {"prompt": "go", "observation": LAP["observation"] | {"state": np.tile(POSE, 2)}}
    for message in (DROID, LIBERO, two_arms, ALOHA):
        with pytest.raises(UserError, match=r"would move the robot wrongly; .* or use egolap\.client"):
            ask(policy, message, prompt="go")
