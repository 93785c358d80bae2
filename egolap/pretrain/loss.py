"""The pre-training objective."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from egolap.config.jobs import PretrainConfig
from egolap.config.model import ModelConfig
from egolap.model import expert, head, trunk, vision
from egolap.model.layers import Weights
from egolap.pretrain.augment import augment
from egolap.pretrain.examples import Examples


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
    nodes = jnp.broadcast_to(offsets[0], batch.labels.shape)
    text = -jnp.mean(head.logprobs(weights, states[:, 0], nodes, batch.labels), axis=1, where=batch.supervised)
    if not config.flow_weight:
        return text, jnp.zeros_like(text)
    prefix = jax.lax.stop_gradient(prefix) if config.insulation else prefix
    return text, expert.flow_loss(model, weights, prefix, batch.actions, batch.noise, batch.time, remat)


def accumulate(
    model: ModelConfig, config: PretrainConfig, total: Weights, weights: Weights, batch: Examples
) -> tuple[Weights, dict[str, Array]]:
    """Add one microbatch's part of the gradient of Eq. 2 to `total`."""

    def loss(weights: Weights) -> tuple[Array, dict[str, Array]]:
        text, flow = (losses.sum() / config.batch_size for losses in sample_losses(model, config, weights, batch))
        value = config.text_weight * text + config.flow_weight * flow
        return value, {"loss": value, "text_loss": text, "flow_loss": flow}

    gradients, metrics = jax.grad(loss, has_aux=True)(weights)
    return jax.tree.map(jnp.add, total, gradients), metrics
