"""The rules say which token a slot gets: after the bans, the most probable one or a sample.

A slot has C logits, and `tokens` [C] says which token each is for.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int

from bison_jax.decoding.canvas import Canvas
from bison_jax.decoding.controls import MAX_INT32
from bison_jax.method.passes import IMPOSSIBLE, Prediction
from bison_jax.models.layers import row_log_softmax
from bison_jax.runtime.arrays import first_true
from bison_jax.text.codes import code_of, token_of
from bison_jax.text.tokenizer import SpecialTokens

# Where the best logit is 0, this is below any real one, and above the banned.
_LOWEST_CUTOFF = -256
_BISECTION_STEPS = 32
_NO_TOKEN = -1


class Sampling(struct.PyTreeNode):
    """Sampling keeps the `top_k` best tokens, and of those the best that make up `top_p`."""

    temperature: float = 1.0
    top_k: int = MAX_INT32
    top_p: float = 1.0

    def with_noise(self, logits: Float[Array, "C"], key: Array) -> Float[Array, "C"]:
        """Returns scores whose argmax is a sample, by the Gumbel trick."""
        logits = logits - logits.max()
        ones = jnp.ones_like(logits)
        in_top_k = logits >= _cutoff(logits, ones, self.top_k, is_set=self.top_k < MAX_INT32)
        scaled = jnp.where(in_top_k, logits / self.temperature, -jnp.inf)
        probabilities = jax.nn.softmax(scaled)
        in_top_p = logits >= _cutoff(logits, probabilities, self.top_p, is_set=self.top_p < 1)
        return jnp.where(in_top_p, scaled + jax.random.gumbel(key, logits.shape), -jnp.inf)


class Blanks(struct.PyTreeNode):
    """A template's blank must start a word where it follows one of the template's tokens."""

    continuations: Bool[Array, "V"]  # the tokens that go on with a word
    first_starts_word: bool  # whether a blank in the first slot must start a word too

    def bans(
        self, tokens: Int[Array, "C"], slots: Int[Array, "K"], is_from_template: Bool[Array, "T"]
    ) -> Bool[Array, "K C"]:
        starts_word = jnp.append(self.first_starts_word, is_from_template)  # shifted by one slot
        starts_word = starts_word.at[slots].get(mode="clip")
        return starts_word[:, None] & self.continuations[tokens]


class Rules(struct.PyTreeNode):
    """Every search bans and picks tokens through these methods, which take one example."""

    special: SpecialTokens = struct.field(pytree_node=False)
    banned: tuple[int, ...] = struct.field(pytree_node=False)  # the tokens that are never written
    no_repeat_ngram: int = struct.field(pytree_node=False, default=0)
    min_length: int = 0
    sampling: Sampling | None = None
    blanks: Blanks | None = None  # only with templates
    bans_repeats: bool = True  # With false, the same program runs without the ban on n-grams.

    def writable(
        self, logits: Float[Array, "*K C"], tokens: Int[Array, "C"]
    ) -> Float[Array, "*K C"]:
        """Bans the tokens that are never written.

        A token's log-probability is taken after this ban, and before all the others.
        """
        return jnp.where(jnp.isin(tokens, jnp.array(self.banned)), IMPOSSIBLE, logits)

    def log_probs(self, prediction: Prediction) -> Float[Array, "... C"]:
        """Returns the log-probabilities that an output is scored by, with any penalties."""
        log_probs = row_log_softmax(self.writable(prediction.logits, prediction.tokens))
        return log_probs if prediction.penalties is None else log_probs + prediction.penalties

    def allowed(
        self, logits: Float[Array, "K C"], tokens: Array, slots: Int[Array, "K"], canvas: Canvas
    ) -> Float[Array, "K C"]:
        """Bans what the minimum length or a template rules out in these slots."""
        is_banned = (slots < self.min_length)[:, None] & (tokens == self.special.sep)
        if self.blanks is not None:
            is_banned |= self.blanks.bans(tokens, slots, canvas.is_from_template(self.special.mask))
        return jnp.where(is_banned, IMPOSSIBLE, logits)

    def without_repeats(
        self, logits: Float[Array, "C"], tokens: Array, slot_ids: Int[Array, "T"], slot: Array
    ) -> Float[Array, "C"]:
        """Bans the tokens that, written at `slot`, would repeat an n-gram."""

        def with_ban() -> Array:
            slot_tokens = token_of(slot_ids)
            repeats = _would_repeat(slot_tokens, slot, self.no_repeat_ngram, self.special.mask)
            repeats &= slot_tokens != self.special.sep
            repeating_tokens = jnp.where(repeats, slot_tokens, _NO_TOKEN)
            return jnp.where(jnp.isin(tokens, repeating_tokens), IMPOSSIBLE, logits)

        return jax.lax.cond(self.bans_repeats, with_ban, lambda: logits)

    def pick_column(self, logits: Float[Array, "C"], key: Array) -> Int[Array, ""]:
        """Returns the column of the highest logit, or that of a sample."""
        scores = logits if self.sampling is None else self.sampling.with_noise(logits, key)
        return first_true(scores == scores.max())

    def pick_tokens(
        self,
        logits: Float[Array, "K C"],
        tokens: Int[Array, "C"],
        *,
        slots: Int[Array, "K"],  # T where the slot stays covered
        slot_ids: Int[Array, "T"],  # with a placeholder in each slot that was dropped
        key: Array,
    ) -> Int[Array, "K"]:
        """Returns a token for each of these slots."""

        def pick(logits: Array, slot: Array) -> Array:
            token = tokens[self.pick_column(logits, jax.random.fold_in(key, slot))]
            # The output ends where the bans have left no token, or where the logits are NaN.
            has_choice = logits.max() > IMPOSSIBLE / 2
            # Writing a placeholder would keep the loop from ever ending.
            has_choice &= ~jnp.isin(token, jnp.array(self.banned))
            return jnp.where(has_choice, token, self.special.sep)

        if not self.no_repeat_ngram:
            return jax.vmap(pick)(logits, slots)

        # The slots take turns, since two tokens of the same step could make a repeat between them.
        def pick_and_write(slot_ids: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            logits, slot = inputs
            token = pick(self.without_repeats(logits, tokens, slot_ids, slot), slot)
            return slot_ids.at[slot].set(token, mode="drop"), token

        _, picked = jax.lax.scan(pick_and_write, slot_ids, (logits, slots))
        return picked

    def pick_forms(
        self,
        forms: Callable[[Array], Array] | None,  # a prediction's
        tokens: Int[Array, "K"],
        slots: Int[Array, "K"],
        key: Array,
    ) -> tuple[Int[Array, "K"], Float[Array, "K"]]:
        """Gives each slot's token a form. Returns the codes, and the forms' log-probabilities."""
        if forms is None:
            return tokens, jnp.zeros(len(tokens))

        def form_key(slot: Array) -> Array:
            token_key = jax.random.fold_in(key, slot)
            return jax.random.fold_in(token_key, 1)

        log_probs = forms(tokens)
        picked = jax.vmap(self.pick_column)(log_probs, jax.vmap(form_key)(slots))
        # [SEP] takes the first form even after NaN, so that the output ends.
        picked = jnp.where(tokens == self.special.sep, 0, picked)
        return code_of(tokens, picked), log_probs[jnp.arange(len(tokens)), picked]


def log_prob(
    log_probs: Float[Array, "C"], tokens: Int[Array, "C"], token: Array
) -> Float[Array, ""]:
    """Returns a token's log-probability, which is hugely negative if it has no column."""
    return jnp.where(tokens == token, log_probs, IMPOSSIBLE).max()


