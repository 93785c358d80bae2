"""Records scripted demonstrations as a training set, by the robot or by hands under a moving head camera."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from egolap import files
from egolap.config.model import ARM_STATE
from egolap.data.dataset import Dataset
from egolap.data.episode import Episode, Lens, Poses
from egolap.data.prepare import write_set
from egolap.data.spec import Layout
from egolap.language import frames, grounding
from egolap.sim import demonstrator, tasks
from egolap.sim.scene import BASE_FIELD_DEG, FPS
from egolap.sim.tabletop import IMAGE_SIZE, Tabletop, as_state

TREMOR_M, DRIFT_M = 0.0007, 0.008  # σ of the noise in each step
STILL_M = 1e-3  # a motion below this gets no noise, so that an idle arm stays idle
CLEAN_EPISODES = 3  # the first begin at home, so that even the smallest set shows whole tasks
HOLDOUT_EVERY = 11  # coprime with the number of tasks in the suite and in each family, so that each has its turn


class _Snapshot(NamedTuple):
    """What is recorded of one time step."""

    observation: dict[str, Any]
    head: Poses
    subtask: str
    boxes: str


def record(
    names: Sequence[str], embodiment: str, episodes: int, out: files.PathLike, note: str, processes: bool
) -> Dataset:
    """Writes `episodes` demonstrations to `out`, in which the tasks take turns."""
    layout = Layout(
        frame="base" if embodiment == "robot" else "head", image_size=IMAGE_SIZE, holdout_every=HOLDOUT_EVERY
    )
    read, name = functools.partial(_episode, names, embodiment), f"tabletop-{embodiment}"
    return write_set(name, range(episodes), read, layout, out, "simulator state", processes, notes=[note])


def demonstrate(env: Tabletop, index: int) -> tuple[Episode, bool]:
    """Records episode `index`, which is always the same, and tells whether it succeeded."""
    rng = np.random.default_rng([index, 2])
    snapshots = [_snapshot(env, begin(env, index))]
    rationales = []
    success = truncated = False
    while not (success or truncated):
        action, rationale = demonstrator.act(env)
        targets = action.reshape(2, ARM_STATE)
        steps = targets[:, :3] - env.arms[:, :3]
        moving = abs(steps) > STILL_M
        targets[:, :3] += rng.normal(0, TREMOR_M, (2, 3)) * moving
        observation, _, success, truncated, _ = env.step(targets.ravel())
        snapshots.append(_snapshot(env, observation))
        rationales.append(rationale)
    rationales.append(rationales[-1])  # the last frame has no action of its own
    return _as_episode(env, index, snapshots, rationales), success


def begin(env: Tabletop, index: int) -> dict[str, Any]:
    """Resets `env` to where the recording of episode `index` starts, and returns the first observation.

    Most episodes open after some mistakes that are not recorded, and so show how to recover. They also keep a policy
    from guessing where a thing is from where the arm is, and never learning to look.
    """
    rng = np.random.default_rng([index, 1])
    env.looking = False
    env.reset(seed=index)
    if index >= CLEAN_EPISODES:
        draw = rng.random()
        if draw < 0.6:
            _stray(env, rng)
        elif draw < 0.85:
            _stumble(env, rng)
    env.looking = True
    return env.observe()


def _episode(names: Sequence[str], embodiment: str, index: int) -> Episode:
    """Records episode `index` of a set, in the task whose turn it is."""
    task, look = tasks.split_look(names[index % len(names)])
    episode, _ = demonstrate(Tabletop(task, embodiment, look=look), index)
    return episode


def _stray(env: Tabletop, rng: np.random.Generator) -> None:
    """Sends each arm to a wrong spot on its side, where it changes height and may close."""
    tools = env.arms.copy()
    tools[:, :2] = rng.uniform([0.25, 0.13], [0.48, 0.32], (2, 2))
    tools[1, 1] *= -1  # the right arm's side
    for _ in range(4):
        env.step(as_state(tools))

    offsets = tools[:, None, :2] - env.things[:, :2]
    distances = np.linalg.norm(offsets, axis=-1)
    lowest = np.where(distances.min(1) > 0.09, 0.03, 0.07)  # near a thing, the fingers stay above it
    tools[:, 2] = rng.uniform(lowest, 0.2)
    tools[:, 4] = rng.random(2) > 0.1
    for _ in range(3):
        env.step(as_state(tools))


def _stumble(env: Tabletop, rng: np.random.Generator) -> None:
    """Does part of the task with a drifting hand, and stops short of success."""
    drift = np.zeros((2, 3))
    for _ in range(rng.integers(3, env.task.max_steps // 4)):
        action, _ = demonstrator.act(env)
        targets = action.reshape(2, ARM_STATE)
        steps = targets[:, :3] - env.arms[:, :3]
        moving = abs(steps).max(1, keepdims=True) > STILL_M
        drift = 0.7 * drift + rng.normal(0, DRIFT_M, (2, 3)) * [1, 1, 0.6]
        targets[:, :3] += drift * moving
        *_, info = env.step(targets.ravel())
        if info["progress"] > 0.85:
            return


def _snapshot(env: Tabletop, observation: dict[str, Any]) -> _Snapshot:
    boxes = grounding.write_boxes(env.boxes(), (IMAGE_SIZE, IMAGE_SIZE))
    return _Snapshot(observation, env.head, demonstrator.subtask(env), boxes)


def _as_episode(env: Tabletop, index: int, snapshots: list[_Snapshot], rationales: list[str]) -> Episode:
    """Stacks the snapshots over time, and adds the base camera's calibration."""
    observations, heads, subtasks, boxes = zip(*snapshots, strict=True)
    states = np.stack([each["state"] for each in observations]).reshape(-1, 2, ARM_STATE).astype(float)
    images = {camera: [each["images"][camera] for each in observations] for camera in observations[0]["images"]}
    positions, rotations = zip(*heads, strict=True)
    head = Poses(np.stack(positions), np.stack(rotations))
    centre = IMAGE_SIZE / 2
    focal = centre / np.tan(np.radians(BASE_FIELD_DEG / 2))
    return Episode(
        index=index,
        fps=FPS,
        positions_m=states[..., :3],
        rotations=frames.from_six_d(states[..., 3:9]),
        grippers=states[..., 9],
        images=images,
        instructions=[env.instruction] * len(snapshots),
        rationales=rationales,
        subtasks=subtasks,
        boxes=boxes,
        lens=Lens((IMAGE_SIZE, IMAGE_SIZE), (focal, focal), (centre, centre), head),
        head=head if env.embodiment == "hand" else None,
    )
