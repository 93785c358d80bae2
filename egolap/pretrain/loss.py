"""The pre-training objective."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from egolap.config.jobs import PretrainConfig
from egolap.config.model import ModelConfig
from egolap.model import expert, trunk, vision
from egolap.model.layers import Weights
from egolap.pretrain.augment import augment
from egolap.pretrain.examples import TEXT_BUCKET, Examples


def sample_losses(
    model: ModelConfig, config: PretrainConfig, weights: Weights, batch: Examples
) -> tuple[Float[Array, " B"], Float[Array, " B"]]:
    """Each sample's text loss and flow loss. Both read one prefix."""
    remat = config.learner.remat
    batch = jax.tree.map(jnp.asarray, batch)
    pixels, cameras, prompt, live = map(jnp.asarray, batch.views)
    pixels = jax.vmap(functools.partial(augment, config.augmentation))(batch.augmentation_keys, pixels.astype(float))
    pixels *= ~batch.blank[..., None, None, None]
    inputs = vision.observe(model.vision, weights, pixels, cameras, prompt, live, remat)
    prefix = trunk.encode_prefix(model.trunk, weights, inputs, remat)
    offsets = jnp.arange(batch.text.shape[1])[None, None]
    causal = offsets[..., None, :] <= offsets[..., None]
    states, _ = trunk.run_text(
        weights, prefix.before(batch.text[:, 0]), batch.text[:, None], offsets, causal, remat=remat
    )
    errors = _cross_entropy(weights, states[:, 0], batch.labels, remat)
    text = jnp.mean(errors, axis=1, where=batch.supervised)
    return text, expert.flow_loss(model, weights, prefix, batch.actions, batch.noise, batch.time, remat)


def accumulate(
    model: ModelConfig, config: PretrainConfig, total: Weights, weights: Weights, batch: Examples
) -> tuple[Weights, dict[str, Array]]:
    """Add one microbatch's part of the gradient of Eq. 2 to `total`."""

    def loss(weights: Weights) -> tuple[Array, dict[str, Array]]:
        text, flow = (losses.sum() / config.batch_size for losses in sample_losses(model, config, weights, batch))
        value = config.text_weight * text + flow
        return value, {"loss": value, "text_loss": text, "flow_loss": flow}

    gradients, metrics = jax.grad(loss, has_aux=True)(weights)
    return jax.tree.map(jnp.add, total, gradients), metrics


def _cross_entropy(
    weights: Weights, states: Float[Array, "B N D"], labels: Array, chunked: bool
) -> Float[Array, "B N"]:
    """If `chunked`, only a few tokens' logits exist at a time, in the backward pass too."""

    def errors(part: tuple[Array, Array]) -> Array:
        logits = trunk.logits(weights, part[0])
        return jax.nn.logsumexp(logits, axis=-1) - jnp.take_along_axis(logits, part[1][..., None], axis=-1)[..., 0]

    if not chunked:
        return errors((states, labels))
    parts = (x.reshape(len(x), -1, TEXT_BUCKET, *x.shape[2:]).swapaxes(0, 1) for x in (states, labels))
    return jax.lax.map(jax.checkpoint(errors), tuple(parts)).swapaxes(0, 1).reshape(labels.shape)
