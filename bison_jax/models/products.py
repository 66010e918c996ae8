"""Matrix products in float32 or bfloat16, in the forms that each platform runs fastest."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_FEW_TOKENS = 64


@functools.partial(jax.jit, static_argnums=0)
def linear(dtype: str, x: Array, weight: Array) -> Array:
    """x [..., in] times weight [out, in]."""
    rows = x.reshape(-1, x.shape[-1])

    def plain() -> Array:
        return product(dtype, "...i,oi->...o", x, weight)

    def weight_on_the_left() -> Array:
        """A CPU repacks the right operand for every product, which few tokens do not repay."""
        # The barriers keep XLA from swapping the two back.
        columns = jax.lax.optimization_barrier(rows.T)
        y = jax.lax.optimization_barrier(product(dtype, "oi,it->ot", weight, columns))
        return y.T.reshape(*x.shape[:-1], -1)

    def narrow() -> Array:
        return _cpu_linear(rows.astype(dtype), weight.astype(dtype)).reshape(*x.shape[:-1], -1)

    if dtype == "bfloat16":
        return jax.lax.platform_dependent(cpu=narrow, default=plain)
    if (
        not isinstance(count := rows.shape[0], int) or count > _FEW_TOKENS
    ):  # In an export it is open.
        return plain()
    return jax.lax.platform_dependent(cpu=weight_on_the_left, default=plain)


def scores(dtype: str, queries: Array, keys: Array) -> Array:
    """Of attention, from arrays [B, heads, tokens, size]."""
    against_keys = functools.partial(product, dtype, "bhqd,bhkd->bhqk", b=keys)

    def one_by_one(queries: Array) -> Array:
        """A CPU repacks the keys for a product with a matrix, but not for one with a vector."""
        return jnp.concatenate([against_keys(x) for x in jnp.split(queries, 2, axis=2)], axis=2)

    if queries.shape[2] != 2:  # Two are what a step from a cache has, in blocks of 1.
        return against_keys(queries)
    return jax.lax.platform_dependent(queries, cpu=one_by_one, default=against_keys)


def product(dtype: str, subscripts: str, a: Array, b: Array) -> Array:
    """With a float32 result."""
    a, b = a.astype(dtype), b.astype(dtype)
    if dtype == "float32":
        # Left alone, TPUs and recent GPUs would round the operands.
        return jnp.einsum(subscripts, a, b, precision=jax.lax.Precision.HIGHEST)

    def widened(a: Array, b: Array) -> Array:
        """The same sums. XLA for CPUs has no bfloat16 product for most shapes."""
        return jnp.einsum(subscripts, a.astype(jnp.float32), b.astype(jnp.float32))

    narrow = functools.partial(_narrow_product, subscripts)
    return jax.lax.platform_dependent(a, b, cpu=widened, default=narrow)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _narrow_product(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def _narrow_gradients(subscripts: str, operands: tuple[Array, Array], cotangent: Array) -> tuple:
    """By itself, the float32 cotangent would make the backward products float32 too."""
    _, pull_back = jax.vjp(functools.partial(jnp.einsum, subscripts), *operands)
    return pull_back(cotangent.astype(operands[0].dtype))


_narrow_product.defvjp(lambda s, a, b: (_narrow_product(s, a, b), (a, b)), _narrow_gradients)


@jax.custom_vjp
def _cpu_linear(rows: Array, weight: Array) -> Array:
    """In bfloat16, which CPUs with instructions for it multiply up to twice as fast."""
    return _cpu_product(rows, weight, axis=1)


def _cpu_gradients(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    (rows, weight), cotangent = operands, cotangent.astype(jnp.bfloat16)
    of_rows, of_weight = _cpu_product(cotangent, weight, 0), _cpu_product(cotangent.T, rows, 0)
    return of_rows.astype(jnp.bfloat16), of_weight.astype(jnp.bfloat16)


_cpu_linear.defvjp(lambda rows, weight: (_cpu_linear(rows, weight), (rows, weight)), _cpu_gradients)


def _cpu_product(a: Array, b: Array, axis: int) -> Array:
    """Sums over the columns of `a` and that axis of `b`."""
    # Every platform's branch is traced, so an accelerator's host would else run these trials too.
    if jax.default_backend() != "cpu" or not _cpu_has_product(a.shape, b.shape, axis):
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    return _lone_product(a, b, axis)


def _lone_product(a: Array, b: Array, axis: int) -> Array:
    """The barrier keeps XLA from folding a neighbour in, which gives a form that it may lack."""
    a, b = jax.lax.optimization_barrier((a, b))
    summed = ((1,), (axis,)), ((), ())
    return jax.lax.dot_general(a, b, summed, preferred_element_type=jnp.float32)


@functools.cache
def _cpu_has_product(first: tuple[int, ...], second: tuple[int, ...], axis: int) -> bool:
    """That depends on the shapes, the processor and JAX's version, and shows only in a run."""
    operands = np.zeros(first, jnp.bfloat16), np.zeros(second, jnp.bfloat16)
    try:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            # Compiled by hand, so that it runs at once even while the caller is being traced.
            program = jax.jit(_lone_product, static_argnums=2).lower(*operands, axis).compile()
            program(*operands).block_until_ready()
    except RuntimeError:
        return False
    return True
