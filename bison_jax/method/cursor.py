"""The cursor is where in the source a copy would go on, given the tokens before a slot.

It keeps its place when a word is replaced. With the source `a b c d`:

    written so far    (nothing)   a   a x   a x c
    cursor at             a       b    b      d

It is not in the paper. Nothing here is learnt, so training and generation agree. The functions
take one example.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from bison_jax.data.batches import Padded
from bison_jax.text.codes import token_of

# The cursor's counts stop at these.
MAX_MATCH = 3
MAX_IDLE = 3
MAX_COVERED = 7

# The score of a position that holds the written token, in tenths.
_REWARD_PER_MATCHED_TOKEN = 10
_PENALTY_PER_POSITION_AHEAD = 2
_PENALTY_PER_POSITION_BEHIND = 4
_MAX_DISTANCE_PENALTY = 15
_PENALTY_IF_COPIED = 20  # Going back to what was copied is how a copy falls into a loop.


class Cursor(NamedTuple):
    position: Array  # of the source token that a copy would take next
    matches: Int[Array, "S"]  # how many of the last tokens equal those before each position
    idle: Array  # how many tokens in a row did not move it
    covered: Array  # how many placeholders there were since it last moved
    copied: Bool[Array, "S"]  # the positions that it has moved just past


def start(source: Padded[Array]) -> Cursor:
    """Returns the cursor of the first slot."""
    positions = jnp.arange(source.ids.shape[0])
    return Cursor(
        position=jnp.int32(1),
        # [CLS] counts as written, so the first token of the source follows a match of one.
        matches=jnp.int32(positions == 1),
        idle=jnp.int32(0),
        covered=jnp.int32(0),
        copied=positions < 0,  # nothing yet
    )


def after(cursor: Cursor, token: Array, source: Padded[Array], placeholder: int) -> Cursor:
    """Returns the cursor of the slot after one that holds this token, or the placeholder."""
    positions = jnp.arange(source.ids.shape[0])

    # 1. A position that holds the token ends a match. The closing [SEP] has nothing after it.
    holds_token = (token_of(source.ids) == token_of(token)) & (positions < source.lengths - 1)
    match_lengths = jnp.where(holds_token, jnp.minimum(cursor.matches + 1, MAX_MATCH), 0)

    # 2. A match scores more if it is long, near the cursor, and not copied yet.
    offsets = positions - cursor.position
    distance_penalty = jnp.maximum(
        _PENALTY_PER_POSITION_AHEAD * offsets, -_PENALTY_PER_POSITION_BEHIND * offsets
    )
    distance_penalty = jnp.minimum(distance_penalty, _MAX_DISTANCE_PENALTY)
    copy_penalty = jnp.where(cursor.copied, _PENALTY_IF_COPIED, 0)
    scores = _REWARD_PER_MATCHED_TOKEN * match_lengths - distance_penalty - copy_penalty

    # 3. If the best score is positive, the cursor moves just past it. Else it counts its wait.
    moves = scores.max() > 0
    best = scores.argmax()
    is_covered = token == placeholder
    idle = jnp.where(is_covered, cursor.idle, cursor.idle + 1)
    covered = jnp.where(is_covered, cursor.covered + 1, cursor.covered)
    return Cursor(
        position=jnp.where(moves, best + 1, cursor.position),
        matches=jnp.pad(match_lengths[:-1], (1, 0)),  # shifted to the position after each match
        idle=jnp.where(moves, 0, jnp.minimum(idle, MAX_IDLE)),
        covered=jnp.where(moves, 0, jnp.minimum(covered, MAX_COVERED)),
        copied=cursor.copied | (moves & (positions == best)),
    )
