"""The training loss: cross-entropy at the target's slots, some of them hidden."""

import functools

import jax
import jax.numpy as jnp

from bison_jax.config import PlaceholdersConfig
from bison_jax.data.batches import Batch
from bison_jax.method import blocks
from bison_jax.method.cross_entropy import cross_entropy
from bison_jax.method.layout import slot_states
from bison_jax.method.placeholders import Draw, draw
from bison_jax.models import masked_lm
from bison_jax.models.layers import Params, TransformerConfig
from bison_jax.text.tokenizer import SpecialTokens


def summed_loss(
    params: Params,
    batch: Batch,
    placeholder_key: jax.Array,
    dropout_key: jax.Array | None,
    *,
    encoder: TransformerConfig,
    special: SpecialTokens,
    placeholders: PlaceholdersConfig,
    block_size: int | None = None,  # None is the paper's layout
) -> tuple[jax.Array, jax.Array]:
    """The cross-entropy summed over the slots that carry loss, and their number.

    The caller divides, once it has both sums over the whole global batch.
    """
    slots = jnp.broadcast_to(jnp.arange(batch.target_ids.shape[1]), batch.target_ids.shape)
    in_target = slots < batch.target_lengths[:, None]
    is_token = in_target & (batch.target_ids != special.sep)

    def draw_row(row: jax.Array, is_token: jax.Array, length: jax.Array) -> Draw:
        key = jax.random.fold_in(placeholder_key, row)
        return draw(key, is_token, length, placeholders, block_size)

    hidden, carries_loss = jax.vmap(draw_row)(batch.rows, is_token, batch.target_lengths)
    slot_ids = jnp.where(hidden, special.mask, batch.target_ids)
    inputs = (encoder, params, batch.source_ids, batch.source_lengths, slot_ids)
    if block_size is None:
        states = slot_states(*inputs, jnp.ones_like(hidden), slots, dropout_key)
    else:
        states = blocks.training_states(*inputs, batch.target_ids, block_size, dropout_key)
    total = cross_entropy(
        functools.partial(masked_lm.logits, encoder),
        masked_lm.head_params(params),
        states.reshape(slots.size, -1),
        batch.target_ids.ravel(),
        carries_loss.ravel(),
    )
    return total, carries_loss.sum()
