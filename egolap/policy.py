"""Driving a robot from a checkpoint: one prefix pass and ten Euler steps, with no text decoded."""

import functools
from collections.abc import Mapping

import jax
import numpy as np
from jaxtyping import Array, Float, UInt8

from egolap import files
from egolap.checkpoints import manifest, store
from egolap.config.model import ACTION_SIZE, CHUNK_STEPS, ModelConfig
from egolap.data import loader
from egolap.data.episode import CAMERAS, Camera
from egolap.data.images import letterbox
from egolap.errors import UserError
from egolap.language.prompt import write_prompt
from egolap.language.tokens import Codec
from egolap.model import expert, trunk, vision
from egolap.model.layers import Weights


def act(model: ModelConfig, weights: Weights, views: loader.Views, noise: Float[Array, "B steps size"]) -> expert.Chunk:
    prefix = trunk.encode_prefix(model.trunk, weights, vision.observe(model.vision, weights, *views))
    return expert.integrate(model, weights, prefix, noise)


class Policy:
    def __init__(self, checkpoint: files.PathLike, precision: str = "float32", seed: int = 0) -> None:
        found = manifest.find(checkpoint)
        self._card, self._codec = found.card, Codec(found.card.tokenizer, found.card.conventions)
        tensors = store.load(found.folder / manifest.WEIGHTS)
        self._weights = jax.device_put({name: tensor.astype(precision) for name, tensor in tensors.items()})
        self._act, self._rng = jax.jit(functools.partial(act, found.card.model)), np.random.default_rng(seed)

    def infer(
        self,
        instruction: str,
        images: Mapping[Camera, UInt8[np.ndarray, "height width 3"]],
        state: Float[np.ndarray, " state"],
    ) -> Float[np.ndarray, "steps action"]:
        """The next second's chunk in physical units. `state` and the result are as in a prepared set."""
        state, known = np.asarray(state, np.float32), self._card.embodiments.values()
        robot = next((each for each in known if state.shape == (len(each.statistics.state.low),)), None)
        if robot is None or not np.isfinite(state).all():
            raise UserError(f"state must be ten finite numbers for each arm of: {', '.join(self._card.embodiments)}")
        if not images or not set(images) <= set(CAMERAS):
            raise UserError(f"images needs at least one of, and nothing but: {', '.join(CAMERAS)}")
        if any(each.dtype != np.uint8 or each.shape[2:] != (3,) or not each.size for each in images.values()):
            raise UserError("each image must be a uint8 array of shape (height, width, 3)")
        size, statistics = self._card.model.vision.image_size, robot.statistics
        pixels = np.stack([letterbox(images[camera], size) for camera in CAMERAS if camera in images])
        prompt = self._codec.prompt(write_prompt(instruction, robot.frame, statistics.state.normalise(state)))
        views = loader.Views(*loader.pad([pixels]), *loader.pad([prompt], loader.PROMPT_BUCKET))
        chunk = self._act(self._weights, views, self._rng.standard_normal((1, CHUNK_STEPS, ACTION_SIZE), np.float32))
        # Training saw nothing outside [-1, 1], so a robot is never sent further than the demonstrations went.
        return statistics.actions.restore(np.asarray(chunk)[0, :, : len(statistics.actions.low)].clip(-1, 1))
