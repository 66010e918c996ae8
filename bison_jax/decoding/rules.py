"""Which token a slot gets: the bans, then the most probable one or a sample.

A slot has C logits, and `tokens` [C] says which token each is for.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int

from bison_jax.decoding.canvas import Canvas
from bison_jax.decoding.controls import LARGEST
from bison_jax.method.passes import IMPOSSIBLE
from bison_jax.runtime.arrays import first_true
from bison_jax.text.codes import code_of, token_of
from bison_jax.text.tokenizer import SpecialTokens


class Sampling(struct.PyTreeNode):
    temperature: float = 1.0
    top_k: int = LARGEST
    top_p: float = 1.0

    def with_noise(self, logits: Float[Array, "C"], key: Array) -> Float[Array, "C"]:
        """Scores whose argmax is a sample, by the Gumbel trick."""
        logits = logits - logits.max()
        kept = logits >= _cutoff(logits, jnp.ones_like(logits), self.top_k, self.top_k < LARGEST)
        scaled = jnp.where(kept, logits / self.temperature, -jnp.inf)
        nucleus = logits >= _cutoff(logits, jax.nn.softmax(scaled), self.top_p, self.top_p < 1)
        return jnp.where(nucleus, scaled + jax.random.gumbel(key, logits.shape), -jnp.inf)


class Blanks(struct.PyTreeNode):
    """A template's blank starts a word where it follows a fixed token."""

    continuations: Bool[Array, "V"]  # the tokens that go on with a word
    first_starts_word: bool


