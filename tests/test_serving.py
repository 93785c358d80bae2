import contextlib
import functools
import io
import json
import re
import signal
import subprocess
import urllib.request

import jax
import msgpack
import numpy as np
import pytest
from commands import egolap, finish, launch
from PIL import Image
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from egolap import wire
from egolap.checkpoints import manifest, store
from egolap.data import loader
from egolap.data.dataset import Dataset
from egolap.data.episode import CAMERAS
from egolap.data.mixture import Mixture
from egolap.errors import UserError
from egolap.language import grammar
from egolap.model import expert
from egolap.policy import Policy, Request, encode

TOKEN = "sesame"
CLIENT = """
import json, sys, numpy as np
from openpi_client.websocket_client_policy import WebsocketClientPolicy
client, given = WebsocketClientPolicy(sys.argv[1], api_key=sys.argv[2]), dict(np.load(sys.argv[3]))
request = {"prompt": str(given.pop("prompt")), "observation": given, "seed": np.int64(3)}
try:
    client.infer({"prompt": 7})
except RuntimeError as error:
    print(json.dumps([str(error), client.get_server_metadata(), client.infer(request)["actions"].tolist()]))
"""


@pytest.fixture(scope="module")
def seen(sft):
    window = Dataset(sft / "data").train[20]
    images = {name: np.asarray(Image.open(io.BytesIO(x))) for name, x in zip(CAMERAS, window.images, strict=True)}
    return Request(window.instruction, images, window.state, seed=3)


@pytest.fixture(scope="module")
def policy(sft):
    return Policy(sft)


@pytest.fixture(scope="module")
def address(sft):
    server = launch("serve", sft, "--port", 0, env={"EGOLAP_TOKEN": TOKEN})
    try:
        yield re.fullmatch(r"listening on (ws://127.0.0.1:\d+)\n", server.stderr.readline())[1]
    finally:
        server.send_signal(signal.SIGTERM)
        finish(server)


@contextlib.contextmanager
def client(address):
    with connect(address, additional_headers={"Authorization": f"Api-Key {TOKEN}"}, proxy=None) as opened:
        assert wire.decode(opened.recv())["action_horizon"] == 30
        yield opened


def ask(connection, message):
    connection.send(wire.pack(message) if isinstance(message, dict) else message)
    return reply if isinstance(reply := connection.recv(60), str) else wire.decode(reply)


def message(seen, **changes):
    observation = {f"{name}_0_rgb": image for name, image in seen.images.items()} | {"state": seen.state}
    return {"prompt": seen.instruction, "seed": seen.seed, "observation": observation | changes}


def test_the_policy_sees_what_training_saw_and_answers_in_physical_units(sft, policy, seen):
    dataset, found = Dataset(sft / "data"), manifest.find(sft)
    tensors, model, limits = store.load(found.folder / "weights"), found.card.model, dataset.info.statistics.actions
    views = loader.stack(
        [found.card.encoder(Mixture(sft / "data")).observation(dataset.train[20])], model.vision.image_size
    )
    noise = np.random.default_rng(3).standard_normal((1, 30, 14), np.float32)
    prefix = jax.jit(functools.partial(encode, model))(tensors, views)
    normalised = jax.jit(functools.partial(expert.integrate, model))(tensors, prefix, noise)[0]
    expected = [np.interp(x, [-1, 1], ends) for x, *ends in zip(normalised.T, limits.low, limits.high, strict=True)]
    chunk = policy.infer(seen.instruction, dict(reversed(seen.images.items())), seen.state, seed=3)
    np.testing.assert_allclose(chunk.T, expected, atol=1e-5)
    with pytest.raises(UserError, match="20 for two-arm"):
        policy.infer("", seen.images, seen.state[:10])


def test_arrays_are_packed_as_openpi_packs_them():
    golden = "81a16184c40b5f5f6e6461727261795f5fc3c40464617461c4020102c4056474797065a37c7531c40573686170659102"
    assert wire.pack({"a": np.array([1, 2], np.uint8)}).hex() == golden


def test_the_server_answers_as_the_policy_does_and_survives_bad_clients(address, policy, seen, sft):
    assert urllib.request.urlopen(address.replace("ws", "http") + "/healthz").read() == b"OK\n"
    with pytest.raises(InvalidStatus, match="401"), connect(address, proxy=None):
        pass
    with client(address) as good, client(address) as bad:
        array = {b"__ndarray__": True, b"data": b"12345678", b"shape": [1]}
        for wrong, reason in [
            ("text", "one binary msgpack map"),
            (b"\xc1", "one binary msgpack map"),
            (b"\x91" * 5000, "one binary msgpack map"),
            (msgpack.packb({"prompt": array | {b"dtype": "O"}}), "one binary msgpack map"),
            ({"observation": {}}, "prompt: Field required"),
            (message(seen, state="x"), "needs a state"),
            (message(seen, state=np.full(20, np.nan)), "finite numbers"),
            (message(seen, base_0_rgb=np.ones((3, 48, 48), np.uint8)), "(height, width, 3)"),
            (message(seen, base_0_rgb=np.full((48, 48, 3), 200.0)), "from 0 to 1"),
            (message(seen) | {"prompt": "é" * 5000}, "over 1024 tokens"),
            (message(seen) | {"embodiment": "crane"}, "choose from two-arm"),
        ]:
            assert reason in ask(bad, wrong)
        with pytest.raises(ConnectionClosedError, match="1009"):
            ask(bad, bytes(33 << 20))

        reply = ask(good, message(seen))
        np.testing.assert_array_equal(reply["actions"], policy.answer([seen])[0].actions)
        assert reply["reasoning"] is None and reply["policy_timing"]["infer_ms"] > 0
        without = seen._replace(images={"base": seen.images["base"], "right_wrist": seen.images["right_wrist"]})
        reply = ask(good, message(seen, left_wrist_0_rgb=np.zeros((224, 224, 3), np.uint8)))
        np.testing.assert_array_equal(reply["actions"], policy.answer([without])[0].actions)
        reply = ask(good, message(seen) | {"text": "reasoning"})
        assert "gripper" in reply["rationale"] and reply["server_timing"]["prev_total_ms"] > 0
        assert len(grammar.parse(ask(good, message(seen) | {"text": "action"})["language_action"], [True] * 2)) == 2
    assert "set EGOLAP_TOKEN" in egolap("serve", sft, "--host", "0.0.0.0", status=2).stderr


@pytest.mark.peers
def test_the_real_openpi_client(address, policy, seen, peer, tmp_path):
    np.savez(tmp_path / "seen.npz", prompt=seen.instruction, **message(seen)["observation"])
    command = [peer("openpi-client"), "-c", CLIENT, address, TOKEN, tmp_path / "seen.npz"]
    error, metadata, actions = json.loads(subprocess.check_output(command, timeout=100))
    assert "prompt: Input should be a valid string" in error and list(metadata["embodiments"]) == ["two-arm"]
    np.testing.assert_array_equal(actions, policy.answer([seen])[0].actions)
