"""These guesses at the next tokens cost no pass of the model. They are not in the paper.

A guess goes on copying the source, unless the guide knows better. The guide is a hash table of what
the training targets most often did in a context. A wrong guess costs only time.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from bison_jax.data.batches import Padded
from bison_jax.method import cursor
from bison_jax.method.cursor import Cursor
from bison_jax.text.privacy import MIN_SOURCES_TO_SAVE

# An entry of the guide is a context's key, its guess, and how often that was right, in percent.
Entries = Int[np.ndarray, "N 3"]
NO_ENTRIES = np.zeros((0, 3), np.int32)

# A guess in the guide is a token, or a negative number that stands for a token of the source:
# -1 for the one at the cursor, and -2 and -3 for the two after that.
_COPY_AT_CURSOR = -1
LOWEST_GUESS = -3

_TABLE_SIZE = 2**16
_GUESS_BITS = 32  # Learning packs a key and a guess into one number, with the guess in these bits.
_RECENT_COUNT = 3
_NO_TOKEN = -1

# Each row is a kind of context, and marks the facts that it holds. The columns are the last three
# tokens, the token at the cursor, the cursor's idle count, and the token after the cursor.
_CONTEXT_KINDS = np.array(
    [
        [1, 1, 1, 0, 0, 0],
        [0, 1, 1, 0, 0, 0],
        [0, 0, 1, 0, 0, 0],
        [0, 0, 1, 1, 0, 0],
        [0, 0, 0, 1, 1, 0],
        [0, 0, 0, 1, 1, 1],
        [0, 0, 1, 1, 0, 1],
    ]
)
_HASH_FACTORS = np.array(
    [0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F, 0x165667B1, 0xCC9E2D51], np.uint32
)


class GuessContext(NamedTuple):
    """A guess knows this much of the tokens before its slot."""

    recent_tokens: Int[Array, "3"]
    cursor: Cursor


class SpareTokens(NamedTuple):
    """The model's choices after a wrong guess cannot be written, but they make good guesses.

    That is because a mistake seldom changes what comes words later.
    """

    contexts: GuessContext  # in which each choice was made
    tokens: Int[Array, "K"]
    is_spare: Bool[Array, "K"]  # The others were written.

    def instead_of(self, guess: Array, context: GuessContext) -> Array:
        """Returns the first spare token that was chosen in a like context, or else the guess."""
        has_same_cursor = self.contexts.cursor.position == context.cursor.position
        has_same_token_before = self.contexts.recent_tokens[:, -1] == context.recent_tokens[-1]
        fits = self.is_spare & has_same_cursor & has_same_token_before
        return jnp.where(fits.any(), self.tokens[fits.argmax()], guess)


def start(source: Padded[Array]) -> GuessContext:
    """Returns the context of one example's first slot."""
    return GuessContext(jnp.full(_RECENT_COUNT, _NO_TOKEN), cursor.start(source))


def after(context: GuessContext, token: Array, source: Padded[Array]) -> GuessContext:
    """Returns the next slot's context, given a slot's context and its token."""
    moved_cursor = cursor.after(context.cursor, token, source, placeholder=_NO_TOKEN)
    return GuessContext(jnp.append(context.recent_tokens[1:], token), moved_cursor)


def guess(context: GuessContext, source: Padded[Array], guide: Array) -> Array:
    """Returns the token of the context's most reliable entry, or else the one at the cursor."""
    return _look_up(_context_keys(context, source), _tokens_from_cursor(context, source), guide)


def _look_up(keys: Any, copies: Any, guide: Any) -> Any:
    """Takes keys [..., kinds] and copies [..., 3], in NumPy or JAX, and returns the guesses."""
    arrays = keys.__array_namespace__()
    stored_keys, guesses, chances = arrays.moveaxis(guide[keys % _TABLE_SIZE], -1, 0)
    chances = arrays.where(stored_keys == keys, chances, 0)
    best = arrays.take_along_axis(guesses, chances.argmax(axis=-1, keepdims=True), axis=-1)
    best = arrays.where(chances.any(axis=-1, keepdims=True), best, _COPY_AT_CURSOR)
    copied_token = arrays.take_along_axis(copies, (_COPY_AT_CURSOR - best).clip(0), axis=-1)
    return arrays.where(best < 0, copied_token, best)[..., 0]


def as_table(entries: Entries) -> Int[np.ndarray, "size 3"]:
    """Returns the hash table in which `guess` looks these entries up."""
    table = np.zeros((_TABLE_SIZE, 3), np.int32)
    table[entries[:, 0] % _TABLE_SIZE] = entries
    return table


