"""Which token a slot gets: the bans, then the most probable one or a sample."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bison_jax.text.tokenizer import SpecialTokens

BANNED_LOGIT = -1e9  # finite, so that p · log p is 0 and not NaN


@dataclass(frozen=True)
class Rules:
    """The part of the controls that shapes the compiled program."""

    special: SpecialTokens
    unknown: int | None = None  # [UNK], where it is banned too
    is_sampling: bool = False
    no_repeat_ngram: int = 0

    @property
    def banned(self) -> jax.Array:
        special = self.special
        return jnp.array(
            sorted({special.mask, special.pad, special.cls, self.unknown} - {None, special.sep})
        )


class Knobs(NamedTuple):
    """The part that is data: another value needs no new program."""

    slot_ids: Any  # [T], placeholders, and a template's tokens
    length: Any  # T, or the template's
    min_length: Any
    temperature: Any = 1.0
    top_k: Any = 2**31 - 1
    top_p: Any = 1.0
    starts_word: Any = None  # [T], the slots that must not go on with a template's word
    continuations: Any = None  # [V], the tokens that would


def writable(logits: jax.Array, rules: Rules) -> jax.Array:
    """Logits [K, V] without the tokens that are never written."""
    return jnp.where(jnp.isin(jnp.arange(logits.shape[1]), rules.banned), BANNED_LOGIT, logits)


def allowed(logits: jax.Array, slots: jax.Array, rules: Rules, knobs: Knobs) -> jax.Array:
    """Logits [K, V] without what the user's controls ban from the slots [K]."""
    is_end = jnp.arange(logits.shape[1]) == rules.special.sep
    is_banned = (slots < knobs.min_length)[:, None] & is_end
    if knobs.starts_word is not None:
        is_banned |= knobs.starts_word.at[slots].get(mode="clip")[:, None] & knobs.continuations
    return jnp.where(is_banned, BANNED_LOGIT, logits)


def pick(
    logits: jax.Array,  # [K, V]
    slots: jax.Array,  # [K], T where the slot stays covered
    draft: jax.Array,  # [T], with a placeholder in each slot that was dropped
    key: jax.Array,
    rules: Rules,
    knobs: Knobs,
) -> jax.Array:
    """The tokens [K] of one example's step."""

    def pick_one(logits: jax.Array, slot: jax.Array) -> jax.Array:
        if rules.is_sampling:
            logits = _with_noise(logits, jax.random.fold_in(key, slot), knobs)
        token = logits.argmax().astype(jnp.int32)
        # With NaN logits, argmax could name the placeholder and the loop would never end.
        return jnp.where(jnp.isin(token, rules.banned), rules.special.sep, token)

    if not rules.no_repeat_ngram:
        return jax.vmap(pick_one)(logits, slots)

    # In turn, since two tokens of the same step could make a repeat between them.
    def pick_and_write(draft: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> Any:
        logits, slot = inputs
        repeats = _would_repeat(draft, slot, rules.no_repeat_ngram, rules.special.mask)
        banned = jnp.where(repeats & (draft != rules.special.sep), draft, len(logits))
        token = pick_one(logits.at[banned].set(BANNED_LOGIT, mode="drop"), slot)
        return draft.at[slot].set(token, mode="drop"), token

    return jax.lax.scan(pick_and_write, draft, (logits, slots))[1]


def _with_noise(logits: jax.Array, key: jax.Array, knobs: Knobs) -> jax.Array:
    """Scores [V] whose argmax is a sample, by the Gumbel trick."""
    logits = logits - logits.max()
    kept = logits >= _cutoff(logits, jnp.ones_like(logits), knobs.top_k)
    scaled = jnp.where(kept, logits / knobs.temperature, -jnp.inf)
    nucleus = logits >= _cutoff(logits, jax.nn.softmax(scaled), knobs.top_p)
    return jnp.where(nucleus, scaled + jax.random.gumbel(key, logits.shape), -jnp.inf)


def _cutoff(logits: jax.Array, weights: jax.Array, wanted: jax.Array) -> jax.Array:
    """The highest logit from which up the weights sum to `wanted`. Quicker than sorting V."""

    def halve(_: jax.Array, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = (low + high) / 2
        is_enough = jnp.where(logits >= middle, weights, 0).sum() >= wanted
        return jnp.where(is_enough, middle, low), jnp.where(is_enough, high, middle)

    # The best logit is 0. The lower bound is below any real one, and above the banned.
    return jax.lax.fori_loop(0, 32, halve, (jnp.float32(-256), jnp.float32(0)))[0]


def _would_repeat(draft: jax.Array, slot: jax.Array, size: int, mask: int) -> jax.Array:
    """For each token [T] of the draft: written at `slot`, would it make an n-gram occur twice?

    No other token can. The n-gram may reach to either side, since slots come in any order.
    """
    starts = jnp.arange(len(draft) - size + 1)
    own_starts = jnp.clip(slot - jnp.arange(size), 0, len(starts) - 1)

    def repeats(token: jax.Array) -> jax.Array:
        grams = draft.at[slot].set(token, mode="drop")[starts[:, None] + jnp.arange(size)]
        is_equal = ((grams[own_starts, None] == grams) & (grams != mask)).all(axis=2)
        return (is_equal & (own_starts[:, None] != starts)).any()

    return jax.vmap(repeats)(draft)
