"""Time shuffled samples from `LeRobotDataset`, each with its next second of actions. Prints one JSON line.

Needs its own environment, with `lerobot[dataset]` and FFmpeg's libraries, and a recording in the v3.0 layout.
"""

import argparse
import json
import time

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("root")
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--batches", type=int, default=20)
parser.add_argument("--tolerance", type=float, default=10, help="seconds by which timestamps may drift")
args = parser.parse_args()

fps = LeRobotDataset("local/recording", args.root).fps
future = {"action": [t / fps for t in range(fps)]}
dataset = LeRobotDataset("local/recording", args.root, delta_timestamps=future, tolerance_s=args.tolerance)
batches = iter(torch.utils.data.DataLoader(dataset, batch_size=32, shuffle=True, num_workers=args.workers))
next(batches)
start = time.perf_counter()
for _ in range(args.batches):
    next(batches)
print(json.dumps(vars(args) | {"samples_per_second": round(32 * args.batches / (time.perf_counter() - start), 1)}))
