import contextlib
import functools
import io
import json
import re
import signal
import socket
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import msgpack
import numpy as np
import pytest
import simplejpeg
from commands import egolap, finish, launch, wait_for
from ours import encode
from PIL import Image
from websockets.exceptions import ConnectionClosedError, ConnectionClosedOK, InvalidStatus
from websockets.sync.client import connect

from egolap import control, files, wire
from egolap.checkpoints import manifest, store
from egolap.data.dataset import Dataset
from egolap.data.episode import CAMERAS
from egolap.data.mixture import Mixture
from egolap.errors import UserError
from egolap.language import grammar
from egolap.model import expert
from egolap.policy import Policy, Request
from egolap.serving import server as serving
from egolap.serving.clients import Clients
from egolap.serving.protocol import ClientOptions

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
        metadata = wire.decode(opened.recv())
        assert metadata["action_horizon"] == metadata["embodiments"]["two-arm"]["rows_per_second"] == 30
        yield opened


def ask(connection, message):
    connection.send(wire.pack(message) if isinstance(message, dict) else message)
    return reply if isinstance(reply := connection.recv(60), str) else wire.decode(reply)


def message(seen, **changes):
    observation = {f"{name}_0_rgb": image for name, image in seen.images.items()} | {"state": seen.state}
    return {"prompt": seen.instruction, "seed": seen.seed, "observation": observation | changes}


def test_the_policy_sees_what_training_saw_and_answers_in_physical_units(sft, policy, seen):
    dataset, found = Dataset(sft / "data"), manifest.find(sft)
    tensors, model, limits = (
        store.load(found.folder / "weights"),
        found.metadata.model,
        policy.robots["two-arm"].statistics.actions,
    )
    processor = found.metadata.processor(Mixture(sft / "data"))
    batch = processor.batch([processor.observation(dataset.train[20])])
    noise = np.random.default_rng(3).standard_normal((1, 30, 14), np.float32)
    prefix = jax.jit(functools.partial(encode, model))(tensors, batch)
    normalised = jax.jit(functools.partial(expert.integrate, model))(tensors, prefix, noise)[0]
    low, high = np.array(limits.low), np.array(limits.high)
    expected = low + (np.asarray(normalised) + 1) / 2 * (high - low)
    expected[:, 6::7] = expected[:, 6::7].clip(0, 1)
    chunk = policy.infer(seen.instruction, dict(reversed(seen.images.items())), seen.state, seed=3)
    np.testing.assert_allclose(chunk, expected, atol=1e-5)
    with pytest.raises(UserError, match="20 for two-arm"):
        policy.infer("go", seen.images, seen.state[:10])


def test_arrays_are_packed_as_openpi_packs_them():
    golden = "81a16184c40b5f5f6e6461727261795f5fc3c40464617461c4020102c4056474797065a37c7531c40573686170659102"
    assert wire.pack({"a": np.array([1, 2], np.uint8)}).hex() == golden


def test_the_server_answers_as_the_policy_does_and_survives_bad_clients(address, policy, seen, sft):
    assert urllib.request.urlopen(address.replace("ws", "http") + "/healthz").read() == b"OK\n"
    with pytest.raises(InvalidStatus, match="401"), connect(address, proxy=None):
        pass
    for password, admitted in ((TOKEN, True), ("wrong", False)):  # openpi's scripts take a host, and no key
        outcome = contextlib.nullcontext() if admitted else pytest.raises(InvalidStatus, match="401")
        with outcome, connect(address.replace("//", f"//robot:{password}@"), proxy=None) as opened:
            assert "embodiments" in wire.decode(opened.recv())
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
            (message(seen, base_0_rgb=Dataset(sft / "data").train[0].images[0]), "must be an array"),
            (message(seen) | {"prompt": "é" * 5000}, "over 1024 tokens"),
            (message(seen) | {"embodiment": "crane"}, "choose from two-arm"),
            (message(seen, state=seen.state * np.tile([1000] * 3 + [1] * 7, 2)), "give metres"),
            (message(seen) | {"prompt": " "}, "is blank"),
            (message(seen, left_wirst_0_rgb=seen.images["base"]), "left_wirst_0_rgb is no camera"),
            (message(seen) | {"observation/cam_high": np.ones((3, 48, 48), np.uint8)}, "cam_high is no camera"),
            (message(seen, image=seen.images["base"]), "second image for the base camera"),
            (message(seen) | {"frame_description": "head camera frame"}, "cannot be given in the head frame"),
        ]:
            assert reason in ask(bad, wrong)
        with pytest.raises(ConnectionClosedError, match="1009"):
            ask(bad, bytes(33 << 20))

        reply = ask(good, message(seen))
        np.testing.assert_array_equal(reply["actions"], policy.answer([seen])[0].actions)
        assert reply["reasoning"] is None and reply["policy_timing"]["infer_ms"] > 0
        without = replace(seen, images={"base": seen.images["base"], "right_wrist": seen.images["right_wrist"]})
        reply = ask(good, message(seen, left_wrist_0_rgb=np.zeros((224, 224, 3), np.uint8)))
        np.testing.assert_array_equal(reply["actions"], policy.answer([without])[0].actions)
        reply = ask(good, message(seen) | {"text": "reasoning"})
        assert "gripper" in reply["rationale"] and reply["server_timing"]["prev_total_ms"] > 0
        assert len(grammar.parse(ask(good, message(seen) | {"text": "action"})["language_action"], [True] * 2)) == 2
    assert "set EGOLAP_TOKEN" in egolap("serve", sft, "--host", "0.0.0.0", status=2).stderr


