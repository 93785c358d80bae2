"""Records as msgpack bytes. Decoding builds only the type that the caller names, and runs no code."""

import dataclasses
import functools
import inspect
import sys
import typing
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, cast

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import msgpack
import numpy as np
import pydantic
import xxhash


def pack(record: Any) -> bytes:
    """Serialise plain values, arrays, dataclasses and pydantic models."""
    return msgpack.packb(record, default=_plain)


def unpack[T](kind: type[T], message: bytes) -> T:
    """The inverse of `pack`, for a record of the type `kind`."""
    return build(kind, decode(message))


def build[T](kind: type[T], value: Any) -> T:
    """Make decoded values into a record of the type `kind`. One that is so already stays as it is."""
    return _adapter(cast(Hashable, kind)).validate_python([value])[0]


def qualified_name(definition: Any) -> str:
    """The `module:name` by which another process finds a class or function. A script goes by its file's name."""
    module = definition.__module__
    if module == "__main__":
        module = Path(sys.modules[module].__file__ or "").stem
    return f"{module}:{definition.__qualname__}"


@functools.cache
def annotations(function: Any) -> list[Any]:
    """The types of a function's or a constructor's parameters, and then of its result."""
    annotated = inspect.getattr_static(function, "__init__") if isinstance(function, type) else function
    return list(typing.get_type_hints(annotated).values())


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
    """Identifies one array's type, shape and bits."""
    return f"{array.dtype.name}{array.shape}{xxhash.xxh3_128_hexdigest(raw(array).data)}"


def combine(digests: Mapping[str, str]) -> str:
    """One digest of several named ones."""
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
