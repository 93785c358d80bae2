"""The matrix product, arranged so that a CPU uses its fastest kernels, in the backward pass too.

XLA's CPU back end widens bfloat16 to float32, at half the speed, if an operand comes straight from a transposition.
So a transposed right operand is named in the product itself, and a transposed left one is copied first.
"""

import functools

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier, platform_dependent
from jaxtyping import Array, Float

from egolap import process

EXACT = "highest"  # or float32 would be multiplied in bfloat16 on a TPU, and in TF32 on a GPU


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul(
    x: Float[Array, "*batch M K"], y: Float[Array, "*batch _ _"], transposed: bool = False
) -> Float[Array, "*batch M N"]:
    """Computes xy, or xyᵀ if `transposed`, with a float32 result whatever the operands' precision."""
    return _product(x, y, transposed)


def _product(x: Array, y: Array, transposed: bool = False) -> Array:
    subscripts = "...mk,...nk->...mn" if transposed else "...mk,...kn->...mn"
    product = functools.partial(jnp.einsum, subscripts, preferred_element_type=jnp.float32)
    if jnp.result_type(x, y) == jnp.float32:
        return product(x, y, precision=EXACT)
    if process.cpu_has_bfloat16():
        return product(x, y)
    # Emulating bfloat16 takes up to four times as long as float32, which holds the same products exactly.
    return platform_dependent(
        x, y, cpu=lambda x, y: product(x.astype(jnp.float32), y.astype(jnp.float32)), default=product
    )


def _forward(x: Array, y: Array, transposed: bool) -> tuple[Array, tuple[Array, Array]]:
    return matmul(x, y, transposed), (x, y)


@functools.partial(jax.jit, static_argnums=0)  # so that each shape is traced once
def _backward(transposed: bool, operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, y = operands
    cotangent = cotangent.astype(x.dtype)
    dx = _product(cotangent, y, not transposed)
    dy = platform_dependent(x, cotangent, cpu=_transpose_first, default=lambda x, z: _product(x.mT, z))
    return dx.astype(x.dtype), (dy.mT if transposed else dy).astype(y.dtype)


def _transpose_first(x: Float[Array, "*batch M K"], z: Float[Array, "*batch M N"]) -> Float[Array, "*batch K N"]:
    """Computes xᵀz. XLA's fast CPU kernels take no transposed left operand, so the smaller is transposed in memory."""
    if x.shape[-1] > z.shape[-1]:
        return _transpose_first(z, x).mT
    # Without the barriers, the compiler folds the transposes back in.
    copy = optimization_barrier(x.mT.ravel()).reshape(x.mT.shape)
    return optimization_barrier(_product(copy, z))


matmul.defvjp(_forward, _backward)
