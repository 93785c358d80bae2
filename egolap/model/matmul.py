"""The matrix product, with a backward pass that is quick on a CPU too."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


@jax.custom_vjp
def matmul(x: Float[Array, "*batch M K"], y: Float[Array, "*batch K N"]) -> Float[Array, "*batch M N"]:
    """Multiplies matrices, with a float32 result whatever the operands' precision."""
    return jnp.matmul(x, y, preferred_element_type=jnp.float32)


def _forward(x: Array, y: Array) -> tuple[Array, tuple[Array, Array]]:
    return matmul(x, y), (x, y)


@jax.jit  # so that each shape is traced once
def _backward(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, y = operands
    cotangent = cotangent.astype(x.dtype)
    dy = jax.lax.platform_dependent(x, cotangent, cpu=_transpose_first, default=lambda x, c: x.mT @ c)
    return cotangent @ y.mT, dy.astype(y.dtype)


def _transpose_first(x: Float[Array, "*batch M K"], z: Float[Array, "*batch M N"]) -> Float[Array, "*batch K N"]:
    """Computes xᵀz. XLA's fast CPU kernels take no transposed left operand, so the smaller is transposed in memory."""
    if x.shape[-1] > z.shape[-1]:
        return _transpose_first(z, x).mT
    barrier = jax.lax.optimization_barrier  # or the compiler folds the transposes back in
    return barrier(barrier(x.mT) @ z)


matmul.defvjp(_forward, _backward)
