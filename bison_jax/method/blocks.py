"""The block layout: the paper's sequence under a mask whose keys and values can be cached.

The source attends to itself. The slots come in blocks of k. A block attends to the source, to the
finished blocks before it, and in both directions within itself.
"""

import jax
import jax.numpy as jnp
import numpy as np

from bison_jax.models import masked_lm
from bison_jax.models.layers import Cache, Params, TransformerConfig


def training_states(
    config: TransformerConfig,
    params: Params,
    source_ids: jax.Array,  # [B, S], with [CLS] and [SEP]
    source_lengths: jax.Array,  # [B]
    slot_ids: jax.Array,  # [B, T], the target with some tokens hidden
    target_ids: jax.Array,  # [B, T], the target itself
    block_size: int,
    dropout_key: jax.Array | None = None,
) -> jax.Array:
    """Trains all blocks in one pass, and returns the states [B, T, H] of the slots.

    A clean copy of the target stands in for the finished blocks. No block follows the last, so
    that one needs no copy: the array is source, clean copy, slots.
    """
    source_width, slot_count = source_ids.shape[1], slot_ids.shape[1]
    clean_count = (slot_count - 1) // block_size * block_size
    slots = np.r_[:clean_count, :slot_count]  # of the clean copy, then of the hidden one
    source_positions = jnp.broadcast_to(jnp.arange(source_width), source_ids.shape)
    positions = jnp.hstack([source_positions, source_lengths[:, None] + slots])
    places = jnp.broadcast_to(jnp.arange(positions.shape[1]), positions.shape)
    is_padding = (places >= source_lengths[:, None]) & (places < source_width)
    return masked_lm.encode(
        config,
        params,
        token_ids=jnp.hstack([source_ids, target_ids[:, :clean_count], slot_ids]),
        positions=positions,
        segments=(places >= source_width).astype(jnp.int32),
        mask=_training_mask(source_width, clean_count, slots // block_size) & ~is_padding[:, None],
        read=places[:, -slot_count:],
        dropout_key=dropout_key,
    )


def _training_mask(source_width: int, clean_count: int, blocks: np.ndarray) -> np.ndarray:
    """[L, L]: a token sees its own block of its own copy, and the clean blocks before that."""
    block = np.r_[np.full(source_width, -1), blocks]  # The source is a clean block before all.
    is_clean = np.arange(len(block)) < source_width + clean_count
    is_own = (block[:, None] == block) & (is_clean[:, None] == is_clean)
    return np.asarray(is_own | (is_clean & (block < block[:, None])))


def source_cache(
    config: TransformerConfig, params: Params, source_ids: jax.Array, source_lengths: jax.Array
) -> Cache:
    """The keys and values of sources [B, S], which no slot changes."""
    positions = jnp.broadcast_to(jnp.arange(source_ids.shape[1]), source_ids.shape)
    mask = (positions < source_lengths[:, None])[:, None, :]
    segments = jnp.zeros_like(source_ids)
    return masked_lm.encode_cached(config, params, source_ids, positions, segments, mask)[1]


def block_states(
    config: TransformerConfig,
    params: Params,
    cache: Cache,  # S entries for the source, then one for each slot of each block
    source_width: int,
    source_lengths: jax.Array,  # [B]
    start: jax.Array,  # [B], the block's first slot
    block_ids: jax.Array,  # [B, k], a token or the placeholder in each
    visible: jax.Array,  # [B, k], the block's slots that can be attended to
    read: jax.Array,  # [B, K], the block's slots whose states are wanted
) -> tuple[jax.Array, Cache]:
    """Runs the encoder over one block, and leaves its keys and values in the cache."""
    block_size = block_ids.shape[1]
    positions = (source_lengths + start)[:, None] + jnp.arange(block_size)
    entries = jnp.arange(cache[0].keys.shape[2])
    in_block = entries - source_width - start[:, None]  # [B, entries]; negative before the block
    is_earlier = (in_block < 0) & ((entries < source_lengths[:, None]) | (entries >= source_width))
    is_own = ((in_block[:, :, None] == jnp.arange(block_size)) & visible[:, None, :]).any(axis=2)
    return masked_lm.encode_cached(
        config,
        params,
        token_ids=block_ids,
        # What fills a short last block is invisible, but must not index past the table.
        positions=jnp.minimum(positions, config.positions - 1),
        segments=jnp.ones_like(block_ids),
        mask=(is_earlier | is_own)[:, None, :],
        read=read,
        cache=cache,
        offsets=source_width + start,
        entry_positions=jnp.where(entries < source_width, entries, in_block + positions[:, :1]),
    )
