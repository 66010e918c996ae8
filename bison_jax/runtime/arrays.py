"""Defines the type of a tree of arrays, and an operation in the form that XLA runs fastest."""

from typing import TypeVar

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

Tree = TypeVar("Tree")  # any nest of arrays


def first_true(mask: Bool[Array, "... N"]) -> Int[Array, "..."]:
    """Returns the index of the first true element, or the last index if none is true.

    This is faster than `argmax`, which on a CPU looks at one number at a time.
    """
    size = mask.shape[-1]
    return jnp.where(mask, jnp.arange(size), size - 1).min(axis=-1)


def masked_mean(vectors: Array, lengths: Array) -> Array:
    """Returns the mean [B, H] of each row's first `lengths` vectors [B, L, H]."""
    is_real = jnp.arange(vectors.shape[1]) < lengths[:, None]
    sums = jnp.where(is_real[..., None], vectors, 0).sum(axis=1)
    return sums / jnp.maximum(lengths, 1)[:, None]
