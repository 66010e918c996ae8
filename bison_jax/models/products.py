"""Computes matrix products in float32 or bfloat16, in the form that each platform runs fastest.

`dtype` is the type that the operands are rounded to. Every result is float32.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_MAX_TOKENS_FOR_WEIGHT_ON_LEFT = 64
_QUERIES_IN_CACHED_STEP = 2  # where a block is one slot

_Operands = tuple[Array, Array]


@functools.partial(jax.jit, static_argnums=0)
def linear(dtype: str, x: Array, weight: Array) -> Array:
    """Multiplies x [..., in] by weight [out, in]."""
    rows = x.reshape(-1, x.shape[-1])
    result_shape = (*x.shape[:-1], -1)

    def plain() -> Array:
        return product(dtype, "...i,oi->...o", x, weight)

    def weight_on_the_left() -> Array:
        # A CPU repacks the right operand for every product, which does not pay for a few tokens.
        # The barriers keep XLA from swapping the operands back.
        columns = jax.lax.optimization_barrier(rows.T)
        transposed = jax.lax.optimization_barrier(product(dtype, "oi,it->ot", weight, columns))
        return transposed.T.reshape(result_shape)

    def bfloat16_on_cpu() -> Array:
        operands = rows.astype(jnp.float32), weight.astype(jnp.float32)
        return _cpu_linear(*operands).reshape(result_shape)

    if dtype == "bfloat16":
        return jax.lax.platform_dependent(cpu=bfloat16_on_cpu, default=plain)
    token_count = rows.shape[0]
    is_symbolic = not isinstance(token_count, int)  # as in an export
    if is_symbolic or token_count > _MAX_TOKENS_FOR_WEIGHT_ON_LEFT:
        return plain()
    return jax.lax.platform_dependent(cpu=weight_on_the_left, default=plain)


def attention_scores(dtype: str, queries: Array, keys: Array) -> Array:
    """Returns the dot product of each query with each key. Both are [B, heads, tokens, size]."""

    def all_at_once(queries: Array) -> Array:
        return product(dtype, "bhqd,bhkd->bhqk", queries, keys)

    def one_by_one(queries: Array) -> Array:
        # A CPU repacks the keys for a product with a matrix, but not for one with a vector.
        single_queries = jnp.split(queries, _QUERIES_IN_CACHED_STEP, axis=2)
        return jnp.concatenate([all_at_once(query) for query in single_queries], axis=2)

    if queries.shape[2] != _QUERIES_IN_CACHED_STEP:
        return all_at_once(queries)
    return jax.lax.platform_dependent(queries, cpu=one_by_one, default=all_at_once)


def product(dtype: str, subscripts: str, a: Array, b: Array) -> Array:
    """Computes an einsum of two arrays."""
    a = a.astype(dtype)
    b = b.astype(dtype)
    if dtype == "float32":
        # By default, TPUs and recent GPUs would round the operands.
        return jnp.einsum(subscripts, a, b, precision=jax.lax.Precision.HIGHEST)

    def in_float32(a: Array, b: Array) -> Array:
        # XLA for CPUs has no bfloat16 product for most shapes. This gives the same sums.
        return jnp.einsum(subscripts, a.astype(jnp.float32), b.astype(jnp.float32))

    in_bfloat16 = functools.partial(_bfloat16_einsum, subscripts)
    return jax.lax.platform_dependent(a, b, cpu=in_float32, default=in_bfloat16)


# bfloat16 on accelerators.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _bfloat16_einsum(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def _bfloat16_einsum_forward(subscripts: str, a: Array, b: Array) -> tuple[Array, _Operands]:
    return _bfloat16_einsum(subscripts, a, b), (a, b)


def _bfloat16_einsum_backward(subscripts: str, operands: _Operands, cotangent: Array) -> _Operands:
    """Rounds the cotangent, which is float32 and would make the backward products float32 too."""
    a, b = operands
    _, pull_back = jax.vjp(functools.partial(jnp.einsum, subscripts), a, b)
    return pull_back(cotangent.astype(a.dtype))


_bfloat16_einsum.defvjp(_bfloat16_einsum_forward, _bfloat16_einsum_backward)


# bfloat16 on CPUs. Those with instructions for it multiply up to twice as fast as in float32.


@jax.custom_vjp
def _cpu_linear(rows: Array, weight: Array) -> Array:
    """Multiplies rows [tokens, in] by weight [out, in]. They and their gradients are float32."""
    result, _ = _cpu_linear_forward(rows, weight)
    return result


def _cpu_linear_forward(rows: Array, weight: Array) -> tuple[Array, _Operands]:
    rows = rows.astype(jnp.bfloat16)
    weight = weight.astype(jnp.bfloat16)
    return _cpu_product(rows, weight, axis=1), (rows, weight)


def _cpu_linear_backward(operands: _Operands, cotangent: Array) -> _Operands:
    rows, weight = operands
    cotangent = cotangent.astype(jnp.bfloat16)
    rows_gradient = _cpu_product(cotangent, weight, axis=0)
    weight_gradient = _cpu_product(cotangent.T, rows, axis=0)
    return rows_gradient, weight_gradient


_cpu_linear.defvjp(_cpu_linear_forward, _cpu_linear_backward)


def _cpu_product(a: Array, b: Array, axis: int) -> Array:
    """Contracts the columns of `a` with that axis of `b`, in bfloat16 if this CPU can."""
    # Every platform's branch is traced, so an accelerator's host would else run the trials too.
    if jax.default_backend() != "cpu" or not _cpu_has_product(a.shape, b.shape, axis):
        a = a.astype(jnp.float32)
        b = b.astype(jnp.float32)
    return _isolated_product(a, b, axis)


def _isolated_product(a: Array, b: Array, axis: int) -> Array:
    # The barrier keeps XLA from folding a neighbouring operation into the product. That would give
    # another form than the one that was tried, and XLA may lack it.
    # The operands pass it flat, or a transposed one keeps its old order in memory, and XLA then
    # multiplies in float32.
    flat_a, flat_b = jax.lax.optimization_barrier((a.ravel(), b.ravel()))
    a = flat_a.reshape(a.shape)
    b = flat_b.reshape(b.shape)
    contracted_axes = ((1,), (axis,))
    batch_axes = ((), ())
    return jax.lax.dot_general(
        a, b, (contracted_axes, batch_axes), preferred_element_type=jnp.float32
    )


@functools.cache
def _cpu_has_product(a_shape: tuple[int, ...], b_shape: tuple[int, ...], axis: int) -> bool:
    """Returns whether XLA can run this bfloat16 product on the CPU.

    That depends on the shapes, the processor and JAX's version, and shows only in a trial.
    """
    a = np.zeros(a_shape, jnp.bfloat16)
    b = np.zeros(b_shape, jnp.bfloat16)
    try:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            # It is compiled by hand, so that it runs at once even while the caller is being traced.
            program = jax.jit(_isolated_product, static_argnums=2).lower(a, b, axis).compile()
            program(a, b).block_until_ready()
    except RuntimeError:
        return False
    return True
