"""The training loss: cross-entropy at the target's slots, some of them hidden."""

import functools
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
from jax import Array

from bison_jax.config import PlaceholdersConfig
from bison_jax.data.batches import Batch
from bison_jax.method.cross_entropy import cross_entropy
from bison_jax.method.layouts.full import FullLayout
from bison_jax.method.placeholders import draw
from bison_jax.models import masked_lm
from bison_jax.models.layers import Params, TransformerConfig
from bison_jax.text.tokenizer import SpecialTokens


class Keys(NamedTuple):
    placeholders: Array
    dropout: Array | None


class Hiding(TypedDict):
    """The keyword arguments that say how targets are hidden."""

    special: SpecialTokens
    placeholders: PlaceholdersConfig


class Loss(NamedTuple):
    """The caller divides, once it has both sums over the whole global batch."""

    total: Array
    tokens: Array  # how many carry loss


def summed_loss(
    params: Params,
    batch: Batch[Array],
    keys: Keys,
    *,
    encoder: TransformerConfig,
    layout: FullLayout,
    special: SpecialTokens,
    placeholders: PlaceholdersConfig,
) -> Loss:
    target_ids, lengths = batch.targets
    slots = jnp.broadcast_to(jnp.arange(target_ids.shape[1]), target_ids.shape)
    is_token = (slots < lengths[:, None]) & (target_ids != special.sep)

    row_keys = jax.vmap(functools.partial(jax.random.fold_in, keys.placeholders))(batch.rows)
    draw_rows = jax.vmap(functools.partial(draw, settings=placeholders, layout=layout))
    hidden, carries_loss = draw_rows(row_keys, is_token=is_token, length=lengths)
    slot_ids = jnp.where(hidden, special.mask, target_ids)

    tokens = layout.training_sequence(batch.sources, slot_ids, target_ids)
    read = tokens.ids.shape[1] - slots.shape[1] + slots
    states, _ = masked_lm.encode(encoder, params, tokens, read=read, dropout_key=keys.dropout)
    head = functools.partial(masked_lm.logits, encoder)
    total = cross_entropy(head, masked_lm.head_params(params), states, target_ids, carries_loss)
    return Loss(total, carries_loss.sum())