def learn(
    sources: Padded[np.ndarray],
    targets: Padded[np.ndarray],
    *,
    source_numbers: np.ndarray | None = None,  # of text/privacy.py. Without them, all differ.
) -> Entries:
    """Returns the entries of a guide for these training rows."""
    # 1. List the N written tokens, each with its row, its context and what it could have copied.
    keys, copies, tokens, rows = _written_tokens(sources, targets)

    # 2. Count how often each guess was right in each context.
    all_pairs, pair_rows = _right_guesses(keys, copies, tokens, rows)
    pair_sources = pair_rows if source_numbers is None else source_numbers[pair_rows]
    pairs, counts = _count_common_pairs(all_pairs, pair_sources)
    pair_keys = pairs >> _GUESS_BITS
    guesses = pairs % 2**_GUESS_BITS + LOWEST_GUESS

    # 3. Turn the counts into percentages. The added 1 makes a rare context less sure.
    distinct_keys, key_counts = np.unique(keys, return_counts=True)
    chances = 100 * counts // (key_counts[np.searchsorted(distinct_keys, pair_keys)] + 1)
    entries = np.stack([pair_keys, guesses, chances], axis=1).astype(np.int32)

    # 4. Each place in the table goes to the entry that was right most often. A copy says more
    # than a token, and it wins a tie because it is sorted first.
    entries = entries[np.argsort(-counts, kind="stable")]
    _, winners = np.unique(entries[:, 0] % _TABLE_SIZE, return_index=True)
    return entries[winners]


def guessed_share(
    entries: Entries, sources: Padded[np.ndarray], targets: Padded[np.ndarray]
) -> float:
    """Returns the share of these targets' tokens that a guide guesses, given those before."""
    keys, copies, tokens, _ = _written_tokens(sources, targets)
    is_right = _look_up(keys, copies, as_table(entries)) == tokens
    return int(is_right.sum()) / max(len(tokens), 1)


def _written_tokens(
    sources: Padded[np.ndarray], targets: Padded[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Returns the keys [N, kinds], the copies [N, 3], the N tokens themselves, and their rows."""
    is_written = np.arange(targets.ids.shape[1]) < targets.lengths[:, None]
    is_written &= targets.ids[:, :1] >= 0  # A fixed answer is not written.
    keys, copies = jax.device_get(_keys_and_copies(sources, targets.ids))
    rows, _ = is_written.nonzero()
    return keys[is_written], copies[is_written], targets.ids[is_written], rows


def _right_guesses(
    keys: Int[np.ndarray, "N kinds"],
    copies: Int[np.ndarray, "N 3"],
    tokens: Int[np.ndarray, "N"],
    rows: Int[np.ndarray, "N"],
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each context's key packed with each guess that was right in it, and their rows.

    A token is always right as itself, and may be right as a copy too.
    """
    packed_keys = keys.astype(np.int64) << _GUESS_BITS
    pairs = [packed_keys | (tokens[:, None] - LOWEST_GUESS)]
    pair_rows = [rows]
    for copy_guess in range(LOWEST_GUESS, 0):
        is_right = copies[:, _COPY_AT_CURSOR - copy_guess] == tokens
        pairs.append(packed_keys[is_right] | (copy_guess - LOWEST_GUESS))
        pair_rows.append(rows[is_right])
    return np.concatenate(pairs).ravel(), np.concatenate(pair_rows).repeat(len(_CONTEXT_KINDS))


def _count_common_pairs(pairs: np.ndarray, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct pairs in ascending order, and how often each occurs.

    A pair that fewer than three sources have is left out, since it may be a secret.
    """
    order = np.lexsort((sources, pairs))  # Equal pairs are in the order of their sources.
    distinct_pairs, firsts, counts = np.unique(pairs[order], return_index=True, return_counts=True)
    lasts = firsts + counts - 1
    changes_so_far = np.append(0, np.cumsum(np.diff(sources[order]) != 0))
    source_counts = 1 + changes_so_far[lasts] - changes_so_far[firsts]
    is_common = source_counts >= MIN_SOURCES_TO_SAVE
    return distinct_pairs[is_common], counts[is_common]


@jax.jit
@jax.vmap
def _keys_and_copies(source: Padded[Array], target_ids: Array) -> tuple[Array, Array]:
    """Returns each slot's context keys, and the tokens that it could copy."""

    def step(context: GuessContext, token: Array) -> tuple[GuessContext, tuple[Array, Array]]:
        keys = _context_keys(context, source)
        copies = _tokens_from_cursor(context, source)
        return after(context, token, source), (keys, copies)

    _, keys_and_copies = jax.lax.scan(step, start(source), target_ids)
    return keys_and_copies


def _tokens_from_cursor(context: GuessContext, source: Padded[Array]) -> Int[Array, "3"]:
    """Returns the tokens that the guesses -1, -2 and -3 stand for."""
    positions = context.cursor.position + jnp.arange(-LOWEST_GUESS)
    return source.ids[jnp.minimum(positions, source.lengths - 1)]


def _context_keys(context: GuessContext, source: Padded[Array]) -> Int[Array, "kinds"]:
    """Returns a hash of each kind of context. Saved guides depend on it, so it must not change."""
    copies = _tokens_from_cursor(context, source)
    facts = jnp.hstack([context.recent_tokens, copies[0], context.cursor.idle, copies[1]])
    # Even _NO_TOKEN becomes 1, so that a fact that is held differs from one that is left out.
    held_facts = jnp.uint32(_CONTEXT_KINDS * (facts + 2))
    sums = (held_facts * _HASH_FACTORS).sum(axis=1)
    hashes = sums ^ (sums >> 15)
    return jnp.int32(hashes >> 1)  # 31 bits, so that a key is never negative
