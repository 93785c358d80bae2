"""Weights in transit: lossless deltas, checked by digest."""

from dataclasses import dataclass

import numpy as np
import zstandard

from egolap import wire
from egolap.errors import JobError
from egolap.model.weights import HostWeights


@dataclass(frozen=True)
class Version:
    """The published tensors after `number` training steps."""

    number: int
    tensors: HostWeights


@dataclass(frozen=True, kw_only=True)
class WeightUpdate:
    """A version in transit: whole, or as deltas against version `base`. A tensor of bytes is a delta."""

    version: int
    digest: str | None  # None within one process, where the tensors stay on their devices
    base: int | None
    tensors: dict[str, np.ndarray]


def encode(new: Version, base: Version | None = None) -> WeightUpdate:
    """Pack a version. Each tensor travels as a delta against `base` if that is smaller, and otherwise whole."""
    digest = wire.digest(new.tensors)
    if base is None:
        return WeightUpdate(version=new.number, digest=digest, base=None, tensors=new.tensors)
    tensors = {}
    for name, tensor in new.tensors.items():
        delta = _delta(tensor, base.tensors[name])
        tensors[name] = delta if delta.nbytes < tensor.nbytes else tensor
    return WeightUpdate(version=new.number, digest=digest, base=base.number, tensors=tensors)


def in_process(new: Version) -> WeightUpdate:
    """Pass a version on within one process, where there is nothing to pack or check."""
    return WeightUpdate(version=new.number, digest=None, base=None, tensors=new.tensors)


def decode(update: WeightUpdate, loaded: Version | None) -> Version:
    """Unpack and check a version, given the one that the receiver has `loaded`."""
    tensors = dict(update.tensors)
    if update.base is not None:
        if loaded is None or loaded.number != update.base:
            raise JobError(f"weights {update.version} came as a delta against {update.base}, which is not loaded")
        for name, tensor in update.tensors.items():
            if tensor.dtype == np.uint8:
                tensors[name] = _patch(loaded.tensors[name], tensor)
    if update.digest is not None and wire.digest(tensors) != update.digest:
        raise JobError(f"weights {update.version} do not match the learner's digest")
    return Version(update.version, tensors)


def _delta(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """Compress the difference between two tensors' bits.

    A small step changes a float's bits by a small integer. Zigzag coding keeps it small whatever its sign, and
    splitting into byte planes puts the zeros together.
    """
    change = _bits(new) - _bits(old)
    zigzag = (change << 1) ^ (change >> (8 * new.itemsize - 1))
    planes = wire.raw(wire.raw(zigzag).reshape(-1, new.itemsize).T)
    return np.frombuffer(zstandard.ZstdCompressor(level=1, threads=-1).compress(planes.data), np.uint8)


def _patch(old: np.ndarray, delta: np.ndarray) -> np.ndarray:
    """The inverse of `_delta`."""
    planes = np.frombuffer(zstandard.decompress(delta.data), np.uint8).reshape(old.itemsize, -1)
    zigzag = np.stack(list(planes), axis=1).reshape(-1).view(f"u{old.itemsize}")
    change = ((zigzag >> 1) ^ -(zigzag & 1)).view(f"i{old.itemsize}")
    return (_bits(old) + change).view(old.dtype).reshape(old.shape)


def _bits(tensor: np.ndarray) -> np.ndarray:
    return wire.raw(tensor).view(f"i{tensor.itemsize}")
