"""The model's steps, joined as the sampler joins them."""

import jax.numpy as jnp

from egolap.model import decoding, trunk, vision


def encode(model, weights, batch):
    return trunk.encode_prefix(model.trunk, weights, vision.observe(model.vision, weights, *batch))


def generate(model, marker, weights, batch, uniforms, temperature=1.0, **options):
    prefix = encode(model, weights, batch)
    return prefix, decoding.decode(model.trunk, weights, prefix, jnp.array(marker), uniforms, temperature, **options)
