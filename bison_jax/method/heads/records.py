"""This head tags the source with a record's fields, and writes by those tags and by the rules.

A tag says which field's value a source token is copied into. Tagging is learnt from far fewer rows
than writing is, so the pointer and the fields' tokens both lean on it. It is not in the paper.
"""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from bison_jax.codec import Codec
from bison_jax.codec.records.grammar import Grammar
from bison_jax.data.batches import Padded
from bison_jax.method.heads import record_rules
from bison_jax.method.heads.base import Bonuses, Head, HeadInput, SourceFeatures, Wrapper
from bison_jax.method.hints import tracks
from bison_jax.method.hints.field_in_hand import FieldInHand, RecordTrack, tags_with_run
from bison_jax.method.passes import Loss, Prediction
from bison_jax.models.layers import Params, TransformerConfig, linear, row_log_softmax
from bison_jax.text.codes import code_of

NAME = "tags"
# The logits are multiplied by this. Adam moves all weights alike, and these have further to go.
_GAIN = 4
_INIT_STD = 0.005
_MIN_LOG_PROB = -8.0  # No tag is trusted further than this.
_EPSILON = 1e-6
_GATE_COUNT = 3  # for the pointer, the fields' tokens and the closing token


@dataclass(frozen=True)
class RecordHead(Wrapper):
    grammar: Grammar

    @classmethod
    def for_codec(cls, codec: Codec, inner: Head) -> Head:
        hint = FieldInHand.for_codec(codec)
        return inner if hint is None else cls(inner, hint.grammar)

    def init(self, config: TransformerConfig, key: Array) -> Params:
        # Row 0 is for no tag. Every field has one, so that an update only ever adds rows.
        shape = (1 + len(self.grammar.fields), config.width)
        weights = {
            "tagger": _INIT_STD * jax.random.normal(jax.random.fold_in(key, 4), shape),
            "gates": {
                "weight": jnp.zeros((_GATE_COUNT, config.width)),
                "bias": jnp.ones(_GATE_COUNT),
            },
        }
        return self.inner.init(config, key) | {NAME: weights}

    def prefill(self, config: TransformerConfig, params: Params, states: Array) -> SourceFeatures:
        """Adds the log-probabilities [B, S, 1 + tags] of each position's tag."""
        rows = np.append(0, 1 + self.grammar.tagged)
        logits = _GAIN * linear(config, states, jnp.asarray(params[NAME]["tagger"])[rows])
        return self.inner.prefill(config, params, states) | {NAME: row_log_softmax(logits)}

    def predict(self, params: Params, inputs: HeadInput) -> Prediction:
        prediction = self.inner.predict(params, self._with_bonuses(params, inputs))
        sources = inputs.sources._replace(ids=code_of(inputs.sources.ids, inputs.source_forms))
        of_slot = functools.partial(record_rules.penalties, self.grammar)
        of_batch = jax.vmap(jax.vmap(of_slot, in_axes=(0, None, None)))
        penalties = of_batch(inputs.tracks[FieldInHand.name], sources, prediction.tokens)
        return prediction._replace(penalties=penalties)

    def copy_scores(self, params: Params, inputs: HeadInput) -> Array | None:
        return self.inner.copy_scores(params, self._with_bonuses(params, inputs))

    def loss(
        self, params: Params, inputs: HeadInput, targets: Padded[Array], carries_loss: Array
    ) -> Loss:
        """Adds the tags' cross-entropy. Their labels are those that the last slot has reached."""
        loss = self.inner.loss(params, self._with_bonuses(params, inputs), targets, carries_loss)
        last_slots = jnp.maximum(targets.lengths - 1, 0)[:, None]
        last_tracks = tracks.at(inputs.tracks, last_slots)[FieldInHand.name]
        last_tracks = jax.tree.map(lambda x: x[:, 0], last_tracks)
        labels = jax.vmap(functools.partial(tags_with_run, self.grammar))(last_tracks)

        log_probs = inputs.source_features[NAME]
        counts = _is_text(inputs.sources) & carries_loss.any(axis=1, keepdims=True)
        is_label = (labels[..., None] == jnp.arange(log_probs.shape[2])) & counts[..., None]
        return loss._replace(total=loss.total - jnp.where(is_label, log_probs, 0).sum())

    def _with_bonuses(self, params: Params, inputs: HeadInput) -> HeadInput:
        if not len(self.grammar.tagged):
            return inputs
        weights = params[NAME]["gates"]
        gates = linear(inputs.config, inputs.states, weights["weight"]) + weights["bias"]
        track = inputs.tracks[FieldInHand.name]
        probs = jnp.exp(inputs.source_features[NAME][..., 1:])  # [B, S, tags]

        # A position is pending until it is copied. For the field in hand, so are only those from
        # the cursor on, once its text has begun.
        positions = jnp.arange(probs.shape[1])
        copied_tags = jax.vmap(jax.vmap(functools.partial(tags_with_run, self.grammar)))(track)
        is_pending = (copied_tags == 0) & _is_text(inputs.sources)[:, None]  # [B, K, S]
        is_ahead = (positions >= track.cursor[..., None]) | (track.written[..., None] == 0)
        is_in_hand = track.field[..., None] == self.grammar.tagged  # [B, K, tags]
        in_hand = _share_of(is_in_hand, probs) * (is_pending & is_ahead)

        for_positions = _log(in_hand * _none_before(in_hand))
        for_fields, for_closing = self._for_next_tag(probs, track, is_pending, is_in_hand, in_hand)
        bonuses = Bonuses(
            positions=gates[..., :1] * for_positions * is_in_hand.any(axis=2, keepdims=True),
            last_tokens=gates[..., 1:2] * for_fields,
            closing=gates[..., 2:] * for_closing,
            closing_token=self.grammar.end_token,
        )
        return inputs._replace(bonuses=bonuses)

    def _for_next_tag(
        self,
        probs: Float[Array, "B S tags"],
        track: RecordTrack,
        is_pending: Bool[Array, "B K S"],
        is_in_hand: Bool[Array, "B K tags"],
        in_hand: Float[Array, "B K S"],
    ) -> tuple[Float[Array, "B K F"], Float[Array, "B K 1"]]:
        """Returns the log-probability that each field is that of the next tag, and that none is.

        The next tag is that of the first pending position whose field can still be written.
        """
        announced = self.grammar.announced_tags.astype(np.float32)
        can_be_written = jnp.matmul((~track.blocked).astype(jnp.float32), announced.T) > 0
        is_due = can_be_written & ~is_in_hand
        counting = in_hand + _share_of(is_due, probs) * is_pending
        none_before = _none_before(counting)

        next_tags = jnp.einsum("bks,bst->bkt", none_before * is_pending, probs) * can_be_written
        for_fields = jnp.where(announced.any(axis=0), _log(jnp.matmul(next_tags, announced)), 0)
        # The last position is never pending, so all that counts is before it.
        return for_fields, _log(none_before[..., -1:])


def _share_of(
    tags: Bool[Array, "B K tags"], probs: Float[Array, "B S tags"]
) -> Float[Array, "B K S"]:
    """Returns the probability that each position has one of these tags."""
    return jnp.einsum("bkt,bst->bks", tags.astype(probs.dtype), probs)


def _none_before(probs: Float[Array, "B K S"]) -> Float[Array, "B K S"]:
    """Returns the probability that something holds of no earlier position."""
    log_not = jnp.log(jnp.maximum(1 - probs, _EPSILON))
    return jnp.exp(jnp.cumsum(log_not, axis=2) - log_not)


def _log(probs: Array) -> Array:
    return jnp.log(probs + math.exp(_MIN_LOG_PROB))


def with_rows_for_new_fields(params: Params, field_count: int) -> Params:
    """Extends a parent's tagger by the fields that its child has added."""
    tagger = params[NAME]["tagger"]
    extended = np.pad(tagger, ((0, 1 + field_count - len(tagger)), (0, 0)))
    return params | {NAME: params[NAME] | {"tagger": extended}}


def _is_text(sources: Padded[Array]) -> Array:
    positions = jnp.arange(sources.ids.shape[1])
    return (positions > 0) & (positions < sources.lengths[:, None] - 1)
