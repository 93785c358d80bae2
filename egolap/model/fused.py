"""Attention as one call to JAX's fused kernel, which is cuDNN's on a GPU. The scores are then never stored."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

ENABLED = jax.make_user_context(default_value=False)  # part of the key under which JAX caches a trace
ALIGNMENT = 8  # cuDNN's backward pass wants lengths that are even, at the least


def attend(
    queries: Float[Array, "B R N H F"],
    own: tuple[Float[Array, "B K R N F"], ...] | None,
    own_mask: Bool[Array, "#B #R #N N"] | None,
    shared: tuple[Float[Array, "B K P F"], ...] | None,
    shared_mask: Bool[Array, "B P"] | None,
) -> Float[Array, "B R N H*F"]:
    """Rows that share keys become one sequence after those keys, with a mask that keeps the rows apart."""
    b, r, n, h, f = queries.shape
    if own is None:
        assert shared is not None
        seen = None if shared_mask is None else shared_mask[:, None].repeat(r * n, axis=1)
        mixed = _kernel(queries.reshape(b, r * n, h, f), shared[0].swapaxes(1, 2), shared[1].swapaxes(1, 2), seen)
        return mixed.reshape(b, r, n, h * f)
    mask = None if own_mask is None else jnp.broadcast_to(own_mask, (b, r, n, n))
    keys = [jnp.moveaxis(x, 1, 3) for x in own]
    if shared is None:
        mask = None if mask is None else mask.reshape(b * r, n, n)
        queries, keys[0], keys[1] = (x.reshape(b * r, n, -1, f) for x in (queries, *keys))
        return _kernel(queries, keys[0], keys[1], mask).reshape(b, r, n, h * f)
    within = jnp.ones((b, r, n, n), bool) if mask is None else mask
    apart = (within[:, :, :, None] & jnp.eye(r, dtype=bool)[:, None, :, None]).reshape(b, r * n, r * n)
    seen = jnp.ones((b, shared[0].shape[2]), bool) if shared_mask is None else shared_mask
    mask = jnp.concatenate([seen[:, None].repeat(r * n, axis=1), apart], axis=-1)
    keys = [
        jnp.concatenate([s.swapaxes(1, 2), x.reshape(b, r * n, -1, f)], 1) for s, x in zip(shared, keys, strict=True)
    ]
    return _kernel(queries.reshape(b, r * n, h, f), keys[0], keys[1], mask).reshape(b, r, n, h * f)


def _kernel(
    queries: Float[Array, "B N H F"],
    keys: Float[Array, "B M K F"],
    values: Float[Array, "B M K F"],
    mask: Bool[Array, "B N M"] | None,
) -> Float[Array, "B N H F"]:
    (b, n), m = queries.shape[:2], keys.shape[1]
    q, k, v = (jnp.pad(x, [(0, 0), (0, -x.shape[1] % ALIGNMENT), (0, 0), (0, 0)]) for x in (queries, keys, values))
    if mask is not None or m % ALIGNMENT:
        mask = jnp.pad(
            jnp.ones((b, n, m), bool) if mask is None else mask, [(0, 0), (0, -n % ALIGNMENT), (0, 0)], "edge"
        )
        mask = jnp.pad(mask, [(0, 0), (0, 0), (0, -m % ALIGNMENT)])[:, None]
    on_gpu = jax.default_backend() == "gpu" and queries.dtype == jnp.bfloat16
    return jax.nn.dot_product_attention(q, k, v, mask=mask, implementation="cudnn" if on_gpu else "xla")[:, :n]
