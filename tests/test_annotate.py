"""The real client library, against a local endpoint that misbehaves on request."""

import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jsonschema
import numpy as np
import pytest
from commands import here, snapshot
from recording import write_recording

from egolap.annotation.anchors import anchors
from egolap.data.dataset import Dataset
from egolap.errors import JobError, UserError

KEY = "sk-very-secret"


class Endpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            fault = server.faults.pop(0) if server.faults else None
            server.requests.append((self.headers["Authorization"], request))
            server.busy.append(server.busy[-1] + 1)
        time.sleep(0.02)
        command = request["messages"][1]["content"][-1]["text"].rpartition("Command: ")[2]
        answer = {"seen": "grey", "rationale": f"so {command}"}
        if "y_min" in request["messages"][0]["content"]:
            box = [0, 0, 2000, 10] if fault == "outside" else [1000, 250, 0, 500]
            answer = {"subtask": command.split(", ")[-1], "objects": [{"name": "cup", "box": box}]}
        content = "Sure!" if fault == "prose" else json.dumps(answer)
        room = request.get("max_tokens") or request["max_completion_tokens"]
        cut = room < server.thinking
        choice = {"message": {"content": content[:9] if cut else content}, "finish_reason": "length" if cut else "stop"}
        error = self.headers["Authorization"]
        if room > server.context:
            fault, error = 400, {"message": "too long", "param": "max_tokens"}
        if refused := sorted(server.unsupported & request.keys()):
            fault, error = 400, {"message": "no", "param": refused[0], "code": "unsupported_parameter"}
        body = json.dumps({"error": error} if isinstance(fault, int) else {"choices": [choice]}).encode()
        with server.lock:
            server.busy.append(server.busy[-1] - 1)
        self.send_response(fault if isinstance(fault, int) else 200)
        for header in {"Content-Type": "application/json", "Content-Length": len(body), "Retry-After-Ms": 1}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        server.lock, server.faults, server.requests, server.busy = threading.Lock(), [], [], [0]
        server.thinking, server.context, server.unsupported = 0, 1e9, set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def annotate(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    here(*write_recording(tmp_path / "recording"), "--out", tmp_path / "set")
    url = f"http://127.0.0.1:{server.server_port}/v1"
    return lambda *more: here(
        "annotate", tmp_path / "set", "--out", tmp_path / "out", "--model", "m", "--base-url", url, *more
    )


def test_anchors_come_each_stride_and_early_at_a_grasp_or_turn():
    t, states = np.arange(40), np.zeros((40, 10))
    states[:, 0], states[:, 1] = np.minimum(t, 26) / 100, np.maximum(t - 26, 0) / 100
    states[:, 9] = (t < 14) & (t != 5)  # a flicker at 5, and a grasp at 14
    assert anchors(states, 10) == [0, 10, 14, 24, 27, 37]


def test_labels_reach_a_copy_despite_faults_with_bounded_concurrency(annotate, server, tmp_path):
    before = snapshot(tmp_path / "set")
    server.faults = [429, 500, "prose"]
    assert annotate("concurrency=2")["labelled"] == 6  # frames 0, 10 and 15 of two episodes
    assert max(server.busy) == 2
    assert not any(KEY in authorization for authorization, _ in server.requests)
    assert server.requests[0][1]["messages"][1]["content"][0]["image_url"]["url"].startswith(
        "data:image/jpeg;base64,/9j/"
    )
    labelled = Dataset(tmp_path / "out")
    labelled.verify()
    assert labelled.info.rationale_source == "model-labelled by m"
    motion = "so move down 10 cm, rotate counterclockwise 20 degrees"
    assert [labelled.train[frame].rationale for frame in (0, 9, 10)] == [
        f"{motion}, {x} gripper" for x in ("open", "open", "close")
    ]
    assert not any(window.rationale for window in labelled.heldout)
    assert snapshot(tmp_path / "set") == before


def test_boxes_and_subtasks_come_at_every_other_anchor(annotate, server, tmp_path):
    server.faults = ["outside"]
    assert annotate("labels=grounding", "concurrency=1")["labelled"] == 4 and len(server.requests) == 5
    labelled = Dataset(tmp_path / "out")
    assert [labelled.train[frame].subtask for frame in (0, 14, 15)] == ["open gripper"] * 2 + ["close gripper"]
    assert labelled.train[3].boxes == "cup<loc0256><loc0256><loc0768><loc0512>"  # the image is twice as wide as high
    assert not labelled.train[3].rationale and "model-labelled by m" in labelled.info.notes[-1]
    # What would be refused, the endpoint is told not to write.
    schema = jsonschema.Draft202012Validator(server.requests[0][1]["response_format"]["json_schema"]["schema"])
    boxes = [[0, 0, 1000, 10], [0, 0, 1001, 10], [-1, 0, 5, 5], [0, 0, 5], [0, 0, 5, 5, 5]]
    allowed = [schema.is_valid({"subtask": "go", "objects": [{"name": "cup", "box": box}]}) for box in boxes]
    assert allowed == [True, False, False, False, False]


def test_a_resume_pays_for_nothing_twice_and_the_key_is_never_shown(annotate, server, tmp_path):
    settings = ["--key-variable", "OPENAI_API_KEY", "concurrency=1", "retries=0"]
    server.faults = [None] * 4 + [401] * 2
    with pytest.raises(UserError, match="401") as failure:
        annotate(*settings)
    assert not (tmp_path / "out").exists()
    server.faults, server.requests = [], []
    assert annotate(*settings)["labelled"] == 6
    assert [authorization for authorization, _ in server.requests] == [f"Bearer {KEY}"] * 2
    assert KEY not in str(failure.value) and not any(KEY.encode() in content for content in snapshot(tmp_path).values())


def test_a_model_that_never_gives_json_is_an_error(annotate, server):
    server.faults = ["prose"] * 100
    with pytest.raises(JobError, match="without the JSON"):
        annotate()


def test_a_reply_that_thinking_cut_off_is_asked_again_with_room_that_later_ones_keep(annotate, server):
    server.thinking = 3000
    result = annotate("concurrency=1", "reasoning_effort=low")
    assert (result["labelled"], result["unusable"]) == (6, 0)
    sent = [
        (request["max_tokens"], request["temperature"], request["reasoning_effort"]) for _, request in server.requests
    ]
    assert sent == [(2048, 0, "low")] + [(8192, 0, "low")] * 6


def test_a_cut_reply_beyond_the_models_context_is_unusable_and_no_mistake_of_the_users(annotate, server):
    server.thinking, server.context = 3000, 4096
    with pytest.raises(JobError, match="raise max_tokens"):
        annotate()
    assert annotate("max_tokens=4096")["labelled"] == 6


def test_a_blank_anchor_is_asked_again_only_with_other_room(annotate, server, tmp_path):
    server.faults = ["prose"] * 3
    for settings, requests, unusable in [([], 8, 1), ([], 0, 1), (["max_tokens=4096"], 1, 0)]:
        server.requests = []
        assert annotate("concurrency=1", *settings)["unusable"] == unusable
        assert len(server.requests) == requests
        shutil.rmtree(tmp_path / "out")


def test_a_rate_limit_that_outlasts_the_retries_is_waited_out_but_not_for_ever(annotate, server):
    server.faults = [429] * 1000
    with pytest.raises(JobError, match=r"429.*to resume"):
        annotate("concurrency=1", "retries=1", "quota_seconds=0.2")
    server.faults = [429] * 7
    assert annotate("concurrency=1", "retries=1", "quota_seconds=5")["labelled"] == 6


def test_a_reasoning_model_gets_the_parameters_that_it_takes(annotate, server):
    server.unsupported = {"max_tokens", "temperature"}
    assert annotate("concurrency=1")["labelled"] == 6 and len(server.requests) == 8
    assert server.requests[-1][1].keys() == {"model", "messages", "response_format", "max_completion_tokens"}
