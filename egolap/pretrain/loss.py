"""The supervised objective: cross-entropy on text, and flow matching on actions."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from egolap.config.model import ModelConfig, TrunkConfig
from egolap.config.supervised import SupervisedConfig
from egolap.data.observation import ObservationBatch
from egolap.model import expert, head, trunk, vision
from egolap.model.layers import Weights
from egolap.pretrain.augment import augment
from egolap.pretrain.examples import Examples


def text_loss(
    config: TrunkConfig, weights: Weights, prefix: trunk.Prefix, batch: Examples, remat: bool
) -> Float[Array, " B"]:
    """Computes each example's mean of −log π(token | prefix, earlier tokens), over the tokens that get loss."""
    text, labels = jnp.asarray(batch.text), jnp.asarray(batch.labels)
    offsets = jnp.arange(text.shape[1])[None, None]
    causal = offsets[..., None, :] <= offsets[..., None]
    states, _ = trunk.run_text(
        config, weights, prefix.for_text(text[:, 0]), text[:, None], offsets, causal, remat=remat
    )
    nodes = jnp.broadcast_to(offsets[0], labels.shape)
    return -jnp.mean(head.logprobs(weights, states[:, 0], nodes, labels), axis=1, where=batch.loss_mask)


def example_losses(
    model: ModelConfig, config: SupervisedConfig, remat: bool, weights: Weights, batch: Examples
) -> tuple[Float[Array, " B"], Float[Array, " B"]]:
    """Computes each example's text loss and flow loss, from one prefix of its augmented observation."""
    batch = jax.tree.map(jnp.asarray, batch)
    pixels = jnp.asarray(batch.observations.pixels, float)
    pixels = jax.vmap(functools.partial(augment, config.augmentation))(batch.augmentation_keys, pixels)
    pixels *= ~batch.blank[..., None, None, None]
    augmented: ObservationBatch = batch.observations._replace(pixels=pixels)
    inputs = vision.observe(model.vision, weights, *augmented, remat=remat)
    prefix = trunk.encode_prefix(model.trunk, weights, inputs, remat)

    text = text_loss(model.trunk, weights, prefix, batch, remat) if config.text_weight else jnp.zeros(len(pixels))
    if not config.flow_weight:
        return text, jnp.zeros_like(text)
    if config.insulation:
        prefix = jax.lax.stop_gradient(prefix)
    actions, noise, time = map(jnp.asarray, (batch.actions, batch.noise, batch.time))
    return text, expert.flow_loss(model, weights, prefix, actions, noise, time, remat)


def accumulate(
    model: ModelConfig,
    config: SupervisedConfig,
    remat: bool,
    total: Weights,
    trainable: Weights,
    batch: Examples,
    frozen: Weights | None = None,
) -> tuple[Weights, dict[str, Array]]:
    """Adds one microbatch's part of the gradient of λ L_text + L_flow (Eq. 2) to `total`."""

    def loss(trainable: Weights) -> tuple[Array, dict[str, Array]]:
        text, flow = example_losses(model, config, remat, (frozen or {}) | trainable, batch)
        text, flow = text.sum() / config.batch_size, flow.sum() / config.batch_size
        value = config.text_weight * text + config.flow_weight * flow
        return value, {"loss": value, "text_loss": text, "flow_loss": flow}

    gradients, metrics = jax.grad(loss, has_aux=True)(trainable)
    return jax.tree.map(jnp.add, total, gradients), metrics
