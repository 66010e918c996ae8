"""The block layout: the paper's sequence under a mask whose keys and values can be cached.

The source attends to itself. The slots come in blocks. A block attends to the source, to the
finished blocks before it, and in both directions within itself.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from bison_jax.data.batches import Padded
from bison_jax.method.layouts.cached import Cached, CachedStep, Encode, RowCache
from bison_jax.method.layouts.full import FullLayout
from bison_jax.method.sequence import Query, source_tokens, with_slots
from bison_jax.models.layers import Past, Tokens
from bison_jax.runtime.shapes import Bool, Int

_SOURCE = -1  # as a slot, which puts the source in a block before all others


class _Places(NamedTuple):
    """Where tokens stand."""

    slot: Int[Array, "... L"]
    is_clean: Bool[Array, "... L"]  # false in the copy with placeholders that training adds


@dataclass(frozen=True)
class BlockLayout(FullLayout, Cached):
    slot_copies = 2

    def slots_per_block(self, slot_count: int) -> int:
        return min(self.block_size, slot_count)

    def _mask(self, queries: _Places, keys: _Places) -> Bool[Array, "... L E"]:
        own_block, block = queries.slot[..., None] // self.block_size, keys.slot // self.block_size
        within_own_block = (block == own_block) & (keys.is_clean == queries.is_clean[..., None])
        finished_before = (block < own_block) & keys.is_clean
        return within_own_block | finished_before

    def sequence(self, sources: Padded[Array], slot_ids: Array, visible: Array) -> Tokens:
        tokens = super().sequence(sources, slot_ids, visible)
        places = _after_source(sources, jnp.arange(slot_ids.shape[1]))
        return tokens._replace(mask=tokens.mask & self._mask(places, places))

    def training_sequence(
        self, sources: Padded[Array], slot_ids: Array, target_ids: Array
    ) -> Tokens:
        """Source, clean copy, slots: the copy stands in for finished blocks, so all train at once.

        No block follows the last, so that one needs no copy.
        """
        slot_count = slot_ids.shape[1]
        copied = (slot_count - 1) // self.block_size * self.block_size
        slots, ids = jnp.r_[:copied, :slot_count], jnp.hstack([target_ids[:, :copied], slot_ids])
        tokens = with_slots(sources, slots=slots, slot_ids=ids, visible=jnp.ones_like(ids, bool))
        places = _after_source(sources, slots, unclean=slot_count)
        return tokens._replace(mask=tokens.mask & self._mask(places, places))

    def suffix_starts(self, slot_count: int, target_length: Array) -> Array:
        """At any of them, so that the draw tells nothing of the target's length."""
        block_starts = jnp.arange(slot_count) // self.block_size * self.block_size
        return jnp.minimum(self.block_size, slot_count - block_starts)

    def step(self, encode: Encode, sources: Padded, query: Query, cache: RowCache) -> CachedStep:
        """Runs the first block that is not cached.

        That may be a finished one: at its last step, one of its slots was still a placeholder.
        """
        width, size = sources.ids.shape[1], self.slots_per_block(query.slot_ids.shape[1])
        slots, source = cache.filled[:, None] + jnp.arange(size), source_tokens(sources)
        all_slots = jnp.arange(cache.layers[0].keys.shape[2] - width)  # of whole blocks, past T
        visible = query.visible.at[:, all_slots].get(mode="fill", fill_value=False)
        is_there = jnp.concatenate([source.mask, visible[:, None]], axis=2)
        places = _Places(slots, is_clean=jnp.ones_like(slots, bool))
        tokens = Tokens(
            ids=jnp.take_along_axis(query.slot_ids, slots, axis=1, mode="clip"),
            # What fills a short last block is invisible, but must not index past the table.
            positions=sources.lengths[:, None] + jnp.minimum(slots, query.slot_ids.shape[1] - 1),
            segments=jnp.ones_like(slots),
            mask=self._mask(places, _after_source(sources, all_slots)) & is_there,
        )
        positions = jnp.hstack([source.positions, sources.lengths[:, None] + all_slots])
        past = Past(cache.layers, offsets=width + cache.filled, positions=positions)
        states, layers = encode(tokens, read=query.read % size, past=past)
        is_answer = query.read[:, 0] < cache.filled + size
        cache = cache._replace(layers=layers, filled=cache.filled + size * ~is_answer)
        return CachedStep(states, is_answer, cache)


def _after_source(sources: Padded[Array], slots: Array, unclean: int = 0) -> _Places:
    """The places of a source and then of these slots, of which the last so many are not clean."""
    slots = jnp.concatenate([jnp.full(sources.ids.shape[1], _SOURCE), slots])
    return _Places(slots, is_clean=jnp.arange(len(slots)) < len(slots) - unclean)
