"""Weights in transit: lossless deltas, checked by digest."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import zstandard

from egolap import process, wire
from egolap.errors import JobError
from egolap.model.weights import HostWeights

BLOCK = 1 << 19  # elements
THREADED_BYTES = 1 << 22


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
    digest = _digest(new.tensors)
    if base is None:
        return WeightUpdate(version=new.number, digest=digest, base=None, tensors=new.tensors)

    def smaller(name: str) -> np.ndarray:
        return min(new.tensors[name], _delta(new.tensors[name], base.tensors[name]), key=lambda each: each.nbytes)

    return WeightUpdate(version=new.number, digest=digest, base=base.number, tensors=_for_each(smaller, new.tensors))


def in_process(new: Version) -> WeightUpdate:
    """Pass a version on within one process, where there is nothing to pack or check."""
    return WeightUpdate(version=new.number, digest=None, base=None, tensors=new.tensors)


def decode(update: WeightUpdate, loaded: Version | None) -> Version:
    """Unpack and check a version, given the one that the receiver has `loaded`."""
    tensors = dict(update.tensors)
    if update.base is not None:
        if loaded is None or loaded.number != update.base:
            raise JobError(f"weights {update.version} came as a delta against {update.base}, which is not loaded")
        deltas = {name: tensor for name, tensor in tensors.items() if tensor.dtype == np.uint8}
        tensors |= _for_each(lambda name: _patch(loaded.tensors[name], deltas[name]), deltas)
    if update.digest is not None and _digest(tensors) != update.digest:
        raise JobError(f"weights {update.version} do not match the learner's digest")
    return Version(update.version, tensors)


def _for_each[T](function: Callable[[str], T], tensors: HostWeights) -> dict[str, T]:
    """Calls `function` with each tensor's name, on all cores if there is enough to do."""
    if sum(tensor.nbytes for tensor in tensors.values()) < THREADED_BYTES:
        return {name: function(name) for name in tensors}
    with ThreadPoolExecutor(process.cores()) as threads:
        return dict(zip(tensors, threads.map(function, tensors), strict=True))


def _digest(tensors: HostWeights) -> str:
    return wire.combine(_for_each(lambda name: wire.array_digest(tensors[name]), tensors))


def _delta(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """Compress the difference between two tensors' bits: for each block, which elements changed, and by how much.

    A small step leaves most bfloat16 weights as they were, and changes the others' bits by a small integer. Zigzag
    coding keeps that small whatever its sign, and splitting into byte planes puts the zeros together.
    """
    compressor, parts = zstandard.ZstdCompressor(level=1).compressobj(), []
    for ours, theirs in zip(_blocks(new), _blocks(old), strict=True):
        changed = ours != theirs
        change = (ours - theirs).take(np.flatnonzero(changed))
        zigzag = (change << 1) ^ (change >> (8 * new.itemsize - 1))
        planes = [(zigzag >> 8 * plane).astype(np.uint8) for plane in range(new.itemsize)]
        for part in (np.packbits(changed), *planes):  # each with its own statistics
            parts += [compressor.compress(part.data), compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    return np.frombuffer(b"".join([*parts, compressor.flush()]), np.uint8)


def _patch(old: np.ndarray, delta: np.ndarray) -> np.ndarray:
    """The inverse of `_delta`."""
    new, stream = np.array(old, order="C"), zstandard.ZstdDecompressor().stream_reader(delta.data)

    def read(count: int) -> np.ndarray:
        return np.frombuffer(stream.read(count), np.uint8)

    for block in _blocks(new):
        changed = np.flatnonzero(np.unpackbits(read(math.ceil(len(block) / 8))).view(bool))
        zigzag = np.zeros(len(changed), f"u{old.itemsize}")
        for plane in range(old.itemsize):
            zigzag |= read(len(changed)).astype(zigzag.dtype) << 8 * plane
        block[changed] += ((zigzag >> 1) ^ -(zigzag & 1)).view(block.dtype)
    return new


def _blocks(tensor: np.ndarray) -> Iterator[np.ndarray]:
    """A tensor's bits as integers, in blocks that stay in the cache."""
    bits = wire.raw(tensor).view(f"i{tensor.itemsize}")
    return (bits[start : start + BLOCK] for start in range(0, len(bits), BLOCK))
