"""The SigLIP vision encoder (Zhai et al., 2023), and the projector into the trunk's width."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from egolap.config.model import FEATURE, STEM_SIZE, VisionConfig
from egolap.model import keypoints
from egolap.model.layers import Weights, linear, rms, scope, self_attention
from egolap.model.trunk import PrefixInputs
from egolap.model.weights import MAX_CAMERAS

STEM_GAIN = 2.0  # pixels vary by about a half


def observe(
    config: VisionConfig,
    weights: Weights,
    pixels: Shaped[np.ndarray | Array, "B C S S 3"],
    cameras: Bool[np.ndarray | Array, "B C"],
    prompt: Int[np.ndarray | Array, "B L"],
    prompt_mask: Bool[np.ndarray | Array, "B L"],
    state: Float[np.ndarray | Array, "B state"] | None = None,
    instruction: Int[np.ndarray | Array, "B L"] | None = None,
    encoded: Shaped[np.ndarray | Array, "B I D"] | None = None,
    remat: bool = False,
) -> PrefixInputs:
    """Encodes the images, and joins them with the prompt as the trunk's inputs. `cameras` marks those present.

    `encoded` is what `encode_images` gives for these pixels, if that is known already.
    """
    batch, count = cameras.shape
    if encoded is None:
        encoded = encode_images(config, weights, jnp.asarray(pixels, jnp.float32), remat, instruction)
    images = jnp.reshape(encoded, (batch, count, config.image_tokens, -1))
    images = jnp.pad(images, [(0, 0), (0, 0), (len(config.before_image), len(config.after_image)), (0, 0)])
    parts = [images.reshape(batch, -1, images.shape[-1])]
    if state is not None:
        parts.insert(0, linear(weights, "vision.state", jnp.asarray(state, images.dtype))[:, None])
    features = jnp.pad(jnp.concatenate(parts, axis=1), [(0, 0), (len(config.opening), 0), (0, 0)])
    masks = [jnp.ones((batch, config.tokens(0)), bool), cameras.repeat(images.shape[2], axis=1), prompt_mask]
    return PrefixInputs(features, prompt, jnp.concatenate(masks, axis=1), template(config, *features.shape[:2]))


def template(config: VisionConfig, batch: int, length: int) -> Int[np.ndarray, "B I"] | None:
    """Returns the chat template's tokens among `length` rows of features, or None if it has none there."""
    ids = np.array(config.template(MAX_CAMERAS)[:length], np.int32)
    return None if (ids == FEATURE).all() else np.tile(ids, (batch, 1))


def encode_images(
    config: VisionConfig,
    weights: Weights,
    images: Float[Array, "B C S S 3"],
    remat: bool = False,
    instruction: Int[np.ndarray | Array, "B L"] | None = None,
) -> Float[Array, "B I D"]:
    """Encodes pixels in [0, 255] as image tokens, camera after camera. Only keypoints need the `instruction`."""
    weights = scope(weights, "vision")
    b, c = images.shape[:2]
    pixels, patch = images / 127.5 - 1, config.patch_size
    if config.stem_width:
        pixels = jax.nn.relu(STEM_GAIN * linear(weights, "stem", _squares(pixels, STEM_SIZE)))
        patch //= STEM_SIZE
    x = linear(weights, "patch", _squares(pixels, patch).reshape(b, c, config.patches, -1)) + weights["position"]
    if config.keypoints:
        tokens = keypoints.encode(weights, images / 127.5 - 1, jnp.asarray(instruction)) + weights["keypoint_position"]
        x = jnp.concatenate([x, tokens], axis=2) + weights["camera"][:c, None]
    x = x.astype(weights["position"].dtype)
    block = jax.checkpoint(_block, static_argnums=0) if remat else _block
    for layer in range(config.layers):
        x = block(config.heads, scope(weights, str(layer)), x)
    x = _layer_norm(weights, "norm", x)
    if config.pixel_shuffle > 1:
        side = config.image_size // config.patch_size
        x = _squares(x.reshape(b, c, side, side, -1), config.pixel_shuffle).reshape(b, c, config.image_tokens, -1)
    return linear(weights, "projector", x).reshape(b, c * x.shape[2], -1)


def _squares(grid: Float[Array, "B C S S D"], size: int) -> Float[Array, "B C side side joined"]:
    """Joins each `size` × `size` square of a grid into one vector."""
    b, c, side = *grid.shape[:2], grid.shape[2] // size
    return grid.reshape(b, c, side, size, side, size, -1).swapaxes(3, 4).reshape(b, c, side, side, -1)


def _block(heads: int, block: Weights, x: Float[Array, "B C N D"]) -> Float[Array, "B C N D"]:
    x += self_attention(block, heads, _layer_norm(block, "attention_norm", x))
    hidden = jax.nn.gelu(linear(block, "up", _layer_norm(block, "mlp_norm", x)))
    return x + linear(block, "down", hidden)


def _layer_norm(weights: Weights, name: str, x: Float[Array, "*shape D"]) -> Float[Array, "*shape D"]:
    centred = x - x.mean(-1, keepdims=True, dtype=jnp.float32)
    return (rms(centred) * weights[f"{name}.scale"] + weights[f"{name}.bias"]).astype(x.dtype)
