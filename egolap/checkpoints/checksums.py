"""Checksums of a checkpoint's files. In a bucket they are Cloud Storage's own, so nothing is downloaded."""

import base64
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import google_crc32c
import xxhash
from etils import epath

from egolap import files

CRC32C = "crc32c:"  # begins a checksum that a bucket gave; any other is XXH3-128
BLOCK_BYTES = 1 << 22
THREADS = 8


def walk(folder: epath.Path) -> Iterator[epath.Path]:
    """Yields every file under a folder, in order."""
    for entry in sorted(folder.iterdir()):
        yield from walk(entry) if entry.is_dir() else [entry]


def record(folder: epath.Path, written: Sequence[epath.Path]) -> dict[str, str]:
    """Syncs files that were just written, and returns their checksums by their names within `folder`."""
    files.flush(*written, *{file.parent for file in written})
    with ThreadPoolExecutor(THREADS) as threads:
        found = threads.map(_xxh3 if files.is_local(folder) else _crc32c, written)
        return {file.relative_to(folder).as_posix(): each for file, each in zip(written, found, strict=True)}


def mismatches(folder: epath.Path, checksums: dict[str, str]) -> list[str]:
    """Names the files that are missing or altered."""

    def is_whole(name: str) -> bool:
        try:
            return (_crc32c if checksums[name].startswith(CRC32C) else _xxh3)(folder / name) == checksums[name]
        except FileNotFoundError:
            return False

    with ThreadPoolExecutor(THREADS) as threads:
        return [name for name, whole in zip(checksums, threads.map(is_whole, checksums), strict=True) if not whole]


def _xxh3(file: epath.Path) -> str:
    return _read_into(xxhash.xxh3_128(), file).hexdigest()


def _crc32c(file: epath.Path) -> str:
    if files.is_local(file):
        return CRC32C + base64.b64encode(_read_into(google_crc32c.Checksum(), file).digest()).decode()
    import fsspec  # slow to import, and local paths do not need it

    return CRC32C + fsspec.filesystem("gcs").info(os.fspath(file))["crc32c"]


def _read_into(checksum: Any, file: epath.Path) -> Any:
    with file.open("rb") as stream:
        while block := stream.read(BLOCK_BYTES):
            checksum.update(block)
    return checksum
