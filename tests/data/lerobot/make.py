"""Made the two v3.0 datasets beside this file, with lerobot 0.7.1.

In episode e the tool sinks e + 1 cm a frame and closes at frame 8. Frame t of `front` is grey 40 e + 2 t + 20. `wrist`
is noisier, so its video files fill up at other episodes.
"""

from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

NAMES = ["ee.x", "ee.y", "ee.z", "ee.wx", "ee.wy", "ee.wz", "ee.gripper_pos"]
CAMERAS = ("observation.images.front", "observation.images.wrist")

for kind, episodes in {"video": 5, "image": 2}.items():
    features = {
        name: {"dtype": kind, "shape": (64, 64, 3), "names": ["height", "width", "channels"]} for name in CAMERAS
    }
    features["observation.state"] = {"dtype": "float32", "shape": (7,), "names": NAMES}
    dataset = LeRobotDataset.create(
        f"local/{kind}",
        10,
        features,
        Path(__file__).parent / kind,
        use_videos=kind == "video",
        video_files_size_in_mb=0.008,
    )
    stripes = np.random.default_rng(0).integers(-15, 15, (64, 1, 1))
    for e in range(episodes):
        for t in range(12 + e):
            front = np.full((64, 64, 3), 40 * e + 2 * t + 20)
            wrist = (
                250 - front + np.roll(stripes, 5 * t) + np.roll(stripes, 3 * t).reshape(1, 64, 1) * (kind == "video")
            )
            state = np.float32([0.3, 0, 0.9 - (e + 1) * t / 100, np.pi, 0, 0, 100 * (t < 8)])
            images = dict(zip(CAMERAS, (front.astype(np.uint8), wrist.clip(0, 255).astype(np.uint8)), strict=True))
            dataset.add_frame(images | {"observation.state": state, "task": ["опусти", "lower it"][e % 2]})
        dataset.save_episode()
    dataset.finalize()
