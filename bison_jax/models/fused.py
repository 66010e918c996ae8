"""cuDNN's fused attention is used for the shapes at which a trial on this device succeeds."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bison_jax.errors import first_line

_log = logging.getLogger(__name__)

# With fewer queries, as in a step from a cache, transposing the keys costs more than fusing saves.
MIN_QUERIES = 32
_MAX_RELATIVE_ERROR = 0.03  # It allows for the rounding of bfloat16.
_VISIBLE_SHARE_IN_TRIAL = 0.8

_Inputs = tuple[np.ndarray, np.ndarray, np.ndarray]  # queries, keys and values


def attend(implementation: Any, queries: Array, keys: Array, values: Array, mask: Array) -> Array:
    """Computes attention on arrays [B, heads, tokens, size]. The queries are scaled already."""
    mask_shape = (len(mask), 1, queries.shape[2], keys.shape[2])
    # JAX wants the tokens' axis before the heads'.
    attended = jax.nn.dot_product_attention(
        queries.swapaxes(1, 2),
        keys.swapaxes(1, 2),
        values.swapaxes(1, 2),
        mask=jnp.broadcast_to(mask[:, None], mask_shape),
        scale=1.0,
        implementation=implementation,
    )
    return attended.swapaxes(1, 2)


@functools.cache
def works(
    implementation: str,
    dtype: str,
    query_shape: tuple[int, ...],
    key_shape: tuple[int, ...],
    mask_shape: tuple[int, ...],
) -> bool:
    """Returns whether an implementation gives XLA's output and gradients on random inputs.

    It has to be tried, since what cuDNN accepts depends on the GPU and the shapes.
    """
    random = np.random.default_rng(0)
    queries = random.normal(size=query_shape).astype(dtype)
    keys = random.normal(size=key_shape).astype(dtype)
    values = random.normal(size=key_shape).astype(dtype)
    scaled_queries = (queries / query_shape[-1] ** 0.5).astype(dtype)
    inputs = (scaled_queries, keys, values)
    mask = random.random(mask_shape) < _VISIBLE_SHARE_IN_TRIAL
    mask[..., 0] = True  # Every query sees something.

    try:
        run_fused = _compile_trial(implementation, inputs, mask)
        run_plain = _compile_trial("xla", inputs, mask)
        fused_results = run_fused(mask)
        plain_results = run_plain(mask)
        # The filler rows of a batch see nothing at all.
        filler_results = run_fused(np.zeros_like(mask))
    except Exception as error:
        shapes = (query_shape, key_shape, mask_shape)
        _log.debug("No fused attention for %s: %s", shapes, first_line(error))
        return False

    if not all(np.isfinite(result).all() for result in filler_results):
        return False
    return all(
        np.linalg.norm(result - expected) <= _MAX_RELATIVE_ERROR * np.linalg.norm(expected)
        for result, expected in zip(fused_results, plain_results, strict=True)
    )


def _compile_trial(
    implementation: str, inputs: _Inputs, example_mask: np.ndarray
) -> Callable[[np.ndarray], list[np.ndarray]]:
    """Returns a function from a mask to the attention's output and its three gradients."""

    def output_and_gradients(arrays: tuple[Array, ...], mask: Array) -> list[Array]:
        output, pull_back = jax.vjp(functools.partial(attend, implementation, mask=mask), *arrays)
        return [output, *pull_back(output)]

    # It is compiled by hand, so that it runs at once even while the caller is being traced.
    program = jax.jit(output_and_gradients).lower(inputs, example_mask).compile()

    def run(mask: np.ndarray) -> list[np.ndarray]:
        return [np.asarray(result, np.float32) for result in program(inputs, mask)]

    return run
