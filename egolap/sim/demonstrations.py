"""A scripted pick-and-place demonstrator. Its rationales are written from simulator state."""

from collections.abc import Iterator

import numpy as np
from scipy.spatial.transform import Rotation

from egolap import files
from egolap.data.dataset import Dataset
from egolap.data.episode import CAMERAS, Episode
from egolap.data.prepare import write_set
from egolap.data.spec import Layout
from egolap.sim.tabletop import ARMS, BLOCK_HALF, FPS, IMAGE_SIZE, Command, Tabletop

HOVER = 0.12
SPEED = 0.14  # m/s
GRIP_STEPS = 4


def simulate(episodes: int, out: files.PathLike) -> Dataset:
    """The set at `out`, made first if it is not there."""
    if not files.path(out).exists():
        write_set(
            "tabletop",
            range(episodes),
            demonstrate,
            Layout(frame="base", image_size=IMAGE_SIZE),
            out,
            "simulator state",
        )
    return Dataset(out)


def demonstrate(index: int) -> Episode:
    """The episode of that index, which is always the same."""
    rng = np.random.default_rng(index)
    world = Tabletop(rng)
    arms, images, rationales = [], [], []
    for command, rationale in script(world, rng):
        arms.append(world.arms)
        images.append(world.images())
        rationales.append(rationale)
        world.step(command)
    measured = np.stack(arms)
    turns = Rotation.from_euler("z", measured[..., 3].reshape(-1, 1)).as_matrix()
    return Episode(
        index=index,
        fps=FPS,
        positions_m=measured[..., :3],
        rotations=turns.reshape(len(arms), 2, 3, 3),
        grippers=measured[..., 4],
        images={camera: [views[camera] for views in images] for camera in CAMERAS},
        instructions=[f"put the {world.colour} block on the plate"] * len(arms),
        rationales=rationales,
    )


def script(world: Tabletop, rng: np.random.Generator) -> Iterator[tuple[Command, str]]:
    """Commands for the arm nearer to the block, each with the reason for it."""
    (x, y, _, yaw), (plate_x, plate_y, _) = world.block, world.plate
    arm = 0 if y > 0 else 1
    hand, low = f"the {ARMS[arm]} gripper", BLOCK_HALF + 0.008
    side = "left" if plate_y > y else "right"
    waypoints = [
        ([x, y, HOVER, yaw, 1], f"{hand} is away from the block, so it moves over it"),
        ([x, y, BLOCK_HALF, yaw, 1], f"{hand} is open above the block, so it descends"),
        ([x, y, BLOCK_HALF, yaw, 0], f"the block is between the fingers, so {hand} closes"),
        ([x, y, HOVER, yaw, 0], f"{hand} holds the block, so it lifts it clear"),
        ([plate_x, plate_y, HOVER, 0, 0], f"the plate is to the {side}, so {hand} carries the block there"),
        ([plate_x, plate_y, low, 0, 0], f"the block is above the plate, so {hand} lowers it"),
        ([plate_x, plate_y, low, 0, 1], f"the plate supports the block, so {hand} opens"),
        (world.home[arm], f"the block is placed, so {hand} withdraws"),
    ]
    command, speed = world.home.copy(), SPEED * rng.uniform(0.85, 1.15)
    for goal, rationale in waypoints:
        start, end = command[arm].copy(), np.array(goal, float)
        steps = max(GRIP_STEPS, round(float(np.linalg.norm(end[:3] - start[:3])) / speed * FPS))
        for share in np.linspace(0, 1, steps + 1)[1:]:
            command[arm] = start + share * (end - start)
            yield command.copy(), rationale
