"""All passes get the hints' tracks here, so training and generation agree."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from bison_jax.data.batches import Padded
from bison_jax.method.hints.base import Hint, Track

Tracks = dict[str, Track]  # by the hint's name


def start(hints: Sequence[Hint], source: Padded[Array]) -> Tracks:
    """Returns the tracks of one example's first slot."""
    return {hint.name: hint.start(source) for hint in hints}


def after(hints: Sequence[Hint], tracks: Tracks, token: Array, source: Padded[Array]) -> Tracks:
    """Returns the next slot's tracks, given a slot's tracks and its token or placeholder."""
    return {hint.name: hint.after(tracks[hint.name], token, source) for hint in hints}


def in_blocks(
    hints: Sequence[Hint],
    block_size: int,
    slot_ids: Int[Array, "T"],
    finished_ids: Int[Array, "T"],
    source: Padded[Array],
) -> Tracks:
    """Returns the tracks [T] of all slots of one example.

    A slot sees `finished_ids` in the blocks before its own, and `slot_ids` within its own.
    """
    slot_count = len(slot_ids)

    def step(tracks: Tracks, token: Array) -> tuple[Tracks, Tracks]:
        return after(hints, tracks, token, source), tracks

    def tracks_along(first_tracks: Tracks, token_ids: Array) -> Tracks:
        _, tracks = jax.lax.scan(step, first_tracks, token_ids)
        return tracks

    if block_size >= slot_count:
        return tracks_along(start(hints, source), slot_ids)

    finished_tracks = tracks_along(start(hints, source), finished_ids)
    block_start_tracks = jax.tree.map(lambda x: x[::block_size], finished_tracks)
    padding = -slot_count % block_size
    blocks = jnp.pad(slot_ids, (0, padding)).reshape(-1, block_size)
    block_tracks = jax.vmap(tracks_along)(block_start_tracks, blocks)  # [blocks, block_size]
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:slot_count], block_tracks)


def renewed(
    hints: Sequence[Hint],
    count: int,
    tracks: Tracks,  # of all slots of one example
    first: Int[Array, ""],
    slot_ids: Int[Array, "T"],
    source: Padded[Array],
) -> Tracks:
    """Returns the tracks, with those of the `count` slots after `first` worked out again."""

    def step(tracks: Tracks, token: Array) -> tuple[Tracks, Tracks]:
        next_tracks = after(hints, tracks, token, source)
        return next_tracks, next_tracks

    slots = first + jnp.arange(count)
    first_tracks = jax.tree.map(lambda x: x[first], tracks)
    _, new_tracks = jax.lax.scan(step, first_tracks, slot_ids.at[slots].get(mode="clip"))
    return jax.tree.map(
        lambda old, new: old.at[slots + 1].set(new, mode="drop"), tracks, new_tracks
    )


def at(tracks: Tracks, slots: Int[Array, "B K"]) -> Tracks:
    """Picks some slots of each row from a batch's tracks [B, slots]."""
    rows = jnp.arange(len(slots))[:, None]
    return jax.tree.map(lambda x: x[rows, slots], tracks)
