"""The attention of the slot being uncovered, at each step of a left-to-right generation.

Each step's sequence follows from the output, so it is run once more, and the loop stays as it is.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bison_jax.data.batches import Padded, pad
from bison_jax.inference.generation import Generation
from bison_jax.inference.spec import ModelSpec
from bison_jax.kinds.bison import Bison
from bison_jax.models import masked_lm
from bison_jax.models.layers import Params
from bison_jax.runtime import devices

PARTS = ("source", "past", "future")
_WIDTH_STEP = 32


def of_generation(
    spec: ModelSpec, params: Params, generation: Generation, layer: int
) -> np.ndarray:
    """[steps, heads, 1 + T]: on all of the source, and on each slot. With the closing step."""
    settings, tokenizer = spec.settings, spec.tokenizer
    slot_count, limit = settings.max_target_length, settings.max_source_length
    ((source, _),) = spec.encode_sources([generation.source])
    width = min(len(source) + -len(source) % _WIDTH_STEP, limit)
    (output,), _ = pad([generation.token_ids], 1, slot_count)
    run = _compiled(spec.network, tokenizer.special.mask, layer)

    step_count = min(len(generation.token_ids) + 1, slot_count)
    shape = (devices.device_count(), 1 if devices.platform() == "cpu" else 8)
    steps = np.arange(step_count + -step_count % np.prod(shape), dtype=np.int32)
    inputs = jax.tree.map(lambda x: np.stack([x] * shape[0]), (pad([source], 1, width), output))
    with devices.LOCK:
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
def _compiled(network: Bison, mask_id: int, layer: int) -> Callable[..., Array]:
    def at_steps(params: Params, source: Padded[Array], output: Array, steps: Array) -> Array:
        slot_ids = jnp.where(jnp.arange(len(output)) < steps[:, None], output, mask_id)
        sources, width = jax.tree.map(lambda x: x.repeat(len(steps), 0), source), source.ids.size
        tokens, _ = network.sequence(params, sources, slot_ids, jnp.ones_like(slot_ids, bool))
        read, config = width + steps[:, None], network.config
        weights = masked_lm.attention_weights(config, params, tokens, read=read, layer=layer)
        on_source = weights[:, :, 0, :width].sum(axis=2, keepdims=True)
        return jnp.concatenate([on_source, weights[:, :, 0, width:]], axis=2)

    return devices.map_devices(at_steps)
