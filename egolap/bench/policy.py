"""`egolap bench policy`: a three-camera call in Python, and what serving adds to it."""

import os
import re
import subprocess
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from websockets.sync.client import connect

from egolap import wire
from egolap.bench import timing, workloads
from egolap.child import EGOLAP
from egolap.config.base import Settings
from egolap.data.episode import CAMERAS
from egolap.errors import JobError
from egolap.policy import Policy

CALLS = 20  # for each repeat
STATE = np.tile([0.0, 0, 0, 1, 0, 0, 0, 1, 0, 1], 2)


def measure(repeats: int, overrides: Iterable[str]) -> dict[str, Any]:
    """Times policy calls in this process, and through the server."""
    timing.options(Settings, overrides)
    workload = workloads.WORKLOADS["bench-small"]
    with timing.scratch() as scratch:
        workloads.make_checkpoint(workload, workloads.make_set(workload, 2, scratch / "set"), scratch / "start")
        calls = CALLS * repeats
        return latency(scratch / "start", workload.precision, calls) | _served(scratch / "start", calls)


def latency(checkpoint: Path, precision: str, calls: int) -> dict[str, float]:
    """Returns the median milliseconds of `Policy.infer`, on 224² and on 720p images."""
    policy, small, large = Policy(checkpoint, precision), _images(224, 224), _images(720, 1280)
    return {
        "policy_ms": 1000 * timing.seconds(lambda: policy.infer("pick it up", small, STATE), calls),
        "policy_720p_ms": 1000 * timing.seconds(lambda: policy.infer("pick it up", large, STATE), calls),
    }


def _images(height: int, width: int) -> dict[Any, np.ndarray]:
    return dict(
        zip(CAMERAS, np.random.default_rng(0).integers(256, size=(3, height, width, 3), dtype=np.uint8), strict=True)
    )


def _served(checkpoint: Path, calls: int) -> dict[str, float]:
    """Measures the client's round trip, with its packing, less the time that the server took to make its reply."""
    command = [*EGOLAP, "serve", str(checkpoint), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"EGOLAP_TOKEN": ""}) as server:
        try:
            matches = (re.search(r"ws://\S+", line) for line in server.stderr or ())
            address = next(filter(None, matches), None)
            if not address:
                raise JobError("the server did not start")
            with connect(address[0], compression=None, proxy=None) as client:
                client.recv()
                request = {"prompt": "pick it up", "observation": _images(224, 224) | {"state": STATE}}
                added = []
                for _ in range(calls):
                    start = time.perf_counter()
                    client.send(wire.pack(request))
                    reply = wire.decode(client.recv(decode=False))
                    added.append(1000 * (time.perf_counter() - start) - reply["policy_timing"]["infer_ms"])
        finally:
            server.terminate()
    return {"serving_adds_ms": float(np.median(added)), "serving_adds_ms_at_95%": float(np.percentile(added, 95))}
