"""OAT as an action tokenizer: training it, and using it frozen."""

import functools
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from jaxtyping import Float
from tqdm import tqdm

from egolap import files
from egolap.config.codecs import OatConfig
from egolap.config.hardware import RoleConfig
from egolap.config.model import ACTION_SIZE
from egolap.data import windows
from egolap.errors import JobError
from egolap.model.layers import scope
from egolap.model.weights import initialise
from egolap.targets import autoencoder
from egolap.targets.fast import Chunk
from egolap.training.mesh import Mesh
from egolap.training.state import FORMAT_1_COUNT, ParameterGroup, TrainState

SETTINGS, WEIGHTS = "oat.json", "oat.safetensors"
SAVE_EVERY = 1000
log = logging.getLogger(__name__)


class Oat:
    """A trained OAT. It runs on the CPU, so that a loader's thread never comes between an accelerator's collectives."""

    FILES = (SETTINGS, WEIGHTS)

    def __init__(self, files: Mapping[str, bytes]) -> None:
        config = OatConfig.model_validate_json(files[SETTINGS])
        self._weights = safetensors.numpy.load(files[WEIGHTS])
        expected = {name: tensor.shape for name, tensor in autoencoder.parameter_specs(config).items()}
        if {name: weight.shape for name, weight in self._weights.items()} != expected:
            raise ValueError("its weights do not fit its settings")
        self.files, self.size = files, math.prod(config.levels)
        self._levels, self._tokens = config.levels, config.tokens
        self._encode = jax.jit(functools.partial(autoencoder.encode, config))
        self._decode = jax.jit(functools.partial(autoencoder.decode, config))

    def encode(self, chunks: Sequence[Chunk]) -> list[list[int]]:
        digits = np.asarray(self._encode(self._placed, _widened(chunks))).astype(int)
        return np.ravel_multi_index(tuple(np.moveaxis(digits, -1, 0)), self._levels).tolist()

    def decode(self, codes: Sequence[Sequence[int]], columns: int) -> Float[np.ndarray, "B steps action"]:
        """Each row may be only the beginning of a chunk's tokens."""
        padded = np.array([[*row, *[0] * (self._tokens - len(row))] for row in codes])
        digits = np.stack(np.unravel_index(padded, self._levels), axis=-1).astype(np.float32)
        return np.asarray(self._decode(self._placed, digits, np.array(list(map(len, codes)))))[..., :columns]

    @functools.cached_property
    def _placed(self) -> dict[str, jax.Array]:
        """Not before it is used: a driver that only checks the tokenizer must leave the devices alone."""
        return jax.device_put(self._weights, jax.local_devices(backend="cpu")[0])


def train(config: OatConfig, chunks: Sequence[Chunk], state: Path) -> dict[str, bytes]:
    """Train the autoencoder, and return its files. It saves to `state` as it goes, and resumes to the same bits."""
    data, mesh = _widened(chunks), Mesh.create("codec", RoleConfig())
    specs = autoencoder.parameter_specs(config)
    saved = mesh.shard_weights(safetensors.numpy.load_file(state) if state.exists() else {})
    done = int(saved.get("oat.updates", saved.get(FORMAT_1_COUNT, 0)))
    first = scope(saved, "current") or mesh.shard_weights(initialise(specs, config.seed))
    train_state = TrainState({"oat": ParameterGroup.adamw(specs, config.optimizer)}, first, saved, mesh)
    gradient = mesh.jit(jax.value_and_grad(functools.partial(autoencoder.loss, config)))
    for step in tqdm(range(done + 1, config.steps + 1), "oat", config.steps, initial=done, disable=None):
        rng = np.random.default_rng([config.seed, step])
        batch = data[rng.integers(len(data), size=config.batch_size)]
        key = rng.integers(2**32, size=2, dtype=np.uint32)
        loss, gradients = gradient(train_state.weights, batch, key)
        if train_state.apply(gradients, step)["skipped"]:
            raise JobError(f"the update of step {step} was not finite; lower optimizer.learning_rate")
        if step % SAVE_EVERY == 0:
            current = {f"current.{name}": value for name, value in train_state.weights.items()}
            arrays = jax.device_get(train_state.optimizer_arrays() | current)
            files.write_atomic(files.path(state), safetensors.numpy.save(arrays))
            log.info("oat step %d of %d: loss %.4g", step, config.steps, loss)
    weights = safetensors.numpy.save(jax.device_get(train_state.weights))
    return {SETTINGS: config.model_dump_json(indent=1).encode(), WEIGHTS: weights}


def _widened(chunks: Sequence[Chunk]) -> Float[np.ndarray, "B steps size"]:
    return np.stack([windows.widen(chunk, ACTION_SIZE) for chunk in chunks])
