"""The block layout is the paper's sequence under a mask whose keys and values can be cached.

The source attends to itself. The slots come in blocks. A block attends to the source, to the
finished blocks before it, and in both directions within itself.

Training does all blocks in one pass, with a clean copy of the target for the finished ones.
With two source tokens and four slots in blocks of two:

                     source   clean copy   slots
    source            x x        . .       . . . .
                      x x        . .       . . . .
    clean copy   0    x x        x x       . . . .
                 1    x x        x x       . . . .
    slots        0    x x        . .       x x . .
                 1    x x        . .       x x . .
                 2    x x        x x       . . x x
                 3    x x        x x       . . x x
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from bison_jax.data.batches import Padded
from bison_jax.method.layouts.cached import CachedLayout, CachedStep
from bison_jax.method.layouts.full import FullLayout
from bison_jax.method.passes import DecodeCache, Query
from bison_jax.method.sequence import EncoderInput, source_and_slot_tokens, source_tokens
from bison_jax.models.layers import Past, Tokens

_SOURCE_SLOT = -1  # As a slot's number, this puts the source in a block before all others.
# Up to this many tokens cost a pass nothing extra, since reading the weights takes longer.
_FREE_TOKENS = 16


class _Placement(NamedTuple):
    """The mask depends on each token's slot, and on the copy that it belongs to."""

    slot: Int[Array, "... L"]
    is_clean: Bool[Array, "... L"]  # true for a finished token, false in an open block


