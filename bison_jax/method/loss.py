"""The training loss: cross-entropy at the target's slots, some of them hidden."""

import functools
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bison_jax.config import PlaceholdersConfig
from bison_jax.data.batches import Batch
from bison_jax.method import decisions
from bison_jax.method import pointer as pointing
from bison_jax.method.cross_entropy import cross_entropy, sum_over_slots
from bison_jax.method.fields import Fields
from bison_jax.method.layouts.full import FullLayout
from bison_jax.method.placeholders import draw
from bison_jax.method.sequence import source_and_slots
from bison_jax.method.vocabulary import Vocabulary, cut_head, entries
from bison_jax.models import masked_lm
from bison_jax.models.layers import Params, TransformerConfig
from bison_jax.runtime.shapes import Bool, Float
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
    pointer: pointing.Pointer | None = None,
    vocabulary: Vocabulary = None,
    fields: Fields | None = None,
) -> Loss:
    """A token that the model has no way to write carries none, and nor does a fixed answer."""
    sources, (target_ids, lengths) = batch.sources, batch.targets
    slots = jnp.broadcast_to(jnp.arange(target_ids.shape[1]), target_ids.shape)
    is_token = (slots < lengths[:, None]) & (target_ids != special.sep)

    row_keys = jax.vmap(functools.partial(jax.random.fold_in, keys.placeholders))(batch.rows)
    draw_rows = jax.vmap(functools.partial(draw, settings=placeholders, layout=layout))
    hidden, carries_loss = draw_rows(row_keys, is_token=is_token, length=lengths)
    slot_ids = jnp.where(hidden, special.mask, target_ids)

    tokens = layout.training_sequence(sources, slot_ids, target_ids)
    tokens = fields.shown(params, sources, tokens) if fields else tokens
    if pointer:
        block_size = layout.slots_per_block(slots.shape[1])
        cursors = pointer.cursors(sources, slot_ids, target_ids, block_size)
        tokens = pointer.shown(encoder, params, sources, cursors, tokens)
    read = tokens.ids.shape[1] - slots.shape[1] + slots
    width = sources.ids.shape[1] if pointer else int(batch.choices is not None)
    encode = functools.partial(masked_lm.encode, encoder, params, dropout_key=keys.dropout)
    source_states, states = source_and_slots(encode, tokens, width, read)

    points = None
    if pointer:
        of_source = pointing.source_keys(encoder, params, source_states)
        points = pointing.scores(
            encoder, params, states, keys=of_source, cursors=cursors, sources=sources
        )
    written = functools.partial(_written, params, batch, states, points, encoder, vocabulary)
    if batch.choices is None:
        return written(carries_loss)
    total, count = written(carries_loss & (batch.choices == decisions.WRITE)[:, None])
    weights = decisions.WEIGHT * (lengths > 0)
    decided = decisions.losses(params, source_states[:, 0], batch.choices)
    return Loss(total + (weights * decided).sum(), count + weights.sum())


def _written(
    params: Params,
    batch: Batch[Array],
    states: Float[Array, "B T H"],
    points: Float[Array, "B T S"] | None,  # the pointer's scores
    encoder: TransformerConfig,
    vocabulary: Vocabulary,
    carries_loss: Bool[Array, "B T"],
) -> Loss:
    head_config, head_params = cut_head(encoder, params, vocabulary)
    head = functools.partial(masked_lm.logits, head_config)
    labels, is_in_head = entries(vocabulary, batch.targets.ids)
    if points is None:
        carries_loss &= is_in_head
        total = cross_entropy(head, head_params, states, labels, carries_loss)
        return Loss(total, carries_loss.sum())

    copied = pointing.copied(points, batch.sources.ids, batch.targets.ids)
    carries_loss &= is_in_head | (copied > pointing.IMPOSSIBLE / 2)

    def losses(params: Params, inputs: tuple[Array, ...], labels: tuple[Array, Array]) -> Array:
        (states, copied, log_total), (label, is_in_head) = inputs, labels
        written = -optax.softmax_cross_entropy_with_integer_labels(head(params, states), label)
        written = jnp.where(is_in_head, written, pointing.IMPOSSIBLE)
        return log_total - jnp.logaddexp(written, copied)

    inputs = (states, copied, pointing.log_total(points))
    total = sum_over_slots(losses, head_params, inputs, (labels, is_in_head), carries_loss)
    return Loss(total, carries_loss.sum())
