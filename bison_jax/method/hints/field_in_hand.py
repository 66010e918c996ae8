"""This hint follows a record as it is written, and tells each placeholder the field in hand.

Its track also serves the tags and the rules of heads/records.py. It is not in the paper.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from bison_jax.codec import Codec, RecordCodec
from bison_jax.codec.records import token_classes
from bison_jax.codec.records.grammar import Grammar
from bison_jax.data.batches import Padded
from bison_jax.method.hints.base import Hint, SourceWithStates, embedding_width
from bison_jax.models import masked_lm
from bison_jax.models.layers import Params, TransformerConfig, linear
from bison_jax.text.codes import GLUED, form_of, token_of

_POSITION_RANGE = 2**20  # No source is this long, so a rank and a position fit into one number.


class RecordTrack(NamedTuple):
    """A *run* is the last tokens of the text in hand, where the source has them in a row."""

    field: Array  # the index of the field in hand, or F before the first
    blocked: Bool[Array, "F"]  # the fields that may not be written now
    written: Array  # how many tokens its text has so far
    number_state: Array  # of that text, read as a JSON number
    run_length: Array
    run_ends: Bool[Array, "S"]  # the positions just past each place where the run may stand
    cursor: Array  # the likeliest of those, or else the end of the run before
    last_end: Array  # of the run before
    tags: Int[Array, "S"]  # of the positions that the runs before have copied, and else 0


@dataclass(frozen=True)
class FieldInHand(Hint):
    grammar: Grammar
    name = "field_in_hand"

    @classmethod
    def for_codec(cls, codec: Codec) -> Self | None:
        if isinstance(codec, RecordCodec) and codec.schema.fields:
            return cls(codec.grammar)
        return None

    def init(self, config: TransformerConfig, key: Array) -> Params:
        width = embedding_width(config)
        return {"projection": jnp.zeros((width, width))}

    def for_placeholders(
        self,
        config: TransformerConfig,
        params: Params,
        source: SourceWithStates,
        track: RecordTrack,
    ) -> Float[Array, "B O W"]:
        grammar = self.grammar
        has_field = track.field < len(grammar.fields)
        tokens = jnp.where(has_field, grammar.first_token + track.field, grammar.end_token)
        embeddings = masked_lm.embed(config, params, tokens)
        return linear(config, embeddings, params[self.name]["projection"])

    def start(self, source: Padded[Array]) -> RecordTrack:
        return RecordTrack(
            field=jnp.int32(len(self.grammar.fields)),
            blocked=jnp.asarray(self.grammar.structure.blocked_at_first),
            written=jnp.int32(0),
            number_state=jnp.int32(0),
            run_length=jnp.int32(0),
            run_ends=source.ids < 0,  # none yet
            cursor=jnp.int32(1),
            last_end=jnp.int32(1),
            tags=jnp.zeros_like(source.ids),
        )

    def after(self, track: RecordTrack, token: Array, source: Padded[Array]) -> RecordTrack:
        grammar = self.grammar
        token = token_of(token)
        positions = jnp.arange(source.ids.shape[0])

        # 1. A field's token takes that field in hand, and changes which others may follow.
        is_field = token >= grammar.first_token
        index = jnp.maximum(token - grammar.first_token, 0)
        blocked = track.blocked & ~look_up(grammar.structure.frees, index)
        blocked |= look_up(grammar.structure.blocks, index)
        field = jnp.where(is_field, index, track.field)

        # 2. Any other token goes on with the run, or else ends it and may begin the next.
        holds_token = (token_of(source.ids) == token) & (positions < source.lengths - 1)
        continuing = holds_token & track.run_ends & (track.tags == 0)
        goes_on = continuing.any()
        tags = jnp.where(goes_on, track.tags, tags_with_run(grammar, track))
        last_end = jnp.where(goes_on, track.last_end, track.cursor)
        is_tagged = look_up(grammar.copying_arrays.is_tagged, field)
        starts = is_tagged & holds_token & (tags == 0)
        # In "548.54", the text "54" must not have its start in one place and its end in the other.
        is_cut = unseen_cuts(grammar, grammar.copying_arrays.start_cuts, field, source.ids)
        starts &= ~(is_cut & (track.written == 0) & (starts & ~is_cut).any())
        run_lasts = (goes_on & continuing) | (~goes_on & starts)
        run_ends = jnp.concatenate([jnp.zeros(1, bool), run_lasts[:-1]])
        has_run = run_ends.any()

        # 3. The likeliest place for the run cuts no word, and is the first from the last one on.
        cuts_a_word = unseen_cuts(grammar, grammar.copying_arrays.end_cuts, field, source.ids)
        ranks = 2 * cuts_a_word + (positions <= last_end)
        ranked = jnp.where(run_ends, ranks * _POSITION_RANGE + positions, 4 * _POSITION_RANGE)
        likeliest = ranked.min() & (_POSITION_RANGE - 1)

        number_state = next_number_state(track.number_state, class_of(grammar, token))
        return RecordTrack(
            field=field,
            blocked=(is_field & blocked) | (~is_field & track.blocked),
            written=jnp.where(is_field, 0, track.written + 1),
            number_state=jnp.where(is_field, 0, number_state),
            run_length=jnp.where(goes_on, track.run_length + 1, has_run.astype(jnp.int32)),
            run_ends=run_ends,
            cursor=jnp.where(has_run, likeliest, last_end),
            last_end=last_end,
            tags=tags,
        )


def tags_with_run(grammar: Grammar, track: RecordTrack) -> Int[Array, "S"]:
    """Returns one example's tags, with those that the run gives if it ends here."""
    positions = jnp.arange(track.tags.shape[0])
    in_run = (positions >= track.cursor - track.run_length) & (positions < track.cursor)
    return jnp.where(in_run, look_up(grammar.tag_of_field, track.field), track.tags)


def unseen_cuts(
    grammar: Grammar, seen_by_field: Any, field: Array, codes: Int[Array, "S"]
) -> Bool[Array, "S"]:
    """Marks the positions before which there is a kind of cut that this field never had."""
    classes = class_of(grammar, token_of(codes))
    cuts = token_classes.cuts_of(classes, form_of(codes) >= GLUED, jnp)
    return (cuts & look_up(token_classes.ALL_CUTS - seen_by_field, field)) > 0


def class_of(grammar: Grammar, tokens: Array) -> Array:
    return look_up(grammar.classes, jnp.minimum(tokens, grammar.first_token))


def next_number_state(state: Array, classes: Array) -> Array:
    return look_up(token_classes.NEXT_NUMBER_STATE, state * token_classes.CLASS_COUNT + classes)


def look_up(table: object, indices: Array) -> Array:
    """Indexes one of the grammar's arrays. The indices are known to be within it."""
    return jnp.asarray(table).at[indices].get(mode="promise_in_bounds")