class Rules(struct.PyTreeNode):
    special: SpecialTokens = struct.field(pytree_node=False)
    banned: tuple[int, ...] = struct.field(pytree_node=False)  # the tokens that are never written
    no_repeat_ngram: int = struct.field(pytree_node=False, default=0)
    min_length: int = 0
    sampling: Sampling | None = None
    blanks: Blanks | None = None  # with templates

    def writable(self, logits: Float[Array, "K C"], tokens: Int[Array, "C"]) -> Float[Array, "K C"]:
        """Without the tokens that are never written."""
        return jnp.where(jnp.isin(tokens, jnp.array(self.banned)), IMPOSSIBLE, logits)

    def allowed(
        self, logits: Float[Array, "K C"], tokens: Array, slots: Int[Array, "K"], canvas: Canvas
    ) -> Float[Array, "K C"]:
        """Without what the user's controls ban from these slots."""
        is_banned = (slots < self.min_length)[:, None] & (tokens == self.special.sep)
        if self.blanks:
            starts = jnp.append(self.blanks.first_starts_word, canvas.fixed(self.special.mask))
            starts_word = starts.at[slots].get(mode="clip")
            is_banned |= starts_word[:, None] & self.blanks.continuations[tokens]
        return jnp.where(is_banned, IMPOSSIBLE, logits)

    def without_repeats(
        self, logits: Float[Array, "C"], tokens: Array, slot_ids: Int[Array, "T"], slot: Array
    ) -> Float[Array, "C"]:
        """Without the tokens that, written at `slot`, would repeat an n-gram."""
        slot_ids = token_of(slot_ids)
        repeats = _would_repeat(slot_ids, slot, self.no_repeat_ngram, self.special.mask)
        banned = jnp.where(repeats & (slot_ids != self.special.sep), slot_ids, -1)
        return jnp.where(jnp.isin(tokens, banned), IMPOSSIBLE, logits)

    def column(self, logits: Float[Array, "C"], key: Array) -> Int[Array, ""]:
        """That of the highest logit, or of a sample."""
        scores = self.sampling.with_noise(logits, key) if self.sampling else logits
        return first_true(scores == scores.max())

    def pick(
        self,
        logits: Float[Array, "K C"],
        tokens: Int[Array, "C"],
        *,
        slots: Int[Array, "K"],  # T where the slot stays covered
        slot_ids: Int[Array, "T"],  # with a placeholder in each slot that was dropped
        key: Array,
    ) -> Int[Array, "K"]:
        """The tokens of one example's step."""

        def pick_one(logits: Array, slot: Array) -> Array:
            token = tokens[self.column(logits, jax.random.fold_in(key, slot))]
            # Else the output ends: the bans have left no token, or the logits are NaN.
            has_choice = logits.max() > IMPOSSIBLE / 2
            # Writing a placeholder would keep the loop from ever ending.
            has_choice &= ~jnp.isin(token, jnp.array(self.banned))
            return jnp.where(has_choice, token, self.special.sep)

        if not self.no_repeat_ngram:
            return jax.vmap(pick_one)(logits, slots)

        # In turn, since two tokens of the same step could make a repeat between them.
        def pick_and_write(slot_ids: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            logits, slot = inputs
            token = pick_one(self.without_repeats(logits, tokens, slot_ids, slot), slot)
            return slot_ids.at[slot].set(token, mode="drop"), token

        return jax.lax.scan(pick_and_write, slot_ids, (logits, slots))[1]

    def with_forms(
        self,
        forms: Callable[[Array], Array] | None,
        tokens: Int[Array, "K"],
        slots: Int[Array, "K"],
        key: Array,
    ) -> tuple[Int[Array, "K"], Float[Array, "K"]]:
        """The codes of these slots' tokens, and the log-probabilities of their forms."""
        if forms is None:
            return tokens, jnp.zeros(len(tokens))
        log_probs = forms(tokens)
        keys = jax.vmap(lambda slot: jax.random.fold_in(jax.random.fold_in(key, slot), 1))(slots)
        chosen = jax.vmap(self.column)(log_probs, keys)
        # After NaN the output ends, and that takes the first form.
        chosen = jnp.where(tokens == self.special.sep, 0, chosen)
        return code_of(tokens, chosen), log_probs[jnp.arange(len(tokens)), chosen]


def log_prob(logits: Float[Array, "C"], tokens: Int[Array, "C"], token: Array) -> Float[Array, ""]:
    """Hugely negative for a token that has no logit."""
    return jnp.where(tokens == token, logits, IMPOSSIBLE).max() - jax.nn.logsumexp(logits)


def _cutoff(logits: Array, weights: Array, wanted: Array | float, is_set: bool) -> Array:
    """The highest logit from which up the weights sum to `wanted`. Quicker than sorting."""

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        is_enough = jnp.where(logits >= middle, weights, 0).sum() >= wanted
        return jnp.where(is_enough, middle, low), jnp.where(is_enough, high, middle)

    # The best logit is 0. The lower bound is below any real one, and above the banned.
    bounds = jnp.float32(-256), jnp.float32(0)
    return jax.lax.cond(is_set, lambda: jax.lax.fori_loop(0, 32, halve, bounds), lambda: bounds)[0]


def _would_repeat(slot_ids: Array, slot: Array, size: int, mask: int) -> Array:
    """For each token in the slots: written at `slot`, would it make an n-gram occur twice?

    No other token can. The n-gram may reach to either side, since slots come in any order.
    """
    starts, offsets = jnp.arange(len(slot_ids) - size + 1), jnp.arange(size)
    places = starts[:, None] + offsets

    def repeated(offset: Array) -> Array:
        """For the n-gram that has the slot at this offset, the others that it could equal."""
        own_start, candidates = slot - offset, slot_ids[starts + offset, None]
        grams = jnp.where(places == slot, candidates, slot_ids[places])
        own = slot_ids.at[own_start + offsets].get(mode="clip")
        is_equal = (jnp.where(offsets == offset, candidates, own) == grams) & (grams != mask)
        fits = (own_start >= 0) & (own_start < len(starts))
        return is_equal.all(axis=1) & (starts != own_start) & fits

    return jnp.zeros(len(slot_ids), bool).at[places].max(jax.vmap(repeated, out_axes=1)(offsets))