def with_metadata(source, folder, robot=None, **changes):
    """A copy of a checkpoint with other metadata."""
    found = manifest.find(source)
    robots = {name: each.model_copy(update=robot) for name, each in found.metadata.embodiments.items()}
    metadata = found.metadata.model_copy(update={"embodiments": robots} | changes)
    with files.new_folder(folder) as new:
        store.write_streamed(files.path(new), store.load(found.folder / manifest.WEIGHTS).items(), metadata)
    return folder


def test_a_policy_takes_pictures_in_their_usual_forms(policy, seen):
    def chunk(**images):
        return policy.infer(seen.instruction, images, seen.state.tolist(), seed=3)

    rgb = seen.images["base"]
    for form in (Image.fromarray(rgb), Image.fromarray(rgb).convert("RGBA"), (rgb + 0.5).clip(0, 255) / 255):
        np.testing.assert_array_equal(chunk(base=form), chunk(base=rgb))
    np.testing.assert_array_equal(chunk(base=rgb, left_wrist=None, right_wrist=0 * rgb), chunk(base=rgb))
    assert policy.answer([]) == policy.answer([], "action") == []


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"instruction": None}, "is no text"),
        ({"instruction": " | \n"}, "is blank"),
        ({"images": None}, "must map cameras"),
        ({"images": {"base": None}}, "at least one of"),
        ({"images": {"wrist": np.full((8, 8, 3), 99, np.uint8)}}, "nothing but, the robot's"),
        ({"images": {"base": b"photo"}}, "must be a JPEG file"),
        ({"images": {"base": simplejpeg.encode_jpeg(np.full((1, 8193, 3), 99, np.uint8))}}, "within 8192"),
        ({"images": {"base": "photo.png"}}, "base image must be an array"),
        ({"images": {"base": np.full((8, 8), 99, np.uint8)}}, "base image must be an array"),
        ({"images": {"base": np.full((8, 8, 3), 999, np.uint16)}}, "must hold uint8"),
        ({"images": {"base": np.full((8, 8, 3), np.nan)}}, "from 0 to 1"),
        ({"images": {"base": np.zeros((8, 8, 3), np.uint8)}}, "every image is black"),
        ({"images": {"base": np.full((8, 8, 3), 5, np.uint8), "left_wrist": np.zeros((8, 8, 3))}}, "is black"),
        ({"state": None}, "finite numbers"),
        ({"state": {"x": 1}}, "finite numbers"),
        ({"frame": "world"}, "one of base, tool, head"),
        ({"seed": -1}, "whole number"),
    ],
)
def test_bad_input_to_a_policy_gets_one_clear_line(policy, seen, change, reason):
    with pytest.raises(UserError, match=reason):
        policy.answer([seen, replace(seen, **change)])


@pytest.mark.parametrize(("trained", "asked"), [("base", "tool"), ("tool", "base"), ("head", "tool")])
def test_a_chunk_is_in_the_frame_that_its_answer_names(sft, seen, tmp_path, trained, asked):
    policy = Policy(with_metadata(sft, tmp_path / "model", {"frame": trained}))
    state = seen.state.copy()
    state[3:9] = [0, 1, 0, -1, 0, 0]  # the left tool points left
    own, other = (policy.answer([replace(seen, state=state, frame=frame)])[0] for frame in (None, asked))
    assert (own.frame, other.frame) == (trained, asked)
    tool, fixed = (own, other) if trained == "tool" else (other, own)
    np.testing.assert_allclose(fixed.actions[:, :3], tool.actions[:, [1, 0, 2]] * [-1, 1, 1], atol=1e-12)
    reached = [control.targets(state, each.actions, each.frame, 10) for each in (own, other)]
    np.testing.assert_allclose(*reached, atol=1e-6)
    with pytest.raises(UserError, match=f"text is in the {trained} frame only"):
        policy.answer([replace(seen, frame=asked)], "action")


def test_a_top_speed_is_kept_and_the_answer_says_so(sft, policy, seen):
    (free,), (slow,) = policy.answer([seen]), Policy(sft, top_speed=0.01).answer([seen])
    assert (free.limited, slow.limited) == (False, True)
    steps = np.diff(slow.actions.reshape(30, 2, 7)[..., :3], axis=0, prepend=0)
    assert 30 * np.linalg.norm(steps, axis=-1).max() == pytest.approx(0.01)
    np.testing.assert_array_equal(slow.actions[:, 3:7], free.actions[:, 3:7])
    for wrong in (0, -1, np.nan):
        with pytest.raises(UserError, match="must be above 0"):
            Policy(sft, top_turn_rate=wrong)


