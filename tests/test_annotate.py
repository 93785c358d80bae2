"""The real client library, against a local endpoint that misbehaves on request."""

import json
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
        reply = {"choices": [{"message": {"content": content}}]}
        body = json.dumps({"error": self.headers["Authorization"]} if isinstance(fault, int) else reply).encode()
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
