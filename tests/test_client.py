"""The control loop, on a real socket. Steps are counted and not timed: a test decides when each reply comes."""

import contextlib
import queue
import subprocess
import sys
import threading

import numpy as np
import pytest
from commands import TESTS
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from egolap import client as client_module
from egolap import wire
from egolap.client import Client, RefusedError

RATE = 12  # so a chunk is asked for every four steps, and blended over two


class Rig:
    """A robot with one joint and a gripper, which is where it was last sent, and a server that tests answer for."""

    def __init__(self, stack):
        self.requests, self.replies, self.weights, self.position = queue.Queue(), queue.Queue(), "first", 0.0
        server = stack.enter_context(serve(self._converse, "127.0.0.1", 0))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.client = stack.enter_context(Client(f"ws://127.0.0.1:{server.socket.getsockname()[1]}", timeout=5))
        stack.callback(self.replies.put, None)
        self._loop = self.client.drive("go", lambda: {"joint": np.array([self.position])})

    def _converse(self, link):
        with contextlib.suppress(ConnectionClosed):
            link.send(wire.pack({"weights": self.weights}))
            for message in link:
                self.requests.put(request := wire.decode(message))
                if (reply := self.replies.get()) is None:
                    return
                link.send(reply if isinstance(reply, str) else wire.pack(reply(request)))

    def answer(self, speed=1, offset=0, gripper=0, top_speed=1000, unreachable=False):
        """Answers the pending request with a steady motion from where the robot was, of `speed` in each step."""

        def reply(request):
            rows = request["joint"] + offset + speed * np.arange(1, RATE + 1)
            fields = {
                "names": ["joint", "grip"],
                "rate": RATE,
                "top_speeds": [top_speed, None],
                "miss_cm": 3,
                "miss_deg": 0,
            }
            return fields | {"actions": np.stack([rows, 0 * rows + gripper], axis=1), "unreachable": unreachable}

        self.replies.put(reply)

    def settle(self):
        """Waits until the client has the reply."""
        self.client._worker.submit(int).result(10)

    def steps(self, count):
        played = []
        for _ in range(count):
            self.action = next(self._loop)
            played.append(position := self.action["joint"])
            self.position = position
        return played


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(client_module.time, "sleep", lambda _: None)
    with contextlib.ExitStack() as stack:
        yield Rig(stack)


@pytest.mark.parametrize("delay", [1, 3, 7])
def test_a_late_chunk_joins_the_motion_where_it_has_got_to(rig, delay):
    rig.answer()
    played = rig.steps(4 + delay)
    rig.answer()
    rig.settle()
    assert played + rig.steps(4) == list(range(1, 9 + delay))
    rig.requests.get()
    second = rig.requests.get()
    assert (second["joint"], second["last_action"].tolist(), second["task"]) == (4, [4, 0], "go")


def test_a_change_of_plan_is_blended_and_kept_to_the_top_speed_but_a_gripper_switches(rig):
    rig.answer(top_speed=3 * RATE)
    rig.steps(5)
    rig.answer(offset=-2, gripper=1)
    rig.settle()
    assert rig.steps(1) == [5] and rig.action["grip"] == 1  # halfway from 6 to 4
    assert rig.steps(3) == [5, 6, 7]
    rig.answer(offset=100)
    rig.settle()
    assert rig.steps(3) == [10, 13, 16]


def test_a_silent_server_leaves_the_robot_still_and_its_late_chunk_is_not_skipped(rig):
    rig.answer()
    assert rig.steps(40)[10:] == [11] + [12] * 29
    rig.answer()  # asked at 4, and the robot has made eight steps since
    rig.settle()
    assert rig.steps(5) == [12.5, 14, 15, 16, 16]


def test_the_robot_holds_while_the_server_is_away_and_goes_on_only_with_the_same_checkpoint(rig, caplog):
    rig.answer()
    rig.steps(5)
    rig.replies.put(None)  # which closes the connection
    rig.settle()
    assert rig.steps(20) == [5] * 20 and caplog.text.count("holding still") == 1
    rig.answer(unreachable=True)
    rig.settle()
    assert rig.steps(3) == [5.5, 7, 8] and "out of reach, by 3.0 cm" in caplog.text

    rig.weights = "second"
    rig.replies.put(None)
    rig.settle()
    rig.steps(2)
    rig.settle()
    with pytest.raises(RefusedError, match="another checkpoint"):
        rig.steps(1)


def test_a_refusal_is_raised_with_its_reason(rig):
    rig.replies.put("every image is black")
    with pytest.raises(RefusedError, match="every image is black"):
        rig.steps(1)


def test_a_copy_of_the_file_needs_nothing_of_egolap(tmp_path):
    (tmp_path / "client.py").write_bytes((TESTS.parent / "egolap/client.py").read_bytes())
    program = "import sys, client; print({'egolap', 'jax', 'scipy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "set()\n"
