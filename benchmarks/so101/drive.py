"""Drives the simulated SO-101 in real time, through `egolap serve` and the client, with and without added delay.

python benchmarks/so101/drive.py so101_new_calib.xml --server ws://127.0.0.1:8000
"""

import argparse
import contextlib
import functools
import itertools
import json
import logging
import multiprocessing
import runpy
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from arm import FPS, MAX_STEPS, TASK, SimulatedSO101
from websockets.exceptions import ConnectionClosed
from websockets.sync import client, server

from egolap.client import Client
from egolap.evaluation import success

observe = runpy.run_path(str(Path(__file__).parents[2] / "examples/lerobot_robot.py"))["observe"]


@contextlib.contextmanager
def delayed(address: str, seconds: float) -> Iterator[str]:
    """Relays a server's messages, holding each back for half of `seconds`. It gives the relay's address."""

    def relay(robot: server.ServerConnection) -> None:
        with client.connect(address, proxy=None) as policy, contextlib.suppress(ConnectionClosed):
            robot.send(policy.recv())
            for request in robot:
                time.sleep(seconds / 2)
                policy.send(request)
                reply = policy.recv()
                time.sleep(seconds / 2)
                robot.send(reply)

    with server.serve(relay, "127.0.0.1", 0, compression=None) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{running.socket.getsockname()[1]}"


def run_episode(arguments: argparse.Namespace, delay_ms: float, seed: int) -> dict:
    """Runs one layout. `waits` holds how many of the robot's steps each answer took."""
    logging.getLogger("egolap.client").setLevel(logging.ERROR)
    robot = SimulatedSO101(arguments.mjcf, arguments.servo_gain)
    robot.reset(seed)
    steps, asked_at, waits, unreachable = 0, [], [], []

    def look() -> dict:
        asked_at.append(steps)
        return observe(robot)

    with delayed(arguments.server, delay_ms / 1000) as address, Client(address) as policy:
        reply = None
        for action in itertools.islice(policy.drive(TASK, look), MAX_STEPS):
            if policy.reply is not reply:
                reply = policy.reply
                waits.append(steps - asked_at[len(waits)])
                unreachable.append(reply["unreachable"])
            robot.send_action(action)
            steps += 1
            if robot.succeeded:
                break
    outcome = {"task": "pick", "seed": seed, "success": robot.succeeded, "progress": float(robot.succeeded)}
    return outcome | {"steps": steps, "waits": waits[1:], "unreachable": unreachable}


def summarise(episodes: list[dict], baseline: list[dict] | None) -> dict:
    """Gives success with its interval, and the paired difference from `baseline`."""
    row = success.summarise(episodes, baseline)[-1]
    figures = {key: value for key, value in row.items() if key.startswith(("episodes", "success", "difference"))}
    return figures | {
        "seconds_to_succeed": np.mean([each["steps"] for each in episodes if each["success"]] or [0]) / FPS,
        "answer_ms": 1000 / FPS * np.mean([wait for each in episodes for wait in each["waits"]]),
        "unreachable": np.mean([flag for each in episodes for flag in each["unreachable"]]),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mjcf", type=Path)
    parser.add_argument("--server", default="ws://127.0.0.1:8000")
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=1_000_000, help="recordings have the seeds from 0")
    parser.add_argument("--delays-ms", type=float, nargs="+", default=[0, 150], help="the first is the baseline")
    parser.add_argument("--robots", type=int, default=6, help="that run at once")
    parser.add_argument("--servo-gain", type=float)
    arguments = parser.parse_args()
    seeds, first = range(arguments.first_seed, arguments.first_seed + arguments.episodes), None
    with multiprocessing.Pool(arguments.robots) as pool:
        for delay_ms in arguments.delays_ms:
            episodes = pool.map(functools.partial(run_episode, arguments, delay_ms), seeds, chunksize=1)
            print(json.dumps({"added_delay_ms": delay_ms} | summarise(episodes, first)), flush=True)
            first = first or episodes
