"""Which token a slot gets: the bans, then the most probable one or a sample."""

import jax
import jax.numpy as jnp
from jax import Array

from bison_jax.decoding.options import Options
from bison_jax.runtime.shapes import Float, Int

BANNED_LOGIT = -1e9  # finite, so that p · log p is 0 and not NaN


def writable(logits: Float[Array, "K V"], options: Options) -> Float[Array, "K V"]:
    """Without the tokens that are never written."""
    is_banned = jnp.isin(jnp.arange(logits.shape[1]), jnp.array(options.banned))
    return jnp.where(is_banned, BANNED_LOGIT, logits)


def allowed(logits: Float[Array, "K V"], slots: Int[Array, "K"], options: Options) -> Array:
    """Without what the user's controls ban from these slots."""
    is_end = jnp.arange(logits.shape[1]) == options.special.sep
    is_banned = (slots < options.min_length)[:, None] & is_end
    if options.starts_word is not None and options.continuations is not None:
        is_banned |= options.starts_word.at[slots].get(mode="clip")[:, None] & options.continuations
    return jnp.where(is_banned, BANNED_LOGIT, logits)


def without_repeats(
    logits: Float[Array, "V"], draft: Array, slot: Array, options: Options
) -> Array:
    """Without the tokens that, written at `slot` of the draft, would repeat an n-gram."""
    repeats = _would_repeat(draft, slot, options.no_repeat_ngram, options.special.mask)
    banned = jnp.where(repeats & (draft != options.special.sep), draft, len(logits))
    return logits.at[banned].set(BANNED_LOGIT, mode="drop")


def pick(
    logits: Float[Array, "K V"],
    *,
    slots: Int[Array, "K"],  # T where the slot stays covered
    draft: Int[Array, "T"],  # with a placeholder in each slot that was dropped
    key: Array,
    options: Options,
) -> Int[Array, "K"]:
    """The tokens of one example's step."""

    def pick_one(logits: Array, slot: Array) -> Array:
        if options.is_sampling:
            logits = _with_noise(logits, jax.random.fold_in(key, slot), options)
        token = logits.argmax().astype(jnp.int32)
        # With NaN logits, argmax could name the placeholder and the loop would never end.
        return jnp.where(jnp.isin(token, jnp.array(options.banned)), options.special.sep, token)

    if not options.no_repeat_ngram:
        return jax.vmap(pick_one)(logits, slots)

    # In turn, since two tokens of the same step could make a repeat between them.
    def pick_and_write(draft: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        logits, slot = inputs
        token = pick_one(without_repeats(logits, draft, slot, options), slot)
        return draft.at[slot].set(token, mode="drop"), token

    return jax.lax.scan(pick_and_write, draft, (logits, slots))[1]


def _with_noise(logits: Array, key: Array, options: Options) -> Array:
    """Scores [V] whose argmax is a sample, by the Gumbel trick."""
    logits = logits - logits.max()
    kept = logits >= _cutoff(logits, jnp.ones_like(logits), options.top_k)
    scaled = jnp.where(kept, logits / options.temperature, -jnp.inf)
    nucleus = logits >= _cutoff(logits, jax.nn.softmax(scaled), options.top_p)
    return jnp.where(nucleus, scaled + jax.random.gumbel(key, logits.shape), -jnp.inf)


def _cutoff(logits: Array, weights: Array, wanted: float) -> Array:
    """The highest logit from which up the weights sum to `wanted`. Quicker than sorting V."""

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
