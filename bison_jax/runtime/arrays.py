"""Array operations in the form that XLA runs fastest."""

import jax.numpy as jnp
from jax import Array

from bison_jax.runtime.shapes import Bool, Int


def first_true(marks: Bool[Array, "... N"]) -> Int[Array, "..."]:
    """Or the last place, if none is. A CPU's `argmax` looks at one number at a time."""
    count = marks.shape[-1]
    return jnp.where(marks, jnp.arange(count), count - 1).min(axis=-1)