def _cutoff(logits: Array, weights: Array, needed: Array | float, is_set: bool) -> Array:
    """Returns the highest cutoff at which the weights of the logits that reach it sum to `needed`.

    It bisects, which is quicker than sorting. The best logit must be 0. Unless `is_set`, the
    cutoff lets every real logit through.
    """

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        is_enough = jnp.where(logits >= middle, weights, 0).sum() >= needed
        return jnp.where(is_enough, middle, low), jnp.where(is_enough, high, middle)

    widest = (jnp.float32(_LOWEST_CUTOFF), jnp.float32(0))
    low, _ = jax.lax.cond(
        is_set, lambda: jax.lax.fori_loop(0, _BISECTION_STEPS, halve, widest), lambda: widest
    )
    return low


def _would_repeat(
    slot_tokens: Int[Array, "T"], slot: Array, size: int, placeholder: int
) -> Bool[Array, "T"]:
    """Marks the slots whose token, written at `slot` too, would make an n-gram occur twice.

    No other token can. The n-gram may reach to either side, since slots come in any order.
    For bigrams and the last slot of `a b c a _`, the result marks `b`.
    """
    starts = jnp.arange(len(slot_tokens) - size + 1)
    offsets = jnp.arange(size)
    ngram_slots = starts[:, None] + offsets  # [n-grams, size]

    def equal_ngrams(offset: Array) -> Array:
        """Marks the n-grams that could equal the new one which has `slot` at this offset."""
        new_start = slot - offset
        # To equal another n-gram, the new one must take that one's token at the offset.
        candidates = slot_tokens[starts + offset, None]
        other_ngrams = jnp.where(ngram_slots == slot, candidates, slot_tokens[ngram_slots])
        new_ngram = slot_tokens.at[new_start + offsets].get(mode="clip")
        new_ngrams = jnp.where(offsets == offset, candidates, new_ngram)
        is_equal = (new_ngrams == other_ngrams) & (other_ngrams != placeholder)
        is_within_slots = (new_start >= 0) & (new_start < len(starts))
        return is_equal.all(axis=1) & (starts != new_start) & is_within_slots

    repeats = jax.vmap(equal_ngrams, out_axes=1)(offsets)  # [n-grams, size]
    return jnp.zeros(len(slot_tokens), bool).at[ngram_slots].max(repeats)
