"""When a person's hand holds something, estimated from how it moves.

The gap between the fingertips does not say: it is wider around a cup than in a hand at rest. The order of events says
more. A hand reaches, stops to take hold, keeps its shape while it carries, and relaxes as it withdraws.
"""

import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage

SMOOTHING_SECONDS = 0.05
MOVING_CM_PER_S = 12.0
SHORTEST_MOVE_CM = 5.0
SETTLING_SECONDS = 0.1  # a move that is under way this early began before the track did
RESHAPING_CM = 3.0  # the gap of a hand that carries something changes by less
RELAXING_CM = 2.0
PINCH_SECONDS = 0.5


def holding(
    knuckle_cm: Float[np.ndarray, "T 3"], gap_cm: Float[np.ndarray, " T"], fps: float, closed_cm: float, open_cm: float
) -> Bool[np.ndarray, " T"]:
    """Marks the frames of an unbroken track in which the hand holds something. `gap_cm` is from thumb to index tip."""
    held = np.zeros(len(gap_cm), bool)
    moves = _moves(knuckle_cm, fps)
    # The first move is a reach and the last a withdrawal, so only what lies between them can be a hold.
    for number, move in enumerate(moves[:-1]):
        gaps = gap_cm[move]
        relaxes = number > 0 and closed_cm < gaps[-1] < gaps[0] - RELAXING_CM
        held_before = number > 0 and held[move.start - 1]
        keeps_shape = np.ptp(gaps) <= RESHAPING_CM
        held[move] = held_before and keeps_shape and not relaxes
        pause = slice(move.stop, moves[number + 1].start)
        held[pause] = not relaxes
    return held | _pinching(gap_cm, fps, closed_cm, (closed_cm + open_cm) / 2)


def stretches(mask: Bool[np.ndarray, " T"]) -> list[slice]:
    """Returns a slice for each run of true values."""
    return [found for (found,) in ndimage.find_objects(ndimage.label(mask)[0])]


def _moves(knuckle_cm: Float[np.ndarray, "T 3"], fps: float) -> list[slice]:
    """Finds the stretches in which the hand travels."""
    smooth = ndimage.gaussian_filter1d(knuckle_cm, SMOOTHING_SECONDS * fps, axis=0, mode="nearest")
    steps_cm = np.linalg.norm(np.gradient(smooth, axis=0), axis=-1) if len(smooth) > 1 else np.zeros(1)
    return [
        move
        for move in stretches(steps_cm * fps > MOVING_CM_PER_S)
        if steps_cm[move].sum() > SHORTEST_MOVE_CM and move.start >= SETTLING_SECONDS * fps
    ]


def _pinching(gap_cm: Float[np.ndarray, " T"], fps: float, closed_cm: float, apart_cm: float) -> Bool[np.ndarray, " T"]:
    """Marks the frames from when the tips snap together until they part. Tips that only lie together are at rest."""
    found = np.zeros(len(gap_cm), bool)
    for near in stretches(gap_cm < apart_cm):
        touching = np.flatnonzero(gap_cm[near] <= closed_cm)
        if near.start > 0 and len(touching) and touching[0] < PINCH_SECONDS * fps:
            found[near.start + touching[0] : near.stop] = True
    return found
