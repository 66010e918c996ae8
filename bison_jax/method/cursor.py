"""Where in the source a copy would go on, given the tokens before a slot. Not in the paper.

Nothing here is learnt, so training and generation agree. The functions take one example.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from bison_jax.data.batches import Padded
from bison_jax.text.codes import token_of

LONGEST_MATCH, MOST_IDLE, MOST_COVERED = 3, 3, 7
# In tenths: what a match earns for each token, and loses for each position from the cursor.
_PER_TOKEN, _PER_AHEAD, _PER_BEHIND, _MOST_LOST = 10, 2, 4, 15
# And for a position that was copied before. Going back there is how a copy falls into a loop.
_IF_COPIED = 20


class Cursor(NamedTuple):
    position: Array  # of the source token that a copy would take next
    matches: Int[Array, "S"]  # how many of the last tokens equal those before each position
    idle: Array  # the tokens in a row that did not move it
    covered: Array  # the placeholders since it last moved
    copied: Bool[Array, "S"]  # the positions that it has moved just past


def start(source: Padded[Array]) -> Cursor:
    """[CLS] counts as written, so the first token of the source follows a match of one."""
    places, zero = jnp.arange(source.ids.shape[0]), jnp.int32(0)
    return Cursor(jnp.int32(1), jnp.int32(places == 1), zero, zero, copied=places < 0)


def after(cursor: Cursor, token: Array, source: Padded[Array], placeholder: int) -> Cursor:
    places = jnp.arange(source.ids.shape[0])
    holds_it = (token_of(source.ids) == token_of(token)) & (places < source.lengths - 1)
    lengths = jnp.where(holds_it, jnp.minimum(cursor.matches + 1, LONGEST_MATCH), 0)
    ahead = places - cursor.position
    lost = jnp.minimum(jnp.maximum(_PER_AHEAD * ahead, -_PER_BEHIND * ahead), _MOST_LOST)
    scores = _PER_TOKEN * lengths - lost - jnp.where(cursor.copied, _IF_COPIED, 0)
    moves, is_covered = scores.max() > 0, token == placeholder
    idle = jnp.where(is_covered, cursor.idle, cursor.idle + 1)
    covered = jnp.where(is_covered, cursor.covered + 1, cursor.covered)
    return Cursor(
        position=jnp.where(moves, scores.argmax() + 1, cursor.position),
        matches=jnp.pad(lengths[:-1], (1, 0)),
        idle=jnp.where(moves, 0, jnp.minimum(idle, MOST_IDLE)),
        covered=jnp.where(moves, 0, jnp.minimum(covered, MOST_COVERED)),
        copied=cursor.copied | (moves & (places == scores.argmax())),
    )