@dataclass(frozen=True)
class BlockLayout(FullLayout, CachedLayout):
    tokens_per_slot = 2
    fitted_percentage = 100

    def slots_per_block(self, slot_count: int) -> int:
        return min(self.block_size, slot_count)

    def _mask(self, queries: _Placement, keys: _Placement) -> Bool[Array, "... L E"]:
        query_blocks = queries.slot[..., None] // self.block_size
        key_blocks = keys.slot // self.block_size
        is_same_copy = keys.is_clean == queries.is_clean[..., None]
        within_own_block = (key_blocks == query_blocks) & is_same_copy
        finished_before = (key_blocks < query_blocks) & keys.is_clean
        return within_own_block | finished_before

    def sequence(self, sources: Padded[Array], slot_ids: Array, visible: Array) -> Tokens:
        tokens = super().sequence(sources, slot_ids, visible)
        placement = _place_after_source(sources, jnp.arange(slot_ids.shape[1]))
        return tokens._replace(mask=tokens.mask & self._mask(placement, placement))

    def training_sequence(
        self, sources: Padded[Array], slot_ids: Array, target_ids: Array
    ) -> Tokens:
        """Returns the source, the clean copy of the target, and the slots."""
        slot_count = slot_ids.shape[1]
        # No block follows the last, so that one needs no copy.
        clean_count = (slot_count - 1) // self.block_size * self.block_size
        slots = jnp.r_[:clean_count, :slot_count]  # the two ranges, one after the other
        ids = jnp.hstack([target_ids[:, :clean_count], slot_ids])
        visible = jnp.ones_like(ids, bool)
        tokens = source_and_slot_tokens(sources, slots=slots, slot_ids=ids, visible=visible)
        placement = _place_after_source(sources, slots, open_count=slot_count)
        return tokens._replace(mask=tokens.mask & self._mask(placement, placement))

    def suffix_start_count(self, slot_count: int, target_length: Array) -> Array:
        """A suffix may start at any slot, so that the draw tells nothing of the target's length."""
        block_starts = jnp.arange(slot_count) // self.block_size * self.block_size
        return jnp.minimum(self.block_size, slot_count - block_starts)

    def slot_cache_size(self, slot_count: int, read_count: int) -> int:
        block_size = self.slots_per_block(slot_count)
        whole_blocks = math.ceil(slot_count / block_size) * block_size
        guess_count = max(read_count - block_size, 0)
        # One block may stand before the first, and a guess has a finished and an open entry.
        return block_size + whole_blocks + 2 * guess_count

    def step(self, sources: Padded[Array], query: Query, cache: DecodeCache) -> CachedStep:
        """Plans a pass under the mask of training, with the finished slots as its clean copy.

        A finished block must be run again: at its last step, a slot was still a placeholder.
        That is done beside the next block, unless doubling every pass costs more than it saves.
        Then it gets a pass of its own, for which the row is not ready.
        In blocks of 1, each guess is one more finished slot, with one more open slot after it.
        """
        source = source_tokens(sources)
        source_width = sources.ids.shape[1]
        slot_count = query.slot_ids.shape[1]
        row_count, read_count = query.read.shape
        block_size = self.slots_per_block(slot_count)

        # 1. Choose the slots to run: some finished ones, and the open ones `lead` slots later.
        open_count = max(block_size, read_count)
        reruns_beside = block_size == 1 or 2 * block_size * row_count <= _FREE_TOKENS
        lead = block_size if reruns_beside else 0
        finished_count = open_count if reruns_beside else 0
        block_start = query.read[:, 0] // block_size * block_size
        first = jnp.minimum(cache.filled, block_start - lead)
        finished_slots = first[:, None] + jnp.arange(finished_count)
        open_slots = first[:, None] + lead + jnp.arange(open_count)
        slots = jnp.hstack([finished_slots, open_slots])
        placement = _Placement(slots, is_clean=jnp.arange(slots.shape[1]) < finished_count)

        # 2. Find the slot of each entry of the cache, which begins `lead` slots before slot 0.
        # The pass writes its entries in one piece, so the open slots' follow the finished ones',
        # and may stand later than their own places.
        entries = jnp.arange(cache.layers[0].keys.shape[2] - source_width) - lead
        is_clean = entries < first[:, None] + finished_count
        entry_slots = jnp.where(is_clean, entries, entries - finished_count + lead)
        entry_placement = _Placement(entry_slots[:, None], is_clean[:, None])

        # 3. Build the mask.
        is_visible = (entry_slots >= 0) & _at_slots(query.visible, entry_slots)
        is_visible &= entry_slots < slot_count
        sees_slots = self._mask(placement, entry_placement) & is_visible[:, None]
        sees_source = jnp.broadcast_to(source.mask, (*slots.shape, source_width))

        # 4. Build the input. In blocks of 1 all open slots are covered, so they show what the
        # last slot that is read holds.
        shown_slots = open_slots
        if block_size == 1:
            shown_slots = query.read[:, -1:].repeat(open_count, axis=1)
        tokens = Tokens(
            ids=_at_slots(query.slot_ids, jnp.hstack([finished_slots, shown_slots])),
            # A slot past either end is invisible, but must not index past the table.
            positions=sources.lengths[:, None] + jnp.clip(slots, 0, slot_count - 1),
            segments=jnp.ones_like(slots),
            mask=jnp.concatenate([sees_source, sees_slots], axis=2),
        )
        past = Past(
            cache.layers,
            offsets=source_width + lead + first,
            positions=jnp.hstack([source.positions, sources.lengths[:, None] + entry_slots]),
        )
        read = jnp.minimum(query.read - open_slots[:, :1], open_count - 1)

        # 5. A row is ready if the pass has reached the block that it reads.
        is_ready = query.read[:, 0] < open_slots[:, 0] + block_size
        if reruns_beside:
            filled = first + finished_count
        else:
            filled = jnp.where(is_ready, first, first + block_size)
        inputs = EncoderInput(tokens, open_count, read, past)
        return CachedStep(inputs, first, open_slots, is_ready, filled)


def _at_slots(values: Array, slots: Int[Array, "B K"]) -> Array:
    """Picks from values [B, T]. A slot past either end gets the value at that end."""
    return jnp.take_along_axis(values, jnp.maximum(slots, 0), axis=1, mode="clip")


def _place_after_source(sources: Padded[Array], slots: Array, open_count: int = 0) -> _Placement:
    """Places a source and then these slots. All but the last `open_count` of them are clean."""
    slots = jnp.concatenate([jnp.full(sources.ids.shape[1], _SOURCE_SLOT), slots])
    return _Placement(slots, is_clean=jnp.arange(len(slots)) < len(slots) - open_count)
