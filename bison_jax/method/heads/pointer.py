"""The pointer lets a slot take a token from the source. It is not in the paper.

One softmax runs over the vocabulary head's log-probabilities and a score for each source position.
A token's probability is the sum over its entries (See et al., 2017; Gu et al., 2016).

A position's score has two parts. One compares its content with the slot's state. The other sums
its signs, which are facts that hold or not, such as "the cursor stands here". Each sign is weighted
by a gate that is linear in the slot's state.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Bool, Float, Int

from bison_jax.codec import Codec
from bison_jax.data.batches import Padded
from bison_jax.method.cross_entropy import sum_over_slots
from bison_jax.method.cursor import MAX_MATCH
from bison_jax.method.heads.base import SOURCE_STATES, Head, HeadInput, SourceFeatures, Wrapper
from bison_jax.method.heads.vocabulary import CutHead, FullHead
from bison_jax.method.hints.cursor_word import CursorWord
from bison_jax.method.hints.unwritten import Unwritten
from bison_jax.method.layouts import LAYOUTS
from bison_jax.method.passes import IMPOSSIBLE, Loss, Prediction
from bison_jax.models import masked_lm
from bison_jax.models.layers import (
    Params,
    TransformerConfig,
    linear,
    product,
    row_log_softmax,
    row_softmax,
)
from bison_jax.runtime.arrays import first_true
from bison_jax.text.codes import GLUED

_NAME = "pointer"
_OFFSETS = range(-2, 6)  # from the cursor; those beyond count as the outermost
_INIT_STD = 0.02

# The gates start out inclined to copy the token at the cursor.
_INITIAL_MATCH_GATE = 2.0
_INITIAL_AT_CURSOR_GATE = 1.0
_INITIAL_OFF_CURSOR_GATE = -2.0
_INITIAL_COPIED_GATE = -2.0
_INITIAL_WRITTEN_GATE = 0.0
# Few rows show what to do with the equal pieces of 1000000, or with the rest of a character's
# bytes. So a copy goes on through them, until some rows say otherwise.
_INITIAL_MIDWAY_GATE = 12.0


@dataclass(frozen=True)
class Pointer(Wrapper):
    inner: FullHead
    # Whether the source's states are kept. The vocabulary head is then fed those that are pointed
    # at, the hints can read them, and there is a sign for the tokens that are written already.
    keeps_source_states: bool = False
    first_byte: int | None = None  # the token of the byte 0, where the source has forms

    @classmethod
    def for_codec(cls, codec: Codec, inner: FullHead) -> Head:
        if not codec.settings.pointer:
            return inner
        layout = LAYOUTS[codec.settings.layout]
        first_byte = codec.tokenizer.first_mark if codec.has_forms else None
        return cls(inner, keeps_source_states=layout.encodes_source_first, first_byte=first_byte)

    def init(self, config: TransformerConfig, key: Array) -> Params:
        width = config.width
        query_key, source_key = jax.random.split(key)
        gates = self._initial_gates()
        weights = {
            "query": _INIT_STD * jax.random.normal(query_key, (width, width)),
            "key": _INIT_STD * jax.random.normal(source_key, (width, 2 * width)),
            "signs": {"weight": jnp.zeros((len(gates), width)), "bias": jnp.array(gates)},
        }
        if self.keeps_source_states:
            weights["feed"] = jnp.zeros((width, width))
        if self.first_byte:
            weights["midway"] = {
                "weight": jnp.zeros((1, width)),
                "bias": jnp.full(1, _INITIAL_MIDWAY_GATE),
            }
        return {_NAME: weights}

    def _initial_gates(self) -> list[float]:
        """Returns a value for each sign, in the order of `_sign_scores`."""
        gates = [_INITIAL_MATCH_GATE] * MAX_MATCH
        for offset in _OFFSETS:
            gates.append(_INITIAL_AT_CURSOR_GATE if offset == 0 else _INITIAL_OFF_CURSOR_GATE)
        gates.append(_INITIAL_COPIED_GATE)
        if self.keeps_source_states:
            gates.append(_INITIAL_WRITTEN_GATE)
        return gates

    def source_states_needed(self, width: int) -> int:
        return width

    def prefill(self, config: TransformerConfig, params: Params, states: Array) -> SourceFeatures:
        """Keys each position by its state and the one before, so a slot can ask what follows."""
        previous_states = jnp.pad(states[:, :-1], ((0, 0), (1, 0), (0, 0)))
        state_pairs = jnp.concatenate([states, previous_states], axis=2)
        features = {_NAME: linear(config, state_pairs, params[_NAME]["key"])}
        if self.keeps_source_states:
            features[SOURCE_STATES] = states
        return features

    def copy_scores(self, params: Params, inputs: HeadInput) -> Float[Array, "B K S"]:
        config = inputs.config
        keys = inputs.source_features[_NAME]
        positions = jnp.arange(keys.shape[1])
        queries = linear(config, inputs.states, params[_NAME]["query"]) / math.sqrt(config.width)
        sign_scores = self._sign_scores(params, inputs, positions)
        content_scores = product(config, "bkh,bsh->bks", queries, keys)
        if inputs.bonuses is not None:
            sign_scores += inputs.bonuses.positions
        # The closing [SEP] can be pointed at, which is how a copy ends. [CLS] cannot.
        can_be_copied = (positions > 0) & (positions < inputs.sources.lengths[:, None])
        return jnp.where(can_be_copied[:, None], content_scores + sign_scores, IMPOSSIBLE)

    def _sign_scores(
        self, params: Params, inputs: HeadInput, positions: Int[Array, "S"]
    ) -> Float[Array, "B K S"]:
        weights = params[_NAME]
        cursors = inputs.tracks[CursorWord.name]
        gates = _gates(inputs, weights["signs"])
        offsets = jnp.clip(positions - cursors.position[..., None], _OFFSETS[0], _OFFSETS[-1])

        # Each of these is [B, K, some signs, S].
        follows_match = cursors.matches[:, :, None] > jnp.arange(MAX_MATCH)[:, None]
        is_at_offset = offsets[:, :, None] == jnp.array(_OFFSETS)[:, None]
        is_copied = cursors.copied[:, :, None]
        signs = [follows_match, is_at_offset, is_copied]
        if self.keeps_source_states:
            is_written = ~inputs.tracks[Unwritten.name][:, :, None]
            signs.append(is_written)
        scores = (gates[..., None] * jnp.concatenate(signs, axis=2)).sum(axis=2)

        if self.first_byte:
            midway_gate = _gates(inputs, weights["midway"])
            is_midway = _continues_character(inputs.sources.ids, self.first_byte)
            is_midway |= _continues_repetitive_word(inputs)
            continues_copy = (offsets == 0) & (cursors.matches > 0) & is_midway[:, None]
            scores += jnp.where(continues_copy, midway_gate, 0)
        return scores

    def _vocabulary_input(
        self, params: Params, inputs: HeadInput, scores: Float[Array, "B K S"]
    ) -> HeadInput:
        """Adds the source's states that are pointed at to the slots', where those are kept."""
        if not self.keeps_source_states:
            return inputs
        shares = row_softmax(scores)
        source_states = inputs.source_features[SOURCE_STATES]
        pointed_at = product(inputs.config, "bks,bsh->bkh", shares, source_states)
        feed = linear(inputs.config, pointed_at, params[_NAME]["feed"])
        return inputs._replace(states=inputs.states + feed)

    def _with_bonuses(
        self, log_probs: Array, last_tokens: Array, closing: Array, inputs: HeadInput
    ) -> Array:
        """Adds the tokens' bonuses to their columns of the vocabulary head."""
        assert inputs.bonuses is not None
        column_count = log_probs.shape[-1]
        closing_column, _ = self.inner.columns(jnp.array(inputs.bonuses.closing_token))
        padding = [(0, 0)] * (log_probs.ndim - 1) + [(column_count - last_tokens.shape[-1], 0)]
        is_closing = jnp.arange(column_count) == closing_column
        return log_probs + jnp.where(is_closing, closing, jnp.pad(last_tokens, padding))

    def predict(self, params: Params, inputs: HeadInput) -> Prediction:
        sources = inputs.sources
        scores = self.copy_scores(params, inputs)
        prediction = self.inner.predict(params, self._vocabulary_input(params, inputs, scores))
        log_probs = row_log_softmax(prediction.logits)
        if inputs.bonuses is not None:
            bonuses = inputs.bonuses
            log_probs = self._with_bonuses(log_probs, bonuses.last_tokens, bonuses.closing, inputs)
        tokens = prediction.tokens
        columns, has_column = self.inner.columns(sources.ids)

        # A cut head gains a column for each source position. A token that it lacks takes the
        # column of the first position that holds it.
        if isinstance(self.inner, CutHead):
            first_positions = first_true(sources.ids[:, :, None] == sources.ids[:, None])
            columns = jnp.where(has_column, columns, tokens.shape[1] + first_positions)
            new_columns = ((0, 0), (0, 0), (0, sources.ids.shape[1]))
            log_probs = jnp.pad(log_probs, new_columns, constant_values=IMPOSSIBLE)
            tokens = jnp.hstack([tokens, sources.ids])

        logits = jax.vmap(mixed_logits)(log_probs, scores, Padded(columns, sources.lengths))
        return Prediction(logits, tokens)

    def loss(
        self, params: Params, inputs: HeadInput, targets: Padded[Array], carries_loss: Array
    ) -> Loss:
        """A token's probability is (its vocabulary probability + its copy weight) / all weight."""
        scores = self.copy_scores(params, inputs)
        holds_target = inputs.sources.ids[:, None] == targets.ids[..., None]
        log_copied = jax.nn.logsumexp(jnp.where(holds_target, scores, IMPOSSIBLE), axis=2)
        log_all_copies = jax.nn.logsumexp(scores, axis=2)

        columns, has_column = self.inner.columns(targets.ids)
        can_be_copied = log_copied > IMPOSSIBLE / 2
        carries_loss &= has_column | can_be_copied

        def slot_losses(
            head_params: Params, slot_inputs: tuple[Array, ...], labels: tuple[Array, Array]
        ) -> Array:
            states, favoured, log_copied, log_all_copies, *bonuses = slot_inputs
            columns, has_column = labels
            logits = masked_lm.logits(inputs.config, head_params, states, favoured)
            log_weight: Array | float = 0.0  # of the vocabulary head, in all
            if bonuses:
                logits = self._with_bonuses(row_log_softmax(logits), bonuses[0], bonuses[1], inputs)
                log_weight = jax.nn.logsumexp(logits, axis=-1)
            log_total = jnp.logaddexp(log_all_copies, log_weight)
            log_probs = log_weight - optax.softmax_cross_entropy_with_integer_labels(
                logits, columns
            )
            log_probs = jnp.where(has_column, log_probs, IMPOSSIBLE)
            return log_total - jnp.logaddexp(log_probs, log_copied)

        states = self._vocabulary_input(params, inputs, scores).states
        bonuses = (inputs.bonuses.last_tokens, inputs.bonuses.closing) if inputs.bonuses else ()
        total = sum_over_slots(
            slot_losses,
            self.inner.logit_params(params),
            (states, inputs.favoured, log_copied, log_all_copies, *bonuses),
            (columns, has_column),
            carries_loss,
        )
        return Loss(total, carries_loss.sum())


