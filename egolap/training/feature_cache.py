"""A frozen vision encoder's output for each image, computed once and kept on disk for all later jobs."""

import functools

import jax
import numpy as np
import platformdirs
import xxhash
from jaxtyping import Shaped, UInt8

from egolap import wire
from egolap.config.model import ModelConfig
from egolap.data.observation import ObservationBatch
from egolap.errors import UserError
from egolap.model import vision
from egolap.model import weights as layouts
from egolap.training.frozen import Read
from egolap.training.mesh import Mesh

CHECKSUM_BYTES = 8


class FeatureCache:
    """Finds features by the image's pixels, in a folder that is named after the encoder.

    Each image is encoded alone, since in a batch its bits could depend on its row, and so on what was stored already.
    Nothing is evicted: in a shuffled epoch, what came last is no likelier to come next.
    """

    def __init__(self, model: ModelConfig, read: Read, mesh: Mesh, precision: str, gib: float) -> None:
        weights = read(layouts.encoder(model).keys(), dtype=precision)
        self._device = mesh.devices.local_devices[0]  # hosts miss different images, so none can wait for another
        self._weights = jax.device_put(weights, self._device)
        self._encode = jax.jit(functools.partial(vision.encode_images, model.vision))
        self._shape, self._dtype = (model.vision.image_tokens, model.trunk.width), np.dtype(precision)

        encoder = wire.digest(weights), model.vision.heads, self._device.device_kind, jax.__version__
        name = xxhash.xxh3_64_hexdigest(repr(encoder).encode())
        self._folder = platformdirs.user_cache_path("egolap") / "features" / name
        self._folder.mkdir(parents=True, exist_ok=True)
        image_bytes = np.prod(self._shape) * self._dtype.itemsize
        self._room = int(gib * 2**30 / image_bytes) - len(list(self._folder.iterdir()))

    def attach(self, batch: ObservationBatch) -> ObservationBatch:
        """Returns the batch with its images' features."""
        images = batch.pixels.reshape(-1, *batch.pixels.shape[2:])
        features = np.stack([self._features(image) for image in images])
        return batch._replace(encoded=features.reshape(len(batch.pixels), -1, self._shape[1]))

    def _features(self, image: UInt8[np.ndarray, "S S 3"]) -> Shaped[np.ndarray, "I D"]:
        key = xxhash.xxh3_128_hexdigest(image.tobytes())
        features = self._load(key)
        if features is None:
            features = np.asarray(self._encode(self._weights, image[None, None].astype(np.float32)))[0]
            self._store(key, features)
        return features

    def _load(self, key: str) -> Shaped[np.ndarray, "I D"] | None:
        """Reads stored features. By the checksum, what a crash or another job has half written counts as missing."""
        file = self._folder / key
        stored = file.read_bytes() if file.exists() else b""
        checksum, content = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
        if checksum != xxhash.xxh3_64_digest(content):
            return None
        return np.frombuffer(content, self._dtype).reshape(self._shape)

    def _store(self, key: str, features: Shaped[np.ndarray, "I D"]) -> None:
        if self._room > 0:
            content = features.tobytes()
            (self._folder / key).write_bytes(xxhash.xxh3_64_digest(content) + content)
            self._room -= 1


def open_cache(model: ModelConfig, read: Read, mesh: Mesh, precision: str, gib: float) -> FeatureCache | None:
    """Opens the cache of this model's encoder, unless it is given no room."""
    if not gib:
        return None
    if model.vision.keypoints:
        raise UserError("keypoints depend on the instruction, and so cannot be stored; set feature_cache_gib=0")
    return FeatureCache(model, read, mesh, precision, gib)
