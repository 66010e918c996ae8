"""Guesses at the next tokens that cost no pass of the model. Not in the paper.

A guess goes on copying the source, unless the guide knows better. The guide is a hash table of what
the training targets most often did in a context. A wrong guess costs only time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from bison_jax.data.batches import Padded
from bison_jax.method import cursor as cursors
from bison_jax.method.cursor import Cursor
from bison_jax.text.spelling import FEWEST_ROWS

Entries = Int[np.ndarray, "N 3"]  # a context's key, its guess, and how often that was right, in %
NO_ENTRIES = np.zeros((0, 3), np.int32)
# Beside a token, a guess may be the source's at the cursor, or one of the two after that.
COPY, LOWEST = -1, -3
_TABLE_SIZE = 2**16
_NO_TOKEN = -1
# What each kind of context holds, of: the last three tokens, the token at the cursor, its idle
# count, and the token after the cursor.
_CONTEXTS = np.array(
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
_FACTORS = np.array(
    [0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F, 0x165667B1, 0xCC9E2D51], np.uint32
)


class Context(NamedTuple):
    """All that a guess knows of the tokens before its slot."""

    recent: Int[Array, "3"]
    cursor: Cursor


class Spare(NamedTuple):
    """The model's choices after a wrong guess. A mistake seldom changes what comes words later."""

    contexts: Context  # in which each was made
    tokens: Int[Array, "K"]
    is_spare: Bool[Array, "K"]  # The others were written.

    def instead_of(self, guess: Array, context: Context) -> Array:
        then, now = self.contexts, context
        fits = self.is_spare & (then.cursor.position == now.cursor.position)
        fits &= then.recent[:, -1] == now.recent[-1]
        return jnp.where(fits.any(), self.tokens[fits.argmax()], guess)


def start(source: Padded[Array]) -> Context:
    return Context(jnp.full(3, _NO_TOKEN), cursors.start(source))


def after(context: Context, token: Array, source: Padded[Array]) -> Context:
    moved = cursors.after(context.cursor, token, source, placeholder=_NO_TOKEN)
    return Context(jnp.append(context.recent[1:], token), moved)


def guess(context: Context, source: Padded[Array], guide: Array) -> Array:
    keys = _keys(context, source)
    stored, guesses, chances = guide[keys % _TABLE_SIZE].T
    chances = jnp.where(stored == keys, chances, 0)
    best = jnp.where(chances.any(), guesses[chances.argmax()], COPY)
    return jnp.where(best < 0, _ahead(context, source)[COPY - best], best)


def as_table(entries: Entries) -> Int[np.ndarray, "size 3"]:
    table = np.zeros((_TABLE_SIZE, 3), np.int32)
    table[entries[:, 0] % _TABLE_SIZE] = entries
    return table


def learn(sources: Padded[np.ndarray], targets: Padded[np.ndarray]) -> Entries:
    """The guide's entries. What fewer than three rows did is left out, since it may be a secret."""
    is_real = np.arange(targets.ids.shape[1]) < targets.lengths[:, None]
    is_real &= targets.ids[:, :1] >= 0  # A fixed answer is not written.
    keys, ahead = (np.asarray(x)[is_real] for x in _keys_and_copies(sources, targets.ids))
    tokens = targets.ids[is_real]
    # A token may have been right as itself and as a copy. The copy says more, and wins a tie.
    right = [(np.ones(len(tokens), bool), tokens[:, None] - LOWEST)]
    right += [(ahead[:, COPY - x] == tokens, x - LOWEST) for x in range(LOWEST, 0)]
    packed = np.concatenate([(np.int64(keys[at]) << 32 | guess).ravel() for at, guess in right])
    rows = np.concatenate([is_real.nonzero()[0][at].repeat(len(_CONTEXTS)) for at, _ in right])
    order = np.argsort(packed, kind="stable")  # Equal pairs stay in the order of their rows.
    pairs, firsts, counts = np.unique(packed[order], return_index=True, return_counts=True)
    row_changes = np.append(0, np.cumsum(np.diff(rows[order]) != 0))
    is_common = 1 + row_changes[firsts + counts - 1] - row_changes[firsts] >= FEWEST_ROWS
    pairs, counts = pairs[is_common], counts[is_common]
    distinct, totals = np.unique(keys, return_counts=True)
    chances = 100 * counts // (totals[np.searchsorted(distinct, pairs >> 32)] + 1)
    entries = np.stack([pairs >> 32, pairs % 2**32 + LOWEST, chances], axis=1).astype(np.int32)
    # Each place in the table goes to the entry that was right most often.
    entries = entries[np.argsort(-counts, kind="stable")]
    return entries[np.unique(entries[:, 0] % _TABLE_SIZE, return_index=True)[1]]


@jax.jit
@jax.vmap
def _keys_and_copies(source: Padded[Array], target_ids: Array) -> tuple[Array, Array]:
    def step(context: Context, token: Array) -> tuple[Context, tuple[Array, Array]]:
        return after(context, token, source), (_keys(context, source), _ahead(context, source))

    return jax.lax.scan(step, start(source), target_ids)[1]


def _ahead(context: Context, source: Padded[Array]) -> Int[Array, "3"]:
    """The tokens that the guesses from COPY down stand for."""
    places = context.cursor.position + jnp.arange(-LOWEST)
    return source.ids[jnp.minimum(places, source.lengths - 1)]


def _keys(context: Context, source: Padded[Array]) -> Int[Array, "kinds"]:
    """A hash of each kind of context. Saved guides depend on it."""
    ahead = _ahead(context, source)
    facts = jnp.hstack([context.recent, ahead[0], context.cursor.idle, ahead[1]])
    # From 1 up, so that a fact that is left out differs from every one that is held.
    sums = (jnp.uint32(_CONTEXTS * (facts + 2)) * _FACTORS).sum(axis=1)
    return jnp.int32((sums ^ sums >> 15) >> 1)
