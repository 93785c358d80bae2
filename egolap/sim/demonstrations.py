"""Demonstrations as a training set, by the robot or by hands under a moving head camera."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from egolap import files
from egolap.data.dataset import Dataset
from egolap.data.episode import Episode, Lens, Poses
from egolap.data.prepare import write_set
from egolap.data.spec import Layout
from egolap.errors import UserError
from egolap.language import frames, grounding
from egolap.sim import demonstrator, tasks
from egolap.sim.scene import BASE_FIELD_DEG, FPS
from egolap.sim.tabletop import IMAGE_SIZE, Tabletop, as_state

MAX_EPISODES = 1_000_000  # layouts from this seed on are kept for evaluation
TREMOR_M, DRIFT_M = 0.0007, 0.008  # σ of the noise in each step
CLEAN_EPISODES = 3  # the first begin at home, so that even the smallest set shows whole tasks


def simulate(
    episodes: int,
    out: files.PathLike,
    names: Sequence[str] = ("block-on-plate",),
    embodiment: str = "robot",
    processes: bool = False,
) -> Dataset:
    """The tasks take turns. `processes` are quicker than threads, but they import the main module again."""
    chosen = tasks.select(list(names))
    if unknown := [name for name in chosen if not tasks.is_builtin(name)]:
        raise UserError(f"there is no demonstrator for {unknown[0]}; choose from {', '.join(tasks.TASKS)}")
    if not 0 < episodes <= MAX_EPISODES:
        raise UserError(f"simulate from 1 to {MAX_EPISODES} episodes")
    # Every eleventh is held out, so that each task of the 14, or of a family, has its turn.
    layout = Layout(frame="base" if embodiment == "robot" else "head", image_size=IMAGE_SIZE, holdout_every=11)
    read = functools.partial(_episode, chosen, embodiment)
    return write_set(f"tabletop-{embodiment}", range(episodes), read, layout, out, "simulator state", processes)


def _episode(names: Sequence[str], embodiment: str, index: int) -> Episode:
    task, look = tasks.split_look(names[index % len(names)])
    return demonstrate(Tabletop(task, embodiment, look=look), index)[0]


def begin(world: Tabletop, index: int) -> dict[str, Any]:
    """Most episodes open after some mistakes that are not recorded, and so show how to recover.

    They also keep a policy from guessing where a thing is from where the arm is, and never learning to look.
    """
    rng, world.looking = np.random.default_rng([index, 1]), False
    world.reset(seed=index)
    if index >= CLEAN_EPISODES and (luck := rng.random()) < 0.85:
        (_stray if luck < 0.6 else _stumble)(world, rng)
    world.looking = True
    return world.observe()


def _stray(world: Tabletop, rng: np.random.Generator) -> None:
    """Each arm goes to a wrong spot on its side, and may close there."""
    tools = world.arms
    tools[:, :2] = rng.uniform([0.25, 0.13], [0.48, 0.32], (2, 2)) * [[1, 1], [1, -1]]
    for _ in range(4):
        world.step(as_state(tools))
    clear = np.linalg.norm(tools[:, None, :2] - world.things[:, :2], axis=-1).min(1) > 0.09
    tools[:, 2], tools[:, 4] = rng.uniform(np.where(clear, 0.03, 0.07), 0.2), rng.random(2) > 0.1
    for _ in range(3):
        world.step(as_state(tools))


def _stumble(world: Tabletop, rng: np.random.Generator) -> None:
    """Part of the task, with a drifting hand."""
    drift = np.zeros((2, 3))
    for _ in range(rng.integers(3, world.task.steps // 4)):
        arms = demonstrator.act(world)[0].reshape(2, -1)
        drift = 0.7 * drift + rng.normal(0, DRIFT_M, (2, 3)) * [1, 1, 0.6]
        arms[:, :3] += drift * (np.abs(arms[:, :3] - world.arms[:, :3]).max(1, keepdims=True) > 1e-3)
        if world.step(arms.ravel())[4]["progress"] > 0.85:
            return


def demonstrate(world: Tabletop, index: int) -> tuple[Episode, bool]:
    """The episode of that index, which is always the same, and whether it succeeded."""

    def note(observation: dict[str, Any]) -> tuple[dict[str, Any], Poses, str, str]:
        return observation, world.head, demonstrator.subtask(world), grounding.write_boxes(world.boxes(), size)

    rng, size = np.random.default_rng([index, 2]), (IMAGE_SIZE, IMAGE_SIZE)
    notes, reasons, success, over = [note(begin(world, index))], list[str](), False, False
    while not (success or over):
        action, reason = demonstrator.act(world)
        arms = action.reshape(2, -1)
        arms[:, :3] += rng.normal(0, TREMOR_M, (2, 3)) * (np.abs(arms[:, :3] - world.arms[:, :3]) > 1e-3)
        observation, _, success, over, _ = world.step(action)
        notes.append(note(observation))
        reasons.append(reason)
    seen, heads, subtasks, boxes = zip(*notes, strict=True)
    states = np.stack([each["state"] for each in seen]).reshape(len(seen), 2, -1).astype(float)
    head = Poses(*map(np.stack, zip(*heads, strict=True)))
    focal = IMAGE_SIZE / 2 / np.tan(np.radians(BASE_FIELD_DEG / 2))
    episode = Episode(
        index=index,
        fps=FPS,
        positions_m=states[..., :3],
        rotations=frames.from_six_d(states[..., 3:9]),
        grippers=states[..., 9],
        images={camera: [each["images"][camera] for each in seen] for camera in seen[0]["images"]},
        instructions=[world.instruction] * len(seen),
        rationales=[*reasons, reasons[-1]],
        subtasks=subtasks,
        boxes=boxes,
        lens=Lens(size, (focal, focal), (IMAGE_SIZE / 2, IMAGE_SIZE / 2), head),
        head=head if world.embodiment == "hand" else None,
    )
    return episode, success
