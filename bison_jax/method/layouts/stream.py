"""One stream: every slot is a placeholder, which a hint tells of the token before it.

The source attends to itself, and a slot to the source and the slots up to itself. The slots have
positions of their own, so each side can be as long as the encoder allows.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from bison_jax.data.batches import Padded
from bison_jax.method.layouts.cached import Cached, CachedStep
from bison_jax.method.layouts.full import FullLayout
from bison_jax.method.passes import Memory, Query
from bison_jax.method.sequence import View, source_tokens
from bison_jax.models.layers import Past, Tokens


@dataclass(frozen=True)
class StreamLayout(FullLayout, Cached):
    is_one_stream = True
    shares_positions = False
    retries_loops = True

    def slot_cost(self, depth_share: float) -> float:
        return depth_share

    def slots_per_block(self, slot_count: int) -> int:
        return 1

    def sequence(self, sources: Padded[Array], slot_ids: Array, visible: Array) -> Tokens:
        tokens, width = super().sequence(sources, slot_ids, visible), sources.ids.shape[1]
        slots = jnp.arange(tokens.ids.shape[1]) - width
        positions = jnp.where(slots < 0, tokens.positions, _positions(slots, slot_ids.shape[1]))
        is_seen = (slots < 0) | (slots <= slots[:, None])
        return tokens._replace(positions=positions, mask=tokens.mask & is_seen)

    def slot_entries(self, slot_count: int, read_count: int) -> int:
        return slot_count + read_count

    def step(self, sources: Padded[Array], query: Query, memory: Memory) -> CachedStep:
        """A slot's entry is final once the token before it is, so it is run only once."""
        source, (rows, count) = source_tokens(sources), query.read.shape
        width, slot_count = sources.ids.shape[1], query.slot_ids.shape[1]
        first = jnp.minimum(memory.filled, query.read[:, 0])
        slots = first[:, None] + jnp.arange(count)
        entries = jnp.arange(memory.layers[0].keys.shape[2] - width)
        sees_source = jnp.broadcast_to(source.mask, (rows, count, width))
        tokens = Tokens(
            ids=query.slot_ids[:, :1].repeat(count, axis=1),
            positions=_positions(slots, slot_count),
            segments=jnp.ones_like(slots),
            mask=jnp.concatenate([sees_source, entries <= slots[..., None]], axis=2),
        )
        positions = jnp.hstack(
            [source.positions, jnp.tile(_positions(entries, slot_count), (rows, 1))]
        )
        view = View(tokens, count, past=Past(memory.layers, width + first, positions))
        return CachedStep(view, first - 1, slots, first == query.read[:, 0], first + count)


def _positions(slots: Array, slot_count: int) -> Array:
    """From 1, as those of the source's words. A guess may lie past the last slot."""
    return jnp.minimum(slots + 1, slot_count)
