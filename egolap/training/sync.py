"""Weights in transit: lossless deltas, checked by digest."""

from dataclasses import dataclass

import numpy as np
import zstandard

from egolap import wire
from egolap.errors import JobError
from egolap.model.weights import HostWeights
from egolap.rollouts import WeightUpdate


@dataclass(frozen=True)
class Version:
    number: int
    tensors: HostWeights


def encode(new: Version, base: Version | None = None) -> WeightUpdate:
    """Each tensor travels as a delta against `base` if that is smaller, and otherwise whole."""
    tensors = new.tensors
    if base is not None:
        deltas = {name: _delta(tensor, base.tensors[name]) for name, tensor in tensors.items()}
        tensors = {name: min(tensors[name], deltas[name], key=lambda x: x.nbytes) for name in tensors}
    return WeightUpdate(
        version=new.number, digest=wire.digest(new.tensors), base=None if base is None else base.number, tensors=tensors
    )


def hand_over(new: Version, base: Version | None = None) -> WeightUpdate:
    """Within one process nothing travels, so there is nothing to pack or check."""
    return WeightUpdate(version=new.number, digest=None, base=None, tensors=new.tensors)


def decode(update: WeightUpdate, held: Version | None) -> Version:
    tensors = update.tensors
    if update.base is not None:
        if held is None or held.number != update.base:
            raise JobError(f"weights {update.version} came as a delta against {update.base}, which is not held")
        tensors = {name: _patch(held.tensors[name], x) if x.dtype == np.uint8 else x for name, x in tensors.items()}
    if update.digest is not None and wire.digest(tensors) != update.digest:
        raise JobError(f"weights {update.version} do not match the learner's digest")
    return Version(update.version, tensors)


def _delta(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """A small step changes a float's bits by a small integer. Zigzag keeps it small; byte planes group the zeros."""
    change = _bits(new) - _bits(old)
    zigzag = (change << 1) ^ (change >> (8 * new.itemsize - 1))
    planes = wire.raw(wire.raw(zigzag).reshape(-1, new.itemsize).T)
    return np.frombuffer(zstandard.ZstdCompressor(level=1, threads=-1).compress(planes.data), np.uint8)


def _patch(old: np.ndarray, delta: np.ndarray) -> np.ndarray:
    planes = np.frombuffer(zstandard.decompress(delta.data), np.uint8).reshape(old.itemsize, -1)
    zigzag = np.stack(list(planes), axis=1).reshape(-1).view(f"u{old.itemsize}")
    change = ((zigzag >> 1) ^ -(zigzag & 1)).view(f"i{old.itemsize}")
    return (_bits(old) + change).view(old.dtype).reshape(old.shape)


def _bits(tensor: np.ndarray) -> np.ndarray:
    return wire.raw(tensor).view(f"i{tensor.itemsize}")
