"""Runs an export through openpi's own policy, in openpi's environment: load.py EXPORT INPUTS.npz OUT.npy."""

import runpy
import sys
from unittest import mock

import numpy as np

for name in ("lerobot", "lerobot.common", "lerobot.common.datasets", "lerobot.common.datasets.lerobot_dataset"):
    sys.modules[name] = mock.Mock()  # only openpi's training uses it

runpy.run_path(__file__.replace("load.py", "make.py"))  # which shrinks openpi's sizes to those of the tiny model
export, inputs = sys.argv[1], np.load(sys.argv[2])
policy = runpy.run_path(f"{export}/openpi_config.py")["policy"](dtype="float32")
images = {name: inputs[name] for name in ("base", "left_wrist") if name in inputs}
observation = {"images": images, "state": inputs["state"], "prompt": str(inputs["prompt"])}
np.save(sys.argv[3], policy.infer(observation, noise=inputs["noise"])["actions"])
