"""Demonstrations as a training set, by the robot or by hands under a moving head camera."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from egolap import files
from egolap.data.dataset import Dataset
from egolap.data.episode import Episode, Poses
from egolap.data.prepare import write_set
from egolap.data.spec import Layout
from egolap.errors import UserError
from egolap.language import frames
from egolap.sim import demonstrator, tasks
from egolap.sim.scene import FPS
from egolap.sim.tabletop import IMAGE_SIZE, Tabletop

MAX_EPISODES = 1_000_000  # layouts from this seed on are kept for evaluation
TREMOR_M, STUMBLE_M = 0.0007, 0.02  # σ of the noise in each step


def simulate(
    episodes: int, out: files.PathLike, names: Sequence[str] = ("block-on-plate",), embodiment: str = "robot"
) -> Dataset:
    """The tasks take turns."""
    chosen = tasks.select(list(names))
    if unknown := [name for name in chosen if name not in tasks.TASKS]:
        raise UserError(f"there is no demonstrator for {unknown[0]}; choose from {', '.join(tasks.TASKS)}")
    if not 0 < episodes <= MAX_EPISODES:
        raise UserError(f"simulate from 1 to {MAX_EPISODES} episodes")
    # Every eleventh is held out, so that each task of the 14, or of a family, has its turn.
    layout = Layout(frame="base" if embodiment == "robot" else "head", image_size=IMAGE_SIZE, holdout_every=11)

    def read(index: int) -> Episode:
        return demonstrate(Tabletop(chosen[index % len(chosen)], embodiment), index)[0]

    return write_set(f"tabletop-{embodiment}", range(episodes), read, layout, out, "simulator state")


def begin(world: Tabletop, index: int) -> dict[str, Any]:
    """Half of the episodes open after some clumsy steps that are not recorded, and so show how to recover."""
    rng, world.looking = np.random.default_rng([index, 1]), False
    world.reset(seed=index)
    drift = np.zeros((2, 3))
    for _ in range(rng.integers(3, world.task.steps // 3) if index > 2 and rng.random() < 0.5 else 0):
        arms = demonstrator.act(world)[0].reshape(2, -1)
        busy = np.abs(arms[:, :3] - world.arms[:, :3]).max(1, keepdims=True) > 1e-3
        drift = 0.7 * drift + rng.normal(0, STUMBLE_M / 3, (2, 3)) * [1, 1, 0.6]
        arms[:, :3] += drift * busy
        arms[:, 9] *= rng.random() > 0.04 * (world.arms[:, 2] < 0.07)  # a grasp at nothing
        if world.step(arms.ravel())[4]["progress"] > 0.85:
            break
    world.looking = True
    return world.observe()


def demonstrate(world: Tabletop, index: int) -> tuple[Episode, bool]:
    """The episode of that index, which is always the same, and whether it succeeded."""
    rng, seen, heads, reasons = np.random.default_rng([index, 2]), [begin(world, index)], [world.head], list[str]()
    success = over = False
    while not (success or over):
        action, reason = demonstrator.act(world)
        arms = action.reshape(2, -1)
        arms[:, :3] += rng.normal(0, TREMOR_M, (2, 3)) * (np.abs(arms[:, :3] - world.arms[:, :3]) > 1e-3)
        observation, _, success, over, _ = world.step(action)
        seen, heads, reasons = [*seen, observation], [*heads, world.head], [*reasons, reason]
    states = np.stack([each["state"] for each in seen]).reshape(len(seen), 2, -1).astype(float)
    episode = Episode(
        index=index,
        fps=FPS,
        positions_m=states[..., :3],
        rotations=frames.from_six_d(states[..., 3:9]),
        grippers=states[..., 9],
        images={camera: [each["images"][camera] for each in seen] for camera in seen[0]["images"]},
        instructions=[world.instruction] * len(seen),
        rationales=[*reasons, reasons[-1]],
        head=Poses(*map(np.stack, zip(*heads, strict=True))) if world.embodiment == "hand" else None,
    )
    return episode, success
