"""Trees of arrays, and an operation in the form that XLA runs fastest."""

from typing import TypeVar

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

Tree = TypeVar("Tree")  # any nest of arrays


def first_true(marks: Bool[Array, "... N"]) -> Int[Array, "..."]:
    """Or the last place, if none is. A CPU's `argmax` looks at one number at a time."""
    count = marks.shape[-1]
    return jnp.where(marks, jnp.arange(count), count - 1).min(axis=-1)
