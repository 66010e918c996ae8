"""Which token a slot gets: the bans, then the most probable one or a sample.

A slot has C logits, and `tokens` [C] says which token each is for.
"""

import jax
import jax.numpy as jnp
from jax import Array

from bison_jax.decoding.draft import Draft
from bison_jax.decoding.options import Options
from bison_jax.runtime.arrays import first_true
from bison_jax.runtime.shapes import Float, Int

BANNED_LOGIT = -1e9  # finite, so that p · log p is 0 and not NaN


def writable(logits: Float[Array, "... C"], tokens: Array, options: Options) -> Array:
    """Without the tokens that are never written."""
    return jnp.where(jnp.isin(tokens, jnp.array(options.banned)), BANNED_LOGIT, logits)


def allowed(
    logits: Float[Array, "K C"], tokens: Array, slots: Array, draft: Draft, options: Options
) -> Array:
    """Without what the user's controls ban from these slots."""
    is_banned = (slots < options.min_length)[:, None] & (tokens == options.special.sep)
    if options.continuations is not None:
        starts_word = jnp.append(options.first_slot_starts_word, draft.fixed(options.special.mask))
        is_banned |= starts_word.at[slots].get(mode="clip")[:, None] & options.continuations[tokens]
    return jnp.where(is_banned, BANNED_LOGIT, logits)


def without_repeats(
    logits: Float[Array, "C"], tokens: Array, draft: Array, slot: Array, options: Options
) -> Array:
    """Without the tokens that, written at `slot` of the draft, would repeat an n-gram."""
    repeats = _would_repeat(draft, slot, options.no_repeat_ngram, options.special.mask)
    banned = jnp.where(repeats & (draft != options.special.sep), draft, -1)
    return jnp.where(jnp.isin(tokens, banned), BANNED_LOGIT, logits)


def pick(
    logits: Float[Array, "K C"],
    tokens: Int[Array, "C"],
    *,
    slots: Int[Array, "K"],  # T where the slot stays covered
    draft: Int[Array, "T"],  # with a placeholder in each slot that was dropped
    key: Array,
    options: Options,
) -> Int[Array, "K"]:
    """The tokens of one example's step."""

    def pick_one(logits: Array, slot: Array) -> Array:
        # Else the output ends: the bans have left no token, or the logits are NaN.
        has_choice = logits.max() > BANNED_LOGIT / 2
        if options.is_sampling:
            logits = _with_noise(logits, jax.random.fold_in(key, slot), options)
        token = tokens[first_true(logits == logits.max())]
        # Writing a placeholder would keep the loop from ever ending.
        has_choice &= ~jnp.isin(token, jnp.array(options.banned))
        return jnp.where(has_choice, token, options.special.sep)

    if not options.no_repeat_ngram:
        return jax.vmap(pick_one)(logits, slots)

    # In turn, since two tokens of the same step could make a repeat between them.
    def pick_and_write(draft: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        logits, slot = inputs
        token = pick_one(without_repeats(logits, tokens, draft, slot, options), slot)
        return draft.at[slot].set(token, mode="drop"), token

    return jax.lax.scan(pick_and_write, draft, (logits, slots))[1]


def log_prob(logits: Float[Array, "C"], tokens: Int[Array, "C"], token: Array) -> Array:
    """Hugely negative for a token that has no logit."""
    return jnp.where(tokens == token, logits, BANNED_LOGIT).max() - jax.nn.logsumexp(logits)


def _with_noise(logits: Array, key: Array, options: Options) -> Array:
    """Scores [C] whose argmax is a sample, by the Gumbel trick."""
    logits = logits - logits.max()
    kept = logits >= _cutoff(logits, jnp.ones_like(logits), options.top_k)
    scaled = jnp.where(kept, logits / options.temperature, -jnp.inf)
    nucleus = logits >= _cutoff(logits, jax.nn.softmax(scaled), options.top_p)
    return jnp.where(nucleus, scaled + jax.random.gumbel(key, logits.shape), -jnp.inf)


def _cutoff(logits: Array, weights: Array, wanted: float) -> Array:
    """The highest logit from which up the weights sum to `wanted`. Quicker than sorting."""

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        is_enough = jnp.where(logits >= middle, weights, 0).sum() >= wanted
        return jnp.where(is_enough, middle, low), jnp.where(is_enough, high, middle)

    # The best logit is 0. The lower bound is below any real one, and above the banned.
    return jax.lax.fori_loop(0, 32, halve, (jnp.float32(-256), jnp.float32(0)))[0]


def _would_repeat(draft: Array, slot: Array, size: int, mask: int) -> Array:
    """For each token [T] of the draft: written at `slot`, would it make an n-gram occur twice?

    No other token can. The n-gram may reach to either side, since slots come in any order.
    """
    starts = jnp.arange(len(draft) - size + 1)
    own_starts = jnp.clip(slot - jnp.arange(size), 0, len(starts) - 1)

    def repeats(token: Array) -> Array:
        grams = draft.at[slot].set(token, mode="drop")[starts[:, None] + jnp.arange(size)]
        is_equal = ((grams[own_starts, None] == grams) & (grams != mask)).all(axis=2)
        return (is_equal & (own_starts[:, None] != starts)).any()

    return jax.vmap(repeats)(draft)
