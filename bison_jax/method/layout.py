"""The sequence that the encoder sees: `[CLS] source [SEP] slot_1 ... slot_T`.

In the array, a source is padded to its bucket's width S and the T slots follow the padding.
"""

import jax
import jax.numpy as jnp

from bison_jax.models import masked_lm
from bison_jax.models.layers import Params, TransformerConfig


def slot_states(
    config: TransformerConfig,
    params: Params,
    source_ids: jax.Array,  # [B, S], with [CLS] and [SEP]
    source_lengths: jax.Array,  # [B]
    slot_ids: jax.Array,  # [B, T], a token or the placeholder in each
    visible: jax.Array,  # [B, T], the slots that can be attended to
    read: jax.Array,  # [B, K], the slots whose states are wanted
    dropout_key: jax.Array | None = None,
) -> jax.Array:
    """Runs the encoder over sources and slots, and returns the states [B, K, H] of `read`."""
    inputs = sequence(source_ids, source_lengths, slot_ids, visible)
    return masked_lm.encode(config, params, *inputs, source_ids.shape[1] + read, dropout_key)


def sequence(
    source_ids: jax.Array, source_lengths: jax.Array, slot_ids: jax.Array, visible: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Token ids, positions and segments [B, S + T], and the attention mask [B, 1, S + T]."""
    source_width, slot_count = source_ids.shape[1], slot_ids.shape[1]
    source_positions = jnp.broadcast_to(jnp.arange(source_width), source_ids.shape)
    # The slots' positions run on from the source's last token, across the padding.
    slot_positions = source_lengths[:, None] + jnp.arange(slot_count)
    # Every token attends to the same keys, in both directions: one mask row serves them all.
    keys = jnp.hstack([source_positions < source_lengths[:, None], visible])
    return (
        jnp.hstack([source_ids, slot_ids]),
        jnp.hstack([source_positions, slot_positions]),
        jnp.hstack([jnp.zeros_like(source_ids), jnp.ones_like(slot_ids)]),
        keys[:, None, :],
    )
