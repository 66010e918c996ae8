"""Where in the source a copy would go on, given the tokens before a slot. Not in the paper.

Nothing here is learnt, so training and generation agree. Most functions take one example.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bison_jax.data.batches import Padded
from bison_jax.runtime.shapes import Bool, Int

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
    places, zero = jnp.arange(len(source.ids)), jnp.int32(0)
    return Cursor(jnp.int32(1), jnp.int32(places == 1), zero, zero, copied=places < 0)


def after(cursor: Cursor, token: Array, source: Padded[Array], placeholder: int) -> Cursor:
    places = jnp.arange(len(source.ids))
    holds_it = (source.ids == token) & (places < source.lengths - 1)
    lengths = jnp.where(holds_it, jnp.minimum(cursor.matches + 1, LONGEST_MATCH), 0)
    ahead = places - cursor.position
    lost = jnp.minimum(jnp.maximum(_PER_AHEAD * ahead, -_PER_BEHIND * ahead), _MOST_LOST)
    scores = _PER_TOKEN * lengths - lost - _IF_COPIED * cursor.copied
    moves, is_covered = scores.max() > 0, token == placeholder
    return Cursor(
        position=jnp.where(moves, scores.argmax() + 1, cursor.position),
        matches=jnp.roll(lengths, 1),
        idle=jnp.where(moves, 0, jnp.minimum(cursor.idle + ~is_covered, MOST_IDLE)),
        covered=jnp.where(moves, 0, jnp.minimum(cursor.covered + is_covered, MOST_COVERED)),
        copied=cursor.copied | (moves & (places == scores.argmax())),
    )


def along(
    first: Cursor, slot_ids: Int[Array, "T"], source: Padded[Array], placeholder: int
) -> tuple[Cursor, Cursor]:
    """The cursor after the last of these slots, and that of each [T]."""

    def step(cursor: Cursor, token: Array) -> tuple[Cursor, Cursor]:
        return after(cursor, token, source, placeholder), cursor

    return jax.lax.scan(step, first, slot_ids)


def renewed(
    cursors: Cursor,  # of each slot
    first: Array,
    slot_ids: Int[Array, "T"],
    source: Padded[Array],
    *,
    count: int,
    placeholder: int,
) -> Cursor:
    """With those of the `count` slots after `first` worked out again."""

    def step(cursor: Cursor, token: Array) -> tuple[Cursor, Cursor]:
        moved = after(cursor, token, source, placeholder)
        return moved, moved

    slots = first + jnp.arange(count)
    start = jax.tree.map(lambda x: x[first], cursors)
    _, later = jax.lax.scan(step, start, slot_ids.at[slots].get(mode="clip"))
    return jax.tree.map(lambda old, new: old.at[slots + 1].set(new, mode="drop"), cursors, later)


def in_blocks(
    slot_ids: Int[Array, "T"],
    finished_ids: Int[Array, "T"],  # what a slot sees of the blocks before its own
    source: Padded[Array],
    placeholder: int,
    block_size: int,
) -> Cursor:
    """That of each slot [T]."""
    walk = functools.partial(along, source=source, placeholder=placeholder)
    if block_size >= len(slot_ids):
        return walk(start(source), slot_ids)[1]
    firsts = jax.tree.map(lambda x: x[::block_size], walk(start(source), finished_ids)[1])
    blocks = jnp.pad(slot_ids, (0, -len(slot_ids) % block_size)).reshape(-1, block_size)
    _, cursors = jax.vmap(walk)(firsts, blocks)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(slot_ids)], cursors)


def at(cursors: Cursor, slots: Int[Array, "B K"]) -> Cursor:
    """Of a batch's cursors [B, T], those of these slots."""
    return jax.tree.map(lambda x: x[jnp.arange(len(slots))[:, None], slots], cursors)
