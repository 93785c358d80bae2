"""RLDS, as Open X-Embodiment uses it: TFRecord files, with one `tf.train.Example` for each episode."""

import functools
import json
import os
import struct
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, message, message_factory

from egolap.data import images
from egolap.data.sources.source import Recording, Source, reading
from egolap.errors import UserError

HEADER = struct.Struct("<QI")  # a record's size, and that size's checksum
CHECKSUM = struct.Struct("<I")
INSTRUCTIONS = (
    "language_instruction",
    "language_instruction_2",
    "language_instruction_3",
    "natural_language_instruction",
    "observation/natural_language_instruction",
)


class Rlds(Source):
    """Reads an RLDS dataset's `train` split. Other splits may repeat its episodes, and egolap holds out its own."""

    FORMAT = "RLDS"

    def __init__(self, root: Path) -> None:
        self.root = root
        with reading(root / "features.json"):
            features = dict(_features(json.loads((root / "features.json").read_bytes()), ""))
            self._steps = {
                key.removeprefix("steps/"): each for key, each in features.items() if key.startswith("steps/")
            }
        with reading(root / "dataset_info.json"):
            info = json.loads((root / "dataset_info.json").read_bytes())
            self.robot = str(info["name"])
            split, *others = sorted(info["splits"], key=lambda each: each["name"] != "train")
            self._starts = np.cumsum([0, *map(int, split["shardLengths"])])
            count = len(self._starts) - 1
            names = [f"{info['name']}-{split['name']}.tfrecord-{i:05d}-of-{count:05d}" for i in range(count)]
            self._shards = [root / Path(name).name for name in names]
            self.notes = [
                f"the split '{each['name']}' ({sum(map(int, each['shardLengths']))} episodes) is not read"
                for each in others
            ]
        self.indices = range(self._starts[-1])
        self._offsets = functools.lru_cache(64)(_offsets)

    def files(self, index: int, cameras: Collection[str]) -> list[Path]:
        """Lists the one shard that holds an episode."""
        return [self._shards[self._shard(index)]]

    def read(self, index: int) -> Recording:
        """Reads an episode. RLDS records no frame rate."""
        shard = self._shard(index)
        file = self._shards[shard]
        with reading(file, message.DecodeError, struct.error), file.open("rb") as stream:
            records = self._offsets(file)
            listed = self._starts[shard + 1] - self._starts[shard]
            if len(records) > listed:
                raise UserError(f"{file} has {len(records)} episodes, but dataset_info.json says {listed}; correct it")
            start, size = records[index - self._starts[shard]]
            stream.seek(start)
            payload = stream.read(size)
            (checksum,) = CHECKSUM.unpack(stream.read(CHECKSUM.size))
            if checksum != _masked_crc(payload):
                raise ValueError("a record's checksum differs")
            stored = {
                entry.key.removeprefix("steps/"): _values(entry.value)
                for entry in _example_class().FromString(payload).features.feature
            }
            steps = {key: each for key, each in self._steps.items() if key in stored}
            frames = min(len(stored[key]) for key in steps if stored[key])  # some feature has one value a step
        wordings = [stored[key] for key in INSTRUCTIONS if key in steps]
        return Recording(
            frames=frames,
            fps=None,
            columns={
                key: functools.partial(_numbers, stored[key], each["tensor"], frames)
                for key, each in steps.items()
                if each.get("tensor", {}).get("dtype", "string") != "string"
            },
            cameras={key: functools.partial(_pictures, file, stored[key]) for key in steps if "image" in steps[key]},
            instructions=[_first_wording(step) for step in zip(*wordings, strict=False)] or [""] * frames,
        )

    def _shard(self, index: int) -> int:
        return int(np.searchsorted(self._starts, index, side="right")) - 1


def _first_wording(wordings: Sequence[bytes]) -> str:
    """Returns the first of a step's instructions that is not blank."""
    texts = [wording.decode(errors="replace") for wording in wordings]
    return next(filter(str.strip, texts), "")


def _features(node: dict[str, Any], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the leaves of `features.json`, by their paths."""
    if "featuresDict" in node:
        for key, child in node["featuresDict"]["features"].items():
            yield from _features(child, f"{name}/{key}".lstrip("/"))
    elif "sequence" in node:
        yield from _features(node["sequence"]["feature"], name)
    else:
        yield name, node


def _offsets(file: Path) -> list[tuple[int, int]]:
    """Lists where each record's payload starts, and its size, up to the first damaged header."""
    found = []
    with file.open("rb") as stream:
        while True:
            header = stream.read(HEADER.size)
            if len(header) < HEADER.size:
                break
            size, checksum = HEADER.unpack(header)
            if checksum != _masked_crc(header[:8]):
                break
            found.append((stream.tell(), size))
            stream.seek(size + CHECKSUM.size, os.SEEK_CUR)
    return found


def _masked_crc(content: bytes) -> int:
    """Computes TFRecord's checksum, which is a rotated and offset CRC-32C."""
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _values(feature: Any) -> Sequence[Any]:
    return feature.bytes_list.value or feature.float_list.value or feature.int64_list.value


def _numbers(values: Sequence[Any], tensor: dict[str, Any], frames: int) -> np.ndarray:
    encoding = tensor.get("encoding", "none")
    if encoding == "none":
        return np.array(values).reshape(frames, -1)
    if encoding == "zlib":
        values = [zlib.decompress(value) for value in values]
    return np.stack([np.frombuffer(value, tensor["dtype"]) for value in values])


def _pictures(file: Path, encoded: Sequence[bytes], size: int) -> list[bytes]:
    with reading(file):
        return [images.compress(picture, size) for picture in encoded]


@functools.cache
def _example_class() -> Any:
    """Builds the class of `tf.train.Example`, which is declared here so that TensorFlow is not needed."""
    kind = descriptor_pb2.FieldDescriptorProto
    messages: dict[str, list[tuple[str, Any, bool]]] = {
        "BytesList": [("value", kind.TYPE_BYTES, True)],
        "FloatList": [("value", kind.TYPE_FLOAT, True)],
        "Int64List": [("value", kind.TYPE_INT64, True)],
        "Feature": [(f"{name.lower()}_list", f"{name}List", False) for name in ("Bytes", "Float", "Int64")],
        "Entry": [("key", kind.TYPE_STRING, False), ("value", "Feature", False)],
        "Features": [("feature", "Entry", True)],
        "Example": [("features", "Features", False)],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in messages.items():
        declared = file.message_type.add(name=name)
        for number, (field, held, repeated) in enumerate(fields, 1):
            typed: Any = {"type_name": held, "type": kind.TYPE_MESSAGE} if isinstance(held, str) else {"type": held}
            label = kind.LABEL_REPEATED if repeated else kind.LABEL_OPTIONAL
            declared.field.add(name=field, number=number, label=label, **typed)
    return message_factory.GetMessages([file])["Example"]
