"""Draws the README's strip, from the run that `egolap demo` adapted: python docs/before_after.py egolap-demo/rl"""

import sys
from pathlib import Path

import mujoco
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.spatial.transform import Rotation

from egolap import Policy, control
from egolap.config.closed_loop import FIRST_SEEDS
from egolap.sim import camera
from egolap.sim.scene import FPS, HEAD_MOCAP
from egolap.sim.tabletop import Tabletop

MOMENTS, SIDE, MARGIN, GAP = 5, 176, 84, 4


def film(checkpoint: Path) -> list[np.ndarray]:
    """Runs the first layout of the demo's evaluation, and watches it from in front of the block."""
    env, policy = Tabletop("pick-block", look="slate"), Policy(checkpoint)
    seen, _ = env.reset(seed=FIRST_SEEDS["eval"])
    viewpoint, frames = env.things[0, :3] + [0.24, 0, 0.24], []
    while True:
        chunk = policy.infer(seen["instruction"], seen["images"], seen["state"])
        for target in control.targets(seen["state"], chunk, "base", FPS)[:3]:
            view = mujoco.MjData(env._model)
            view.qpos[:], view.mocap_pos[HEAD_MOCAP] = env._data.qpos, viewpoint
            view.mocap_quat[HEAD_MOCAP] = Rotation.from_euler("xyz", [0, 0.55, np.pi]).as_quat(scalar_first=True)
            mujoco.mj_forward(env._model, view)
            frames.append(camera.render(env._model, view, "base", SIDE).image)
            seen, _, success, out_of_time, _ = env.step(target)
            if success or out_of_time:
                return frames


run = Path(sys.argv[1])
strip = Image.new("RGB", (MARGIN + MOMENTS * (SIDE + GAP), 2 * SIDE + GAP), "white")
draw = ImageDraw.Draw(strip)
for row, (name, frames) in enumerate({"Before": film(run / "start"), "After": film(run)}.items()):
    top = row * (SIDE + GAP)
    draw.text((4, top + SIDE // 2), name, "black", ImageFont.load_default(22), "lm")
    for column, index in enumerate(np.linspace(0, len(frames) - 1, MOMENTS).astype(int)):
        left = MARGIN + column * (SIDE + GAP)
        strip.paste(Image.fromarray(frames[index]), (left, top))
        draw.text((left + 6, top + SIDE - 6), f"{index / FPS:.1f} s", "white", ImageFont.load_default(14), "ls")
strip.save(Path(__file__).with_name("before-after.png"), optimize=True)
