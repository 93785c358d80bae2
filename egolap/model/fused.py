"""Attention as one call to JAX's fused kernel, which is cuDNN's on a GPU. The scores are then never stored."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from egolap.errors import UserError
from egolap.model.matmul import EXACT

ENABLED = jax.make_user_context(default_value=False)  # part of the key under which JAX caches a trace
ALIGNMENT = 8  # cuDNN's backward pass wants lengths that are even, at the least


def attend(
    queries: Float[Array, "B R N H F"],
    own: tuple[Float[Array, "B K R N F"], ...] | None,
    own_mask: Bool[Array, "#B #R #N N"] | None,
    shared: tuple[Float[Array, "B K P F"], ...] | None,
    shared_mask: Bool[Array, "B P"] | None,
) -> Float[Array, "B R N H*F"]:
    """Computes what `layers.attend` does without a cache, in the fused kernel.

    Rows that share keys become one sequence after those keys, with a block-diagonal mask that keeps the rows apart.
    """
    b, r, n, h, f = queries.shape
    if own is None:
        assert shared is not None
        mask = None if shared_mask is None else shared_mask[:, None].repeat(r * n, axis=1)
        queries = queries.reshape(b, r * n, h, f)
        keys, values = (x.swapaxes(1, 2) for x in shared)
        return _kernel(queries, keys, values, mask).reshape(b, r, n, h * f)

    if own_mask is not None:
        own_mask = jnp.broadcast_to(own_mask, (b, r, n, n))
    keys, values = (jnp.moveaxis(x, 1, 3) for x in own)
    if shared is None:
        mask = None if own_mask is None else own_mask.reshape(b * r, n, n)
        queries, keys, values = (x.reshape(b * r, n, -1, f) for x in (queries, keys, values))
        return _kernel(queries, keys, values, mask).reshape(b, r, n, h * f)

    if own_mask is None:
        own_mask = jnp.ones((b, r, n, n), bool)
    block_diagonal = (own_mask[:, :, :, None] & jnp.eye(r, dtype=bool)[:, None, :, None]).reshape(b, r * n, r * n)
    if shared_mask is None:
        shared_mask = jnp.ones((b, shared[0].shape[2]), bool)
    mask = jnp.concatenate([shared_mask[:, None].repeat(r * n, axis=1), block_diagonal], axis=-1)
    keys = jnp.concatenate([shared[0].swapaxes(1, 2), keys.reshape(b, r * n, -1, f)], axis=1)
    values = jnp.concatenate([shared[1].swapaxes(1, 2), values.reshape(b, r * n, -1, f)], axis=1)
    return _kernel(queries.reshape(b, r * n, h, f), keys, values, mask).reshape(b, r, n, h * f)


def _kernel(
    queries: Float[Array, "B N H F"],
    keys: Float[Array, "B M K F"],
    values: Float[Array, "B M K F"],
    mask: Bool[Array, "B N M"] | None,
) -> Float[Array, "B N H F"]:
    """Pads the sequences to `ALIGNMENT` and calls the kernel."""
    b, n = queries.shape[:2]
    m = keys.shape[1]
    q, k, v = (jnp.pad(x, [(0, 0), (0, -x.shape[1] % ALIGNMENT), (0, 0), (0, 0)]) for x in (queries, keys, values))
    if mask is None and m % ALIGNMENT:
        mask = jnp.ones((b, n, m), bool)
    if mask is not None:
        # A padding query sees what the last real one does, and no query sees a padding key.
        mask = jnp.pad(mask, [(0, 0), (0, -n % ALIGNMENT), (0, 0)], "edge")
        mask = jnp.pad(mask, [(0, 0), (0, 0), (0, -m % ALIGNMENT)])[:, None]
    if jax.default_backend() != "gpu" or queries.dtype != jnp.bfloat16:
        with jax.default_matmul_precision(EXACT):
            return jax.nn.dot_product_attention(q, k, v, mask=mask, implementation="xla")[:, :n]
    try:
        return jax.nn.dot_product_attention(q, k, v, mask=mask, implementation="cudnn")[:, :n]
    except NotImplementedError as error:  # above all for heads over 128 wide, as PaliGemma's, on a GPU before Hopper
        raise UserError(
            f"cuDNN's fused attention refuses this model on this GPU ({error}); set attention=plain"
        ) from None
