"""cuDNN's fused attention, for the shapes at which it proves to work on this device."""

import functools
import logging
from typing import Any

import jax
import numpy as np

from bison_jax.errors import first_line

_log = logging.getLogger(__name__)
_TOLERANCE = 0.03  # of the relative error, in bfloat16
# With fewer, as in a step from a cache, turning the keys around costs more than fusing saves.
FEWEST_QUERIES = 32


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
    """Tries it and its gradients, since what cuDNN takes depends on the GPU and the shapes."""
    random = np.random.default_rng(0)
    query, keys, values = (random.normal(size=shapes[i]).astype(dtype) for i in (0, 1, 1))
    mask = (random.random(shapes[2]) < 0.8) | (np.arange(shapes[2][-1]) == 0)
    inputs = ((query / shapes[0][-1] ** 0.5).astype(dtype), keys, values)

    def results(name: str, inputs: tuple[jax.Array, ...], mask: jax.Array) -> list[jax.Array]:
        mixed, pull_back = jax.vjp(functools.partial(attend, name, mask=mask), *inputs)
        return [mixed, *pull_back(mixed)]

    try:
        # Compiled by hand, so that they run at once even while the caller is being traced.
        fused, plain = (
            jax.jit(functools.partial(results, name)).lower(inputs, mask).compile()
            for name in (implementation, "xla")
        )
        found, expected, of_fillers = (
            [np.asarray(x, np.float32) for x in program(inputs, seen)]
            for program, seen in ((fused, mask), (plain, mask), (fused, np.zeros_like(mask)))
        )
    except Exception as error:
        _log.debug("No fused attention for %s: %s", shapes, first_line(error))
        return False
    return all(np.isfinite(x).all() for x in of_fillers) and all(
        np.linalg.norm(x - y) <= _TOLERANCE * np.linalg.norm(y)
        for x, y in zip(found, expected, strict=True)
    )
