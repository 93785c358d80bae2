"""The model's steps, joined as the sampler joins them."""

import jax.numpy as jnp

from egolap.model import decoding
from egolap.policy import encode


def generate(model, marker, weights, views, uniforms, temperature=1.0, **options):
    prefix = encode(model, weights, views)
    return prefix, decoding.decode(model.trunk, weights, prefix, jnp.array(marker), uniforms, temperature, **options)
