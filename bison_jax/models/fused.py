"""cuDNN's fused attention, for the shapes at which it proves to work on this device."""

import functools
import logging
from typing import Any

import jax
import numpy as np

from bison_jax.errors import first_line

_log = logging.getLogger(__name__)
_TOLERANCE = 0.05  # for values of size 1 in bfloat16


def attend(
    implementation: Any, query: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array
) -> jax.Array:
    """Arrays are [B, heads, tokens, size], and the query is scaled already."""
    shape = (len(mask), 1, query.shape[2], keys.shape[2])
    return jax.nn.dot_product_attention(
        query.swapaxes(1, 2),
        keys.swapaxes(1, 2),
        values.swapaxes(1, 2),
        mask=jax.numpy.broadcast_to(mask[:, None], shape),
        scale=1.0,
        implementation=implementation,
    ).swapaxes(1, 2)


@functools.cache
def works(implementation: str, dtype: str, *shapes: tuple[int, ...]) -> bool:
    """Tries it on random numbers. What cuDNN takes depends on the GPU and the shapes."""
    random = np.random.default_rng(0)
    query, keys, values = (random.normal(size=shapes[i]).astype(dtype) for i in (0, 1, 1))
    mask = (random.random(shapes[2]) < 0.8) | (np.arange(shapes[2][-1]) == 0)
    inputs = ((query / shapes[0][-1] ** 0.5).astype(dtype), keys, values, mask)
    try:
        # Compiled by hand, so that they run at once even while the caller is being traced.
        fused, plain = (
            np.float32(jax.jit(functools.partial(attend, name)).lower(*inputs).compile()(*inputs))
            for name in (implementation, "xla")
        )
    except Exception as error:
        _log.debug("No fused attention for %s: %s", shapes, first_line(error))
        return False
    return bool(np.abs(fused - plain).max() < _TOLERANCE)
