"""In one stream every slot is a placeholder, and a hint tells it the token before it.

The source attends to itself, and a slot to the source and the slots up to itself. The slots have
positions of their own, so each side can be as long as the encoder allows:

              position   attends to
    [CLS]        0       x x x . . .
    a            1       x x x . . .
    [SEP]        2       x x x . . .
    slot 0       1       x x x x . .
    slot 1       2       x x x x x .
    slot 2       3       x x x x x x
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from bison_jax.data.batches import Padded
from bison_jax.method.layouts.cached import CachedLayout, CachedStep
from bison_jax.method.layouts.full import FullLayout
from bison_jax.method.passes import DecodeCache, Query
from bison_jax.method.sequence import EncoderInput, source_tokens
from bison_jax.models.layers import Cache, Past, Tokens


@dataclass(frozen=True)
class StreamLayout(FullLayout, CachedLayout):
    shows_written_tokens = False
    encodes_source_first = True
    shares_positions = False
    retries_loops = True

    def slot_cost(self, depth_share: float) -> float:
        return depth_share

    def slots_per_block(self, slot_count: int) -> int:
        return 1

    def sequence(self, sources: Padded[Array], slot_ids: Array, visible: Array) -> Tokens:
        tokens = super().sequence(sources, slot_ids, visible)
        slots = jnp.arange(tokens.ids.shape[1]) - sources.ids.shape[1]  # negative in the source
        slot_positions = _slot_positions(slots, slot_count=slot_ids.shape[1])
        positions = jnp.where(slots < 0, tokens.positions, slot_positions)
        return tokens._replace(positions=positions, mask=tokens.mask & self.attends(slots))

    def attends(self, slots: Array) -> Array:
        """Returns the mask [L, L] of tokens with these slots. The source's are negative."""
        return (slots < 0) | (slots <= slots[:, None])

    def slot_cache_size(self, slot_count: int, read_count: int) -> int:
        return slot_count + read_count

    def step(self, sources: Padded[Array], query: Query, cache: DecodeCache) -> CachedStep:
        """A slot's entry is final once the token before it is, so each slot is run only once."""
        source = source_tokens(sources)
        source_width = sources.ids.shape[1]
        slot_count = query.slot_ids.shape[1]
        row_count, open_count = query.read.shape

        # The pass starts at the first slot that is read, unless an earlier one has no entry yet.
        first = jnp.minimum(cache.filled, query.read[:, 0])
        open_slots = first[:, None] + jnp.arange(open_count)
        entry_slots = jnp.arange(cache.layers[0].keys.shape[2] - source_width)

        sees_source = jnp.broadcast_to(source.mask, (row_count, open_count, source_width))
        sees_slots = entry_slots <= open_slots[..., None]
        tokens = Tokens(
            ids=query.slot_ids[:, :1].repeat(open_count, axis=1),  # All show the placeholder.
            positions=_slot_positions(open_slots, slot_count),
            segments=jnp.ones_like(open_slots),
            mask=jnp.concatenate([sees_source, sees_slots], axis=2),
        )
        entry_positions = jnp.tile(_slot_positions(entry_slots, slot_count), (row_count, 1))
        past = Past(
            cache.layers,
            offsets=source_width + first,
            positions=jnp.hstack([source.positions, entry_positions]),
        )
        return CachedStep(
            inputs=EncoderInput(tokens, open_count, past=past),
            final_until=first - 1,
            open_slots=open_slots,
            is_ready=first == query.read[:, 0],
            filled=first + open_count,
        )

    def appended_slot(
        self, sources: Padded[Array], layers: Cache, slot: Array, placeholder: int
    ) -> EncoderInput:
        """Returns the input for one slot of one unpadded source, whose layers grow by an entry.

        An exported model runs this in place of `step`, since its shapes need not be fixed.
        """
        entries = jnp.arange(layers[0].keys.shape[2] + 1)[None]
        is_source = entries < sources.lengths
        entry_positions = jnp.where(is_source, entries, entries - sources.lengths + 1)
        one = jnp.ones((1, 1), int)
        tokens = Tokens(
            ids=one * placeholder,
            positions=one + slot,
            segments=one,
            mask=jnp.ones((1, 1, 1), bool),
        )
        return EncoderInput(tokens, open_count=1, past=Past(layers, positions=entry_positions))


def _slot_positions(slots: Array, slot_count: int) -> Array:
    """Counts from 1, as the source's words do. A guess past the last slot shares its position."""
    return jnp.minimum(slots + 1, slot_count)
