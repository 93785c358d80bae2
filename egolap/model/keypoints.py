"""Keypoint tokens: where in an image each of a few learnt colours is, and which of them the instruction means.

A small transformer that starts from random weights takes very long to learn either from patches. These give it both
as nearly linear functions: a spatial softmax (Levine et al., 2016), and a mixing matrix that the words add up to.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from egolap.config.model import PAD
from egolap.model.layers import Weights, linear
from egolap.model.matmul import EXACT

SHARPNESS = 8.0  # the inverse temperature of the spatial softmax
MIXING_GAIN = 4.0  # so that the words' tables, which start at zero, learn as fast as the kernels
LEAST_VARIANCE = 1e-3


def encode(
    weights: Weights, images: Float[Array, "B C S S 3"], instruction: Int[Array, "B L"]
) -> Float[Array, "B C K D"]:
    """Encodes pixels in [-1, 1] as K tokens for each image."""
    found = moments(weights["colours"].astype(jnp.float32), images)
    mixing = mixing_matrix(weights["word_mixing"].astype(jnp.float32), instruction)
    mixed = jnp.einsum("bjk,bckm->bcjm", mixing, found, precision=EXACT)
    return linear(weights, "keypoints", mixed)


def moments(colours: Float[Array, "K 3"], images: Float[Array, "B C S S 3"]) -> Float[Array, "B C K 6"]:
    """Describes the distribution softmax(SHARPNESS · colour · pixel) over each image, for each of the colours.

    The six numbers are its mean in x and y, its deviation in both, their correlation, and how strong the colour is.
    Each is scaled to about unit size.
    """
    batch, cameras, size = images.shape[:3]
    y, x = (axis.ravel() for axis in np.meshgrid(*[np.linspace(-1, 1, size)] * 2, indexing="ij"))
    monomials = jnp.asarray(np.stack([np.ones_like(x), x, y, x * x, y * y, x * y], axis=1), jnp.float32)
    planes = images.reshape(batch * cameras, size * size, 3).mT
    # Three products fuse with the exponential, where a matmul over so short an axis would be a slow pass of its own.
    logits = SHARPNESS * sum(colours[None, :, channel, None] * planes[:, None, channel] for channel in range(3))
    peak = jax.lax.stop_gradient(jnp.max(logits, axis=-1, keepdims=True))
    sums = jnp.matmul(jnp.exp(logits - peak).reshape(-1, size * size), monomials, precision=EXACT)

    mean_x, mean_y, mean_xx, mean_yy, mean_xy = (sums[:, 1:] / sums[:, :1]).T
    deviation_x = jnp.sqrt(jnp.maximum(mean_xx - mean_x**2, 0) + LEAST_VARIANCE)
    deviation_y = jnp.sqrt(jnp.maximum(mean_yy - mean_y**2, 0) + LEAST_VARIANCE)
    correlation = (mean_xy - mean_x * mean_y) / (deviation_x * deviation_y)
    strength = (jnp.log(sums[:, 0] / size**2) + peak.ravel()) / SHARPNESS
    scaled = [3 * mean_x, 3 * mean_y, 4 * deviation_x - 1, 4 * deviation_y - 1, correlation, 2 * (strength - 1)]
    return jnp.stack(scaled, axis=-1).reshape(batch, cameras, len(colours), len(scaled))


def mixing_matrix(tables: Float[Array, "V 2 K K"], instruction: Int[Array, "B L"]) -> Float[Array, "B K K"]:
    """Adds up a matrix for each of the instruction's tokens, from the identity.

    A token's second matrix counts more the later it comes, which tells "red on blue" from "blue on red".
    """
    lateness = np.clip((np.arange(instruction.shape[1]) - 2) / 4, 0, 2)[:, None, None]
    by_token = tables[instruction, 0] + tables[instruction, 1] * lateness
    total = jnp.sum(by_token, axis=1, where=(instruction != PAD)[..., None, None])
    return jnp.eye(tables.shape[-1]) + MIXING_GAIN * total