def _gates(inputs: HeadInput, weights: Params) -> Float[Array, "B K gates"]:
    return linear(inputs.config, inputs.states, weights["weight"]) + weights["bias"]


def _continues_character(ids: Int[Array, "B S"], first_byte: int) -> Bool[Array, "B S"]:
    """Marks the bytes after a character's first, which in UTF-8 have the bits 10xxxxxx."""
    return (ids - first_byte) >> 6 == 0b10


def _continues_repetitive_word(inputs: HeadInput) -> Bool[Array, "B S"]:
    """Marks the tokens after the first of each word in which some token stands twice.

    A word is here a run of tokens without a space, such as the `1`, `000` and `000` of 1000000.
    """
    ids = inputs.sources.ids
    is_glued = inputs.source_forms >= GLUED
    words = jnp.cumsum(~is_glued, axis=1)  # the number of each token's word
    is_same_word = words[:, :, None] == words[:, None]
    is_same_token = ids[:, :, None] == ids[:, None]
    is_repeated = (is_same_word & is_same_token).sum(axis=2) > 1
    word_has_repeat = (is_same_word & is_repeated[:, None]).any(axis=2)
    return is_glued & word_has_repeat


def mixed_logits(
    log_probs: Float[Array, "K C"], scores: Float[Array, "K S"], source_columns: Padded[Array]
) -> Float[Array, "K C"]:
    """Returns one example's logits, in which each position's score is added to its token's column.

    `source_columns` has the column of each position's token.
    """
    columns = source_columns.ids
    positions = jnp.arange(columns.shape[0])

    # Each position gets the logsumexp over all the positions that share its column.
    max_score = scores.max(axis=1, keepdims=True)
    is_same_column = (columns[:, None] == columns).astype(scores.dtype)
    weights = jnp.matmul(jnp.exp(scores - max_score), is_same_column, precision="highest")
    log_copied = max_score + jnp.log(jnp.maximum(weights, jnp.finfo(weights.dtype).tiny))
    logits = jnp.logaddexp(log_probs[:, columns], log_copied)

    # [CLS] and the padding are sent past the last column, where they are dropped.
    can_be_copied = (positions > 0) & (positions < source_columns.lengths)
    updated_columns = jnp.where(can_be_copied, columns, log_probs.shape[1])
    return log_probs.at[:, updated_columns].set(logits, mode="drop")
