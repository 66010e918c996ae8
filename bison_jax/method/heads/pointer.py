"""The pointer: a slot may take a token from the source. Not in the paper.

One softmax runs over the vocabulary head's log-probabilities and a score for each source position.
A token's probability is the sum over its entries (See et al., 2017; Gu et al., 2016).
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Bool, Float

from bison_jax.codec import Codec
from bison_jax.data.batches import Padded
from bison_jax.method.cross_entropy import sum_over_slots
from bison_jax.method.cursor import LONGEST_MATCH
from bison_jax.method.heads.base import SOURCE_STATES, Head, Kept, Reading, Wrapper
from bison_jax.method.heads.vocabulary import Cut, Full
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
# Few rows show what to do with the equal pieces of 1000000, or with the rest of a character's
# bytes. So a copy goes on through them, until some rows say otherwise.
_FIRST_MIDWAY_GATE = 12.0


@dataclass(frozen=True)
class Pointer(Wrapper):
    inner: Full
    feeds: bool = False  # whether the vocabulary head is shown what is pointed at
    first_byte: int | None = None  # its token, where the source has forms

    @classmethod
    def of(cls, codec: Codec, inner: Full) -> Head:
        feeds = LAYOUTS[codec.settings.layout].is_one_stream
        first_byte = codec.tokenizer.first_mark if codec.has_forms else None
        return cls(inner, feeds, first_byte) if codec.settings.pointer else inner

    def init(self, config: TransformerConfig, key: Array) -> Params:
        """It starts out inclined to copy the token at the cursor."""
        signs = [2.0] * LONGEST_MATCH + [1.0 if offset == 0 else -2.0 for offset in _OFFSETS]
        signs += [-2.0]  # for what is copied already
        signs += [0.0] if self.feeds else []  # and for any token that is written already
        width, (query_key, source_key) = config.width, jax.random.split(key)
        own = {
            "query": 0.02 * jax.random.normal(query_key, (width, width)),
            "key": 0.02 * jax.random.normal(source_key, (width, 2 * width)),
            "signs": {"weight": jnp.zeros((len(signs), width)), "bias": jnp.array(signs)},
        }
        if self.feeds:
            own["feed"] = jnp.zeros((width, width))
        if self.first_byte:
            own["midway"] = {
                "weight": jnp.zeros((1, width)),
                "bias": jnp.full(1, _FIRST_MIDWAY_GATE),
            }
        return {_NAME: own}

    def source_states_needed(self, width: int) -> int:
        return width

    def prefill(self, config: TransformerConfig, params: Params, states: Array) -> Kept:
        """Keys of each position and the one before, so that a slot can ask what follows a word."""
        before = jnp.pad(states[:, :-1], ((0, 0), (1, 0), (0, 0)))
        both = jnp.concatenate([states, before], axis=2)
        keys = {_NAME: linear(config, both, params[_NAME]["key"])}
        return keys | {SOURCE_STATES: states} if self.feeds else keys

    def _fed(self, params: Params, reading: Reading, scores: Float[Array, "B K S"]) -> Reading:
        if not self.feeds:
            return reading
        config, shares = reading.config, row_softmax(scores)
        pointed = product(config, "bks,bsh->bkh", shares, reading.kept[SOURCE_STATES])
        fed = linear(config, pointed, params[_NAME]["feed"])
        return reading._replace(states=reading.states + fed)

    def copy_scores(self, params: Params, reading: Reading) -> Float[Array, "B K S"]:
        """The closing [SEP] can be pointed at, which is how a copy ends. [CLS] cannot."""
        config, own, keys = reading.config, params[_NAME], reading.kept[_NAME]
        cursors, places = reading.tracks[CursorWord.name], jnp.arange(keys.shape[1])
        queries = linear(config, reading.states, own["query"]) / math.sqrt(config.width)
        gates = linear(config, reading.states, own["signs"]["weight"]) + own["signs"]["bias"]
        offsets = jnp.clip(places - cursors.position[..., None], _OFFSETS[0], _OFFSETS[-1])
        signs = [  # [B, K, signs, S]
            cursors.matches[:, :, None] > jnp.arange(LONGEST_MATCH)[:, None],
            offsets[:, :, None] == jnp.array(_OFFSETS)[:, None],
            cursors.copied[:, :, None],
        ]
        signs += [~reading.tracks[Unwritten.name][:, :, None]] if self.feeds else []
        by_sign = (gates[..., None] * jnp.concatenate(signs, axis=2)).sum(axis=2)
        if self.first_byte:
            gate = linear(config, reading.states, own["midway"]["weight"]) + own["midway"]["bias"]
            is_midway = (reading.sources.ids - self.first_byte) >> 6 == 0b10  # in a character
            is_midway |= _within_repeats(reading)
            goes_on = (offsets == 0) & (cursors.matches > 0) & is_midway[:, None]
            by_sign += jnp.where(goes_on, gate, 0)
        by_content = product(config, "bkh,bsh->bks", queries, keys)
        is_open = (places > 0) & (places < reading.sources.lengths[:, None])
        return jnp.where(is_open[:, None], by_content + by_sign, IMPOSSIBLE)

    def predict(self, params: Params, reading: Reading) -> Prediction:
        """A cut head gains a column for each source position, for the tokens that it lacks."""
        scores, sources = self.copy_scores(params, reading), reading.sources
        written = self.inner.predict(params, self._fed(params, reading, scores))
        log_probs, tokens = row_log_softmax(written.logits), written.tokens
        columns, has_column = self.inner.columns(sources.ids)
        if isinstance(self.inner, Cut):
            firsts = first_true(sources.ids[:, :, None] == sources.ids[:, None])
            columns = jnp.where(has_column, columns, tokens.shape[1] + firsts)
            more = ((0, 0), (0, 0), (0, sources.ids.shape[1]))
            log_probs = jnp.pad(log_probs, more, constant_values=IMPOSSIBLE)
            tokens = jnp.hstack([tokens, sources.ids])
        logits = jax.vmap(mixed)(log_probs, scores, Padded(columns, sources.lengths))
        return Prediction(logits, tokens)

    def loss(
        self, params: Params, reading: Reading, targets: Padded[Array], carries_loss: Array
    ) -> Loss:
        scores = self.copy_scores(params, reading)
        holds_it = reading.sources.ids[:, None] == targets.ids[..., None]
        copied = jax.nn.logsumexp(jnp.where(holds_it, scores, IMPOSSIBLE), axis=2)
        # The log of all weight, of which the vocabulary head has 1.
        log_total = jax.nn.softplus(jax.nn.logsumexp(scores, axis=2))
        columns, has_column = self.inner.columns(targets.ids)
        carries_loss &= has_column | (copied > IMPOSSIBLE / 2)
        config = reading.config

        def losses(params: Params, inputs: tuple[Array, ...], labels: tuple[Array, Array]) -> Array:
            (states, copied, log_total), (columns, has_column) = inputs, labels
            logits = masked_lm.logits(config, params, states)
            written = -optax.softmax_cross_entropy_with_integer_labels(logits, columns)
            return log_total - jnp.logaddexp(jnp.where(has_column, written, IMPOSSIBLE), copied)

        states = self._fed(params, reading, scores).states
        inputs, labels = (states, copied, log_total), (columns, has_column)
        total = sum_over_slots(losses, self.inner.own_params(params), inputs, labels, carries_loss)
        return Loss(total, carries_loss.sum())


def _within_repeats(reading: Reading) -> Bool[Array, "B S"]:
    """The glued tokens of those runs without a space in which some token stands twice."""
    ids, is_glued = reading.sources.ids, reading.source_forms >= GLUED
    runs = jnp.cumsum(~is_glued, axis=1)
    is_same_run = runs[:, :, None] == runs[:, None]
    is_repeated = (is_same_run & (ids[:, :, None] == ids[:, None])).sum(axis=2) > 1
    return is_glued & (is_same_run & is_repeated[:, None]).any(axis=2)


def mixed(
    log_probs: Float[Array, "K C"], scores: Float[Array, "K S"], source: Padded[Array]
) -> Float[Array, "K C"]:
    """One example's logits. The source is given as the columns of its tokens."""
    places, best = jnp.arange(source.ids.shape[0]), scores.max(axis=1, keepdims=True)
    is_same = (source.ids[:, None] == source.ids).astype(scores.dtype)
    weights = jnp.matmul(jnp.exp(scores - best), is_same, precision="highest")
    pointed = best + jnp.log(jnp.maximum(weights, jnp.finfo(weights.dtype).tiny))
    columns = jnp.where((places > 0) & (places < source.lengths), source.ids, log_probs.shape[1])
    sums = jnp.logaddexp(log_probs[:, source.ids], pointed)
    return log_probs.at[:, columns].set(sums, mode="drop")
