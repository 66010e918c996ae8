"""This layout is one stream in which the slots see each other, so they come in any order.

The source attends to itself, as in one stream. A slot shows its token once that is written:

              position   attends to
    [CLS]        0       x x x . . .
    a            1       x x x . . .
    [SEP]        2       x x x . . .
    slot 0       1       x x x x x x
    slot 1       2       x x x x x x
    slot 2       3       x x x x x x

So the source is encoded once, and each pass runs only the slots.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from bison_jax.data.batches import Padded
from bison_jax.method.layouts.cached import CachedStep
from bison_jax.method.layouts.stream import StreamLayout
from bison_jax.method.passes import DecodeCache, Query
from bison_jax.method.sequence import EncoderInput
from bison_jax.models.layers import Past, Tokens


@dataclass(frozen=True)
class AnyOrderLayout(StreamLayout):
    shows_written_tokens = True
    hides_the_end_like_tokens = True
    retries_loops = False

    def slots_per_block(self, slot_count: int) -> int:
        return slot_count

    def attends(self, slots: Array) -> Array:
        return (slots < 0) | (slots[:, None] >= 0)

    def slot_cache_size(self, slot_count: int, read_count: int) -> int:
        return slot_count

    def step(self, sources: Padded[Array], query: Query, cache: DecodeCache) -> CachedStep:
        """A new token changes every slot's entry, so all are run again."""
        source_width = sources.ids.shape[1]
        row_count, slot_count = query.slot_ids.shape
        whole = self.sequence(sources, query.slot_ids, query.visible)
        tokens = Tokens(
            ids=query.slot_ids,
            positions=whole.positions[:, source_width:],
            segments=whole.segments[:, source_width:],
            mask=whole.mask[:, -1:],  # It is the same for all slots.
        )
        first = jnp.zeros(row_count, int)
        past = Past(cache.layers, offsets=source_width + first, positions=whole.positions)
        return CachedStep(
            inputs=EncoderInput(tokens, slot_count, query.read, past),
            final_until=first,
            open_slots=first[:, None] + jnp.arange(slot_count),
            is_ready=jnp.ones(row_count, bool),
            filled=cache.filled,
        )
