"""These rules say what may follow in a record. They take one slot of one example.

A token that breaks a rule loses log-probability after the softmax, which is not taken again. So
where a model is kept from what it wanted to write, its output has a low score.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from bison_jax.codec.records import token_classes
from bison_jax.codec.records.copying import ALWAYS_RUNS, MOSTLY_RUNS
from bison_jax.codec.records.grammar import Grammar
from bison_jax.data.batches import Padded
from bison_jax.method.hints.field_in_hand import (
    RecordTrack,
    class_of,
    look_up,
    next_number_state,
    unseen_cuts,
)
from bison_jax.method.passes import IMPOSSIBLE
from bison_jax.records.schema import KINDS_WITH_TEXT, NUMBER, TEXT
from bison_jax.text.codes import token_of

# What would be no valid record is IMPOSSIBLE. These are taken only if all else is worse.
_NEVER_SHOWN = -100.0
_HALF_A_WORD = -200.0
# A model that is sure can leave a run where training had exceptions.
_FOR_BREAKING_A_RUN = np.zeros(3, np.float32)
_FOR_BREAKING_A_RUN[MOSTLY_RUNS] = -4.0
_FOR_BREAKING_A_RUN[ALWAYS_RUNS] = _NEVER_SHOWN


def penalties(
    grammar: Grammar, track: RecordTrack, source: Padded[Array], tokens: Int[Array, "C"]
) -> Float[Array, "C"]:
    """Returns what to add to the log-probability of each column's token."""
    # The closing token counts as one more field, and a token of text has a negative index.
    is_closing = tokens == grammar.end_token
    indices = jnp.where(is_closing, len(grammar.fields), tokens - grammar.first_token)
    for_fields = look_up(_for_fields(grammar, track), jnp.maximum(indices, 0))
    for_fields += _for_ending_the_text(grammar, track, source)
    for_text = _for_text(grammar, track, tokens) + _for_copying(grammar, track, source, tokens)
    return jnp.where(indices >= 0, for_fields, for_text)


def _for_fields(grammar: Grammar, track: RecordTrack) -> Float[Array, "F+1"]:
    """Penalises each field's token, and lastly the closing token."""
    structure = grammar.structure
    result = jnp.append(jnp.where(track.blocked, IMPOSSIBLE, 0), 0)
    required = np.flatnonzero(structure.is_required)
    if not len(required):
        return result
    # To begin a member ends the one before it, and the closing token ends all.
    ends = np.vstack([structure.frees[:, required], np.ones(len(required), bool)])
    is_missing = ~look_up(track.blocked, jnp.asarray(required))
    return result + jnp.where((ends & is_missing).any(axis=1), _NEVER_SHOWN, 0)


def _for_ending_the_text(grammar: Grammar, track: RecordTrack, source: Padded[Array]) -> Array:
    is_cut = unseen_cuts(grammar, grammar.copying_arrays.end_cuts, track.field, source.ids)
    is_empty = look_up(grammar.has_kind(TEXT), track.field) & (track.written == 0)
    is_read = look_up(token_classes.IS_WHOLE_NUMBER_READ, track.number_state)
    is_no_number = look_up(grammar.has_kind(NUMBER), track.field) & ~is_read
    # One token at the end of a longer text may stand in the source by chance.
    is_copied = (track.run_length > 1) | (track.run_length > 0) & (track.written == 1)
    is_half = is_copied & ~(track.run_ends & ~is_cut).any()
    return jnp.where(is_empty | is_no_number, IMPOSSIBLE, jnp.where(is_half, _HALF_A_WORD, 0))


def _for_text(grammar: Grammar, track: RecordTrack, tokens: Int[Array, "C"]) -> Float[Array, "C"]:
    """Penalises the tokens that the kind of the field in hand has no place for."""
    classes = jnp.arange(token_classes.CLASS_COUNT)
    is_number = look_up(grammar.has_kind(NUMBER), track.field)
    breaks_number = next_number_state(track.number_state, classes) == token_classes.NO_NUMBER
    is_banned = (
        ~look_up(grammar.has_kind(*KINDS_WITH_TEXT), track.field) | is_number & breaks_number
    )
    is_whole = is_number & ~look_up(grammar.copying_arrays.has_fractions, track.field)
    makes_fraction = (classes == token_classes.POINT) | (classes == token_classes.EXPONENT)
    by_class = jnp.where(
        is_banned, IMPOSSIBLE, jnp.where(is_whole & makes_fraction, _NEVER_SHOWN, 0)
    )
    return look_up(by_class, class_of(grammar, tokens))


def _for_copying(
    grammar: Grammar,
    track: RecordTrack,
    source: Padded[Array],
    tokens: Int[Array, "C"],
) -> Float[Array, "C"]:
    """Penalises the tokens that start a value within a word, or break its run."""
    positions = jnp.arange(source.ids.shape[0])
    is_text = (positions > 0) & (positions < source.lengths - 1)
    holds = ((token_of(source.ids) == tokens[:, None]) & is_text).astype(jnp.float32)  # [C, S]

    def stands_at(marked: Bool[Array, "S"]) -> Bool[Array, "C"]:
        return jnp.matmul(holds, marked.astype(jnp.float32)) > 0

    is_cut = unseen_cuts(grammar, grammar.copying_arrays.start_cuts, track.field, source.ids)
    is_start = track.written == 0
    is_tagged = look_up(grammar.copying_arrays.is_tagged, track.field)
    is_half = is_start & is_tagged & (holds.max(axis=1) > 0) & ~stands_at(~is_cut)

    is_free = track.tags == 0
    next_in_run = is_free & (track.run_ends | (is_start & ~is_cut))
    breaks_run = (track.written == track.run_length) & ~stands_at(next_in_run)
    for_breaking = np.take(_FOR_BREAKING_A_RUN, grammar.copying_arrays.runs)
    result = jnp.where(breaks_run, look_up(for_breaking, track.field), 0)

    # To skip the comma of "1.249,50" would give another number.
    ends_in_word = unseen_cuts(grammar, grammar.copying_arrays.end_cuts, track.field, source.ids)
    is_midway = track.run_ends.any() & ~(track.run_ends & ~ends_in_word).any()
    may_leave = look_up(look_up(grammar.may_leave_number, track.field), track.number_state)
    # After a point, only the last token may differ, as in 95.6 for "95.60".
    ends_after_next = (track.run_ends[:-1] & ~ends_in_word[1:]).any()
    may_leave &= ends_after_next | look_up(token_classes.IS_WHOLE_NUMBER_READ, track.number_state)
    is_half |= breaks_run & is_midway & ~may_leave
    return jnp.where(is_half, _HALF_A_WORD, result)
