"""The hints' tracks along the slots. All passes get them here, so training and generation agree."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from bison_jax.data.batches import Padded
from bison_jax.method.hints.base import Hint, Track

Tracks = dict[str, Track]  # by the hint's name


def start(hints: Sequence[Hint], source: Padded[Array]) -> Tracks:
    return {hint.name: hint.start(source) for hint in hints}


def in_blocks(
    hints: Sequence[Hint],
    block_size: int,
    slot_ids: Int[Array, "T"],
    finished_ids: Int[Array, "T"],  # what a slot sees of the blocks before its own
    source: Padded[Array],
) -> Tracks:
    """Those of each slot [T] of one example."""

    def along(first: Tracks, token_ids: Array) -> Tracks:
        return jax.lax.scan(lambda x, y: (after(hints, x, y, source), x), first, token_ids)[1]

    if block_size >= len(slot_ids):
        return along(start(hints, source), slot_ids)
    firsts = jax.tree.map(lambda x: x[::block_size], along(start(hints, source), finished_ids))
    blocks = jnp.pad(slot_ids, (0, -len(slot_ids) % block_size)).reshape(-1, block_size)
    tracks = jax.vmap(along)(firsts, blocks)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(slot_ids)], tracks)


def renewed(
    hints: Sequence[Hint],
    count: int,
    tracks: Tracks,  # of each slot of one example
    first: Int[Array, ""],
    slot_ids: Int[Array, "T"],
    source: Padded[Array],
) -> Tracks:
    """With those of the `count` slots after `first` worked out again."""

    def step(before: Tracks, token: Array) -> tuple[Tracks, Tracks]:
        later = after(hints, before, token, source)
        return later, later

    slots = first + jnp.arange(count)
    known = jax.tree.map(lambda x: x[first], tracks)
    _, later = jax.lax.scan(step, known, slot_ids.at[slots].get(mode="clip"))
    return jax.tree.map(lambda old, new: old.at[slots + 1].set(new, mode="drop"), tracks, later)


def at(tracks: Tracks, slots: Int[Array, "B K"]) -> Tracks:
    """Of a batch's tracks [B, slots], those of these slots."""
    return jax.tree.map(lambda x: x[jnp.arange(len(slots))[:, None], slots], tracks)


def after(hints: Sequence[Hint], tracks: Tracks, token: Array, source: Padded[Array]) -> Tracks:
    return {hint.name: hint.after(tracks[hint.name], token, source) for hint in hints}
