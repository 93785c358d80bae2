"""Records as msgpack bytes. Decoding builds only the type that the caller names, and runs no code."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar, cast

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import msgpack
import numpy as np
import pydantic
import xxhash

T = TypeVar("T")


def pack(record: Any) -> bytes:
    return msgpack.packb(record, default=_plain)


def unpack(kind: type[T], message: bytes) -> T:
    return _adapter(cast(Hashable, kind)).validate_python([decode(message)])[0]


def decode(message: bytes) -> Any:
    """Plain values and arrays, as openpi's clients pack them too."""
    return msgpack.unpackb(message, object_hook=_array)


def raw(array: np.ndarray) -> np.ndarray:
    """An array's bytes, without a copy where possible."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def digest(arrays: Mapping[str, Any]) -> str:
    """Identifies names, types, shapes and bits. It detects accidents, not forgery."""
    return combine({name: array_digest(np.asarray(array)) for name, array in arrays.items()})


def array_digest(array: np.ndarray) -> str:
    return f"{array.dtype.name}{array.shape}{xxhash.xxh3_128_hexdigest(raw(array).data)}"


def combine(digests: Mapping[str, str]) -> str:
    return xxhash.xxh3_128_hexdigest(pack(sorted(digests.items())))


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter:
    # Inside a list, because pydantic takes no config for a bare dataclass.
    return pydantic.TypeAdapter(list[kind], config={"arbitrary_types_allowed": True})


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        dtype = value.dtype.name if value.dtype.kind == "V" else value.dtype.str  # bfloat16 has only a name
        return {b"__ndarray__": True, b"data": raw(value).data, b"dtype": dtype, b"shape": value.shape}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, pydantic.BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value):
        return vars(value)
    raise TypeError(f"cannot send a {type(value).__name__}")


def _array(table: dict) -> Any:
    if b"__npgeneric__" in table:
        return table[b"data"]
    if b"__ndarray__" not in table:
        return table
    return np.frombuffer(table[b"data"], table[b"dtype"]).reshape(table[b"shape"])
