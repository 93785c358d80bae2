"""The suite's looks: what the cameras see of the same layout, under another table colour, light and mounting."""

from typing import NamedTuple

from egolap.errors import UserError

Triple = tuple[float, float, float]


class Look(NamedTuple):
    """An appearance of the scene. It changes images only, never layouts or physics."""

    table_rgb: Triple
    light_direction: Triple  # towards the light, of about unit length
    light_strength: float  # at most 1, or white would overflow
    base_offset_m: Triple  # of the base camera: forward, left and up
    wrist_offset_m: Triple  # of each wrist camera, in its gripper's frame


STANDARD, SEEN = "standard", "seen"
LOOKS = {
    STANDARD: Look((0.6, 0.5, 0.38), (-0.3, 0.2, 0.93), 1.0, (0, 0, 0), (0, 0, 0)),
    "pine": Look((0.68, 0.58, 0.4), (-0.1, -0.3, 0.94), 0.97, (0.008, -0.006, 0), (0.002, -0.002, 0)),
    "walnut": Look((0.52, 0.41, 0.31), (0.2, 0.25, 0.94), 0.94, (-0.006, 0.008, 0.005), (-0.002, 0.002, 0)),
    "cherry": Look((0.63, 0.47, 0.37), (-0.4, -0.1, 0.91), 0.9, (0, 0.004, -0.008), (0.001, 0.002, -0.002)),
    # These are meant to be kept out of pre-training. Each is further from the four above than the one before it.
    "ash": Look((0.5, 0.48, 0.43), (-0.3, 0.2, 0.93), 0.95, (0.005, 0.005, 0), (0.002, 0.001, 0)),
    "slate": Look((0.42, 0.44, 0.48), (0.35, -0.35, 0.86), 0.92, (0.015, -0.015, 0.01), (0.006, -0.005, 0)),
    "steel": Look((0.34, 0.46, 0.49), (0.3, 0.3, 0.9), 0.9, (-0.018, 0.022, 0.015), (0.009, 0.007, 0)),
    "teal": Look((0.26, 0.48, 0.5), (0.2, 0.55, 0.81), 0.87, (-0.025, 0.03, 0.02), (0.015, 0.012, 0)),
}
SEEN_LOOKS = (STANDARD, "pine", "walnut", "cherry")


def select(name: str) -> tuple[str, ...]:
    """Lists the looks that a name stands for: itself, or for `seen` the four that are meant for pre-training."""
    if name == SEEN:
        return SEEN_LOOKS
    if name not in LOOKS:
        raise UserError(f"no look '{name}'; give {SEEN}, or one of {', '.join(LOOKS)}")
    return (name,)