def test_an_expert_that_was_never_trained_gives_no_actions(sft, policy, seen, tmp_path):
    untrained = with_metadata(sft, tmp_path / "model", expert_trained=False)
    with pytest.raises(UserError, match="no action expert that was trained"):
        Policy(untrained)
    (answer,) = Policy(untrained, text_only=True).answer([seen], "action")
    assert not len(answer.actions) and answer.language_action == policy.answer([seen], "action")[0].language_action


def test_a_compilation_holds_up_no_other_request_and_prompts_have_three_lengths(policy, seen, monkeypatch):
    began, may_end, lengths = threading.Event(), threading.Event(), []

    def stuck(batch):
        lengths.append(batch.prompt.shape[1])
        if lengths[-1] > lengths[0]:
            began.set()
            may_end.wait(60)
        raise InterruptedError

    def request(words):
        with pytest.raises(InterruptedError):
            policy.answer([replace(seen, instruction="q " * words)])

    monkeypatch.setattr(policy, "_encode", stuck)
    request(1)
    with ThreadPoolExecutor() as pool:
        long = pool.submit(request, 100)
        assert began.wait(10)
        pool.submit(request, 2).result(timeout=10)
        assert not long.done()
        may_end.set()
    for words in range(1, 450, 7):
        request(words)
    assert sorted(set(lengths))[1:] == [256, 1024]


def silent_client(address):
    """A peer that shakes hands, and then neither reads nor writes."""
    link = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), timeout=10)
    headers = ["GET / HTTP/1.1", "Host: here", "Upgrade: websocket", "Connection: Upgrade", "Sec-WebSocket-Version: 13"]
    link.sendall("\r\n".join([*headers, f"Sec-WebSocket-Key: {'A' * 22}==", "", ""]).encode())
    assert link.recv(12) == b"HTTP/1.1 101"
    return link


def test_silence_costs_a_place_only_when_a_newcomer_needs_it(policy, seen, monkeypatch):
    monkeypatch.setattr(serving, "PING_SECONDS", 0.05)
    clients = Clients(places=2, silent_seconds=1.5)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        running = stack.enter_context(serving.listen(listener, serving.Handler(policy, "", clients, ClientOptions())))
        threading.Thread(target=running.serve_forever, daemon=True).start()
        address = f"ws://127.0.0.1:{listener.getsockname()[1]}"
        idle, silent = stack.enter_context(client(address)), stack.enter_context(silent_client(address))
        with pytest.raises(InvalidStatus, match="503"), client(address):
            pass
        time.sleep(2)  # forty pings
        silent.sendall(b"\x81\x80\0\0\0\0")  # an empty text frame, which gets a refusal
        wait_for(lambda: b"one binary msgpack map" in silent.recv(1 << 16), seconds=10)
        time.sleep(2)
        with client(address) as newcomer:
            assert ask(newcomer, message(seen))["limited"] is False
            assert "actions" in ask(idle, message(seen))  # which has answered pings
            wait_for(lambda: silent.recv(1 << 16) == b"", seconds=10)


def test_sigterm_waits_neither_for_silent_clients_nor_for_a_compilation(sft, seen):
    server = launch("serve", sft, "--port", 0, "--top-turn-rate", 1, "--rows", 10)
    with contextlib.ExitStack() as stack:
        stack.callback(server.kill)
        address = re.search(r"ws://\S+", server.stderr.readline())[0]
        for _ in range(8):
            stack.enter_context(silent_client(address))
        stack.enter_context(socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))))
        idle, compiling = stack.enter_context(client(address)), stack.enter_context(client(address))
        compiling.send(wire.pack(message(seen) | {"prompt": "q " * 300, "text": "reasoning"}))
        reply = ask(idle, message(seen))
        assert reply["limited"] is True and len(reply["actions"]) == 10
        start = time.monotonic()
        server.send_signal(signal.SIGTERM)
        finish(server)
        print("seconds to stop", time.monotonic() - start)
        assert time.monotonic() - start < 8
        with pytest.raises(ConnectionClosedOK, match="1001"):
            idle.recv(1)


@pytest.mark.peers
def test_the_real_openpi_client(address, policy, seen, peer, tmp_path):
    np.savez(tmp_path / "seen.npz", prompt=seen.instruction, **message(seen)["observation"])
    command = [peer("openpi-client"), "-c", CLIENT, address, TOKEN, tmp_path / "seen.npz"]
    error, metadata, actions = json.loads(subprocess.check_output(command, timeout=100))
    assert "prompt: Input should be a valid string" in error and list(metadata["embodiments"]) == ["two-arm"]
    np.testing.assert_array_equal(actions, policy.answer([seen])[0].actions)
