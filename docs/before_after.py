"""Draws the README's strip from the videos of `egolap demo`: python docs/before_after.py DEMO/rl"""

import sys
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from egolap import files
from egolap.runs import sim_results

MOMENTS, SIDE, MARGIN, GAP = 5, 160, 90, 4

results = [each for each in sim_results.read_all(files.path(sys.argv[1])) if each.purpose == "eval"]
strip = Image.new("RGB", (MARGIN + MOMENTS * (SIDE + GAP), 2 * SIDE + GAP), "white")
draw = ImageDraw.Draw(strip)
for row, (name, result) in enumerate({"Before": results[0], "After": results[-1]}.items()):
    episode = next(each for each in result.episodes if each["video"])
    with av.open(str(result.folder / Path(episode["video"]).name)) as video:
        frames = [frame.to_image() for frame in video.decode()]
    top = row * (SIDE + GAP)
    draw.text((4, top + SIDE // 2), f"{name}\n{result.success:.0%}", "black", ImageFont.load_default(22), "lm")
    for column, index in enumerate(np.linspace(0, len(frames) - 1, MOMENTS).astype(int)):
        strip.paste(frames[index], (MARGIN + column * (SIDE + GAP), top))
strip.save(Path(__file__).with_name("before-after.png"), optimize=True)
