"""The block layout: the paper's sequence under a mask whose keys and values can be cached.

The source attends to itself. The slots come in blocks. A block attends to the source, to the
finished blocks before it, and in both directions within itself.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from bison_jax.data.batches import Padded
from bison_jax.method.layouts.cached import Cached, CachedStep
from bison_jax.method.layouts.full import FullLayout
from bison_jax.method.passes import Memory, Query
from bison_jax.method.sequence import View, source_tokens, with_slots
from bison_jax.models.layers import Past, Tokens

_SOURCE = -1  # as a slot, which puts the source in a block before all others
_FREE_TOKENS = 16  # Reading the weights takes longer than computing with so many.


class _Places(NamedTuple):
    """Where tokens stand."""

    slot: Int[Array, "... L"]
    is_clean: Bool[Array, "... L"]  # false in the copy with placeholders that training adds


@dataclass(frozen=True)
class BlockLayout(FullLayout, Cached):
    slot_copies = 2
    fitted_percentage = 100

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

    def slot_entries(self, slot_count: int, read_count: int) -> int:
        size = self.slots_per_block(slot_count)
        guesses = max(read_count - size, 0)
        return slot_count + -slot_count % size + size + 2 * guesses

    def step(self, sources: Padded[Array], query: Query, memory: Memory) -> CachedStep:
        """Under the mask of training, with the finished slots as its clean copy.

        A finished block must be run again: at its last step, a slot was still a placeholder.
        That is done beside the next block, unless doubling every pass costs more than it saves.
        In blocks of 1, each guess is one more finished slot, with one more open slot after it.
        """
        width, slot_count = sources.ids.shape[1], query.slot_ids.shape[1]
        (rows, read_count), size = query.read.shape, self.slots_per_block(slot_count)
        is_beside = size == 1 or 2 * size * rows <= _FREE_TOKENS
        lead, open_count = size if is_beside else 0, max(size, read_count)
        carried = open_count if is_beside else 0  # finished slots in the pass
        first = jnp.minimum(memory.filled, query.read[:, 0] // size * size - lead)
        finished = first[:, None] + jnp.arange(carried)
        open_slots = first[:, None] + lead + jnp.arange(open_count)

        # The pass writes its entries in one piece, so the open slots' stand later than their own.
        numbers = jnp.arange(memory.layers[0].keys.shape[2] - width) - lead
        is_clean = numbers < first[:, None] + carried
        entry_slots = jnp.where(is_clean, numbers, numbers - carried + lead)
        is_there = (entry_slots >= 0) & _at(query.visible, entry_slots) & (entry_slots < slot_count)
        slots = jnp.hstack([finished, open_slots])
        places = _Places(slots, is_clean=jnp.arange(slots.shape[1]) < carried)
        sees = self._mask(places, _Places(entry_slots[:, None], is_clean[:, None]))
        source = source_tokens(sources)
        sees_source = jnp.broadcast_to(source.mask, (*slots.shape, width))

        # In blocks of 1 all open slots are covered, as the last that is read is.
        shown = open_slots if size > 1 else query.read[:, -1:].repeat(open_count, axis=1)
        tokens = Tokens(
            ids=_at(query.slot_ids, jnp.hstack([finished, shown])),
            # A slot past either end is invisible, but must not index past the table.
            positions=sources.lengths[:, None] + jnp.clip(slots, 0, slot_count - 1),
            segments=jnp.ones_like(slots),
            mask=jnp.concatenate([sees_source, sees & is_there[:, None]], axis=2),
        )
        positions = jnp.hstack([source.positions, sources.lengths[:, None] + entry_slots])
        past = Past(memory.layers, offsets=width + lead + first, positions=positions)
        read = jnp.minimum(query.read - open_slots[:, :1], open_count - 1)
        is_ready = query.read[:, 0] < open_slots[:, 0] + size
        filled = first + carried if is_beside else jnp.where(is_ready, first, first + size)
        return CachedStep(View(tokens, open_count, read, past), first, open_slots, is_ready, filled)


def _at(values: Array, slots: Int[Array, "B K"]) -> Array:
    return jnp.take_along_axis(values, jnp.maximum(slots, 0), axis=1, mode="clip")


def _after_source(sources: Padded[Array], slots: Array, unclean: int = 0) -> _Places:
    """The places of a source and then of these slots, of which the last so many are not clean."""
    slots = jnp.concatenate([jnp.full(sources.ids.shape[1], _SOURCE), slots])
    return _Places(slots, is_clean=jnp.arange(len(slots)) < len(slots) - unclean)
