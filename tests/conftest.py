import contextlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import filelock
import pytest
from hypothesis import settings
from jaxtyping import install_import_hook

from egolap import process

os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # the models are tiny, and compiling takes the time
os.environ["OMP_NUM_THREADS"] = "1"  # torch's threads would spin, waiting for a core that another test has
process.tune()
os.environ["JAX_PLATFORMS"] = "cpu"
install_import_hook(["egolap.model", "egolap.learner", "egolap.language"], "beartype.beartype")  # checks array shapes
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("quick")

from commands import egolap  # noqa: E402


@pytest.fixture(scope="session")
def once(tmp_path_factory, worker_id):
    """Runs a training command once for all test processes, and gives its folder."""
    root = tmp_path_factory.getbasetemp()
    root = root if worker_id == "master" else root.parent

    def make(name, *arguments):
        with filelock.FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                egolap(*arguments, "--out", root / name)
                (root / f"{name}.done").touch()
        return root / name

    return make


@pytest.fixture(scope="session")
def sft(once):
    return once("sft", "pretrain", "smoke")


@pytest.fixture(scope="session")
def grpo(sft):
    """The arguments of a small GRPO job."""
    return ["grpo", "smoke", "--init", sft, "--data", sft / "data", "steps=6", "checkpoint.keep=9"]


@pytest.fixture(scope="session")
def unbroken(once, grpo):
    """That job in one process, at some staleness."""
    return lambda staleness=0: once(f"rl{staleness}", *grpo, "fleet.actors=0", f"fleet.staleness={staleness}")


@pytest.fixture(scope="session")
def recordings():
    if not os.environ.get("EGOLAP_TEST_DATA"):
        pytest.skip("real recordings are not shipped; set EGOLAP_TEST_DATA to a folder that holds them")
    return Path(os.environ["EGOLAP_TEST_DATA"])


@pytest.fixture(scope="session")
def peer():
    """The interpreter of another project's environment."""

    def find(name):
        if not (python := Path(os.environ.get("EGOLAP_PEERS", "-"), name, "bin/python")).exists():
            pytest.skip(f"set EGOLAP_PEERS to a folder with a virtual environment named {name}, as .ci/run does")
        return python

    return find


@pytest.fixture(scope="module")
def visit():
    from browser import visitor

    with visitor() as open_page:
        yield open_page


@pytest.fixture
def local_server():
    """Serves `answer(path)`, which is a status, headers and a body, and gives the address."""
    with contextlib.ExitStack() as stack:

        def start(answer):
            class Handler(BaseHTTPRequestHandler):
                def do_GET(self):
                    status, headers, body = answer(self.path)
                    self.send_response(status)
                    for header in (headers | {"Content-Length": len(body)}).items():
                        self.send_header(*header)
                    self.end_headers()
                    self.wfile.write(body if self.command == "GET" else b"")

                def log_message(self, *_):
                    pass

                do_HEAD = do_GET

            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever, daemon=True).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}"

        yield start
