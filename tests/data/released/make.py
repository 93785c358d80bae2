"""Makes a release's archive of stored work: python make.py, with that release installed.

The archive holds a set, a finished pre-training run, a killed run of each command, and what that release made of them.
It is never made again.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from egolap.data.episode import Episode
from egolap.data.prepare import write_set
from egolap.data.spec import Layout
from egolap.policy import Policy
from egolap.runs.records import read_rollouts

TINY = """
model.vision.image_size=16 model.vision.width=8 model.vision.mlp_width=8 model.trunk.layers=1 model.trunk.width=16
model.trunk.mlp_width=16 model.trunk.head_size=8 model.expert.width=8 model.expert.mlp_width=8
"""
COMMANDS = {
    "sft": f"pretrain smoke --data set steps=200 checkpoint.every=100 checkpoint.keep=1 validation.every=0 {TINY}",
    "rl": "grpo smoke --init sft --data set steps=40 checkpoint.every=20 fleet.actors=0 fleet.staleness=1 "
    "update.minibatches=2 optimizer.decay_steps=80",
}
FRAMES = 16


def read(index):
    rng = np.random.default_rng(index)
    return Episode(
        index=index,
        fps=10,
        positions_m=np.array([0.3, 0, 0.2]) + rng.normal(0, 0.01, (FRAMES, 1, 3)).cumsum(0),
        rotations=Rotation.from_rotvec(rng.normal(0, 0.02, (FRAMES, 3)).cumsum(0)).as_matrix()[:, None],
        grippers=1.0 * (np.arange(FRAMES) < 9)[:, None],
        images={"base": [np.full((16, 16, 3), 40 + 10 * t, np.uint8) for t in range(FRAMES)]},
        instructions=["push the block"] * FRAMES,
    )


def launch(*words):
    return subprocess.Popen([sys.executable, "-P", "-m", "egolap", *words], stdout=subprocess.PIPE)


def main():
    archive = Path(__file__).absolute().with_name(f"{version('egolap')}.tar.xz")
    os.chdir(tempfile.mkdtemp(dir="/tmp", prefix="project-"))
    write_set("walk", range(7), read, Layout(frame="base", holdout_every=3), "set")
    expected = {"commands": {name: command.split() for name, command in COMMANDS.items()}}
    for name, command in expected["commands"].items():
        launch(*command, "--out", name).wait()
        job = launch(*command, "--out", f"{name}-killed")
        while not any(Path(f"{name}-killed").glob("checkpoints/*/checkpoint.json")):
            time.sleep(0.001)
        job.kill()
        job.wait()
    request = {"base": np.full((16, 16, 3), 90, np.uint8)}, np.array([0.3, 0, 0.2, 1, 0, 0, 0, 1, 0, 1])
    expected["actions"] = Policy("sft").infer("push the block", *request, seed=0).tolist()
    expected["eval"] = json.loads(launch("eval", "sft", "--json").communicate()[0])
    expected["rl_rows"] = list(map(json.loads, Path("rl/metrics.jsonl").read_text().splitlines()))
    expected["rl_windows"] = read_rollouts("rl", columns=["episode", "frame"]).to_pylist()[::8]
    Path("expected.json").write_text(json.dumps(expected))
    with tarfile.open(archive, "w:xz") as tar:
        for name in ("set", "sft", "sft-killed", "rl-killed", "expected.json"):
            tar.add(name)


if __name__ == "__main__":
    main()
