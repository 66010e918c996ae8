"""The attention of the slot being uncovered, at each step of a left-to-right generation.

Each step's sequence follows from the output, so it is run once more, and the loop stays as it is.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bison_jax import parallel
from bison_jax.blueprint import Blueprint
from bison_jax.data.batches import pad
from bison_jax.generation import Generation
from bison_jax.method.layout import sequence
from bison_jax.models import masked_lm
from bison_jax.models.layers import Params, TransformerConfig

PARTS = ("source", "past", "future")
_WIDTH_STEP = 32


def of_generation(
    blueprint: Blueprint, params: Params, generation: Generation, layer: int
) -> np.ndarray:
    """[steps, heads, 1 + T]: on all of the source, and on each slot. With the closing step."""
    settings, (_, network, tokenizer) = blueprint.settings, blueprint.backbone
    slot_count, limit = settings.max_target_length, settings.max_source_length
    ((source, _),) = tokenizer.encode_sources([generation.source], limit, settings.keeps_source_end)
    width = min(len(source) + -len(source) % _WIDTH_STEP, limit)
    (output,), _ = pad([generation.token_ids], 1, slot_count)
    block_size = blueprint.layout.block_size if settings.layout == "block" else None
    run = _compiled(network.config, tokenizer.special.mask, block_size, layer)

    step_count = min(len(generation.token_ids) + 1, slot_count)
    shape = (parallel.device_count(), 1 if parallel.platform() == "cpu" else 8)
    steps = np.arange(step_count + -step_count % np.prod(shape), dtype=np.int32)
    inputs = [np.broadcast_to(x, (shape[0], *x.shape)) for x in (*pad([source], 1, width), output)]
    parts = [run(params, *inputs, some) for some in (steps % slot_count).reshape(-1, *shape)]
    return np.reshape(jax.device_get(parts), (len(steps), -1, 1 + slot_count))[:step_count]


def by_part(weights: np.ndarray) -> np.ndarray:
    """[heads, PARTS], the mean over the steps. The current slot counts as past."""
    steps, _, columns = weights.shape
    is_past = np.tri(steps, columns - 1)[:, None]
    source, slots = weights[:, :, 0], weights[:, :, 1:]
    parts = [source, (slots * is_past).sum(axis=2), (slots * (1 - is_past)).sum(axis=2)]
    return np.stack(parts, axis=2).mean(axis=0)


@functools.lru_cache(maxsize=16)
def _compiled(
    encoder: TransformerConfig, mask_id: int, block_size: int | None, layer: int
) -> Callable[..., Any]:
    def at_steps(
        params: Params, source: jax.Array, length: jax.Array, output: jax.Array, steps: jax.Array
    ) -> jax.Array:
        width, slots = source.shape[1], jnp.arange(len(output))
        slot_ids = jnp.where(slots < steps[:, None], output, mask_id)
        sources, lengths = source.repeat(len(steps), axis=0), length.repeat(len(steps))
        *tokens, mask = sequence(sources, lengths, slot_ids, jnp.ones_like(slot_ids, bool))
        if block_size:
            blocks = jnp.r_[jnp.full(width, -1), slots // block_size]
            mask &= blocks <= blocks[:, None]
        ids, positions, segments = tokens
        read = width + steps[:, None]
        weights = masked_lm.attention_weights(
            encoder, params, ids, positions, segments, mask, read, layer
        )
        on_source = weights[:, :, 0, :width].sum(axis=2, keepdims=True)
        return jnp.concatenate([on_source, weights[:, :, 0, width:]], axis=2)

    return parallel.map_devices(at_steps)
