"""The image augmentation of §4.6."""

import augmax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from egolap.config.supervised import AugmentationConfig

LUMA = (0.299, 0.587, 0.114)


def augment(
    config: AugmentationConfig, key: UInt32[Array, " 2"], images: Float[Array, "C S S 3"]
) -> Float[Array, "C S S 3"]:
    """Crop, rotate and recolour pixels in [0, 255] at random. One sample's cameras get the same changes."""
    size, (chain_key, saturation_key) = images.shape[1], jax.random.split(key)
    if config.shift:
        images = _shift(jax.random.fold_in(key, 2), images, config.shift)
    crop = int(config.crop * size)
    steps = [augmax.RandomCrop(crop, crop), augmax.Resize(size, size)] if crop < size else []
    if config.rotation_deg:
        steps.append(augmax.Rotate((-config.rotation_deg, config.rotation_deg)))
    if config.colour:
        steps.append(augmax.ColorJitter(brightness=config.colour, contrast=config.colour, saturation=0, hue=0, p=1))
    if not steps:
        return images
    images = jax.vmap(augmax.Chain(*steps), in_axes=(None, 0))(chain_key, images / 255)
    # Augmax 0.4 computes its saturation jitter and discards the result.
    grey = sum(share * images[..., channel, None] for channel, share in enumerate(LUMA))
    saturation = jax.random.uniform(saturation_key, minval=1 - config.colour, maxval=1 + config.colour)
    return 255 * jnp.clip(grey + saturation * (images - grey), 0, 1)


def _shift(key: UInt32[Array, " 2"], images: Float[Array, "C S S 3"], most: int) -> Float[Array, "C S S 3"]:
    """Move the images by whole pixels, and repeat their edges."""
    size = images.shape[1]
    rows, columns = jnp.clip(jnp.arange(size) + jax.random.randint(key, (2, 1), -most, most + 1), 0, size - 1)
    return images[:, rows][:, :, columns]
