"""The encoder sees the sequence `[CLS] source [SEP] slot_1 ... slot_T`.

In the array, the sources are padded to one width S, and the slots follow the padding:

    ids        [CLS]  a  [SEP]  pad  pad  slot  slot
    positions    0    1    2     3    4    3     4
    segments     0    0    0     0    0    1     1
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from bison_jax.data.batches import Padded
from bison_jax.models.layers import NO_PAST, Cache, Past, Tokens


class EncoderInput(NamedTuple):
    """One pass shows the encoder the source, unless that is cached already, and then some slots.

    The last `open_count` tokens are the open slots. Only they may hold placeholders, and only
    they can be read.
    """

    tokens: Tokens
    open_count: int
    read: Int[Array, "B K"] | None = None  # indices among the open slots; None reads them all
    past: Past = NO_PAST

    @property
    def has_source(self) -> bool:
        return self.past.cache is None

    @property
    def first_open(self) -> int:
        """Returns the index of the first open slot among the tokens."""
        return self.tokens.ids.shape[1] - self.open_count

    def with_cached_source(self, source_layers: Cache) -> "EncoderInput":
        """Returns the open slots alone, with the keys and values of the tokens before them."""
        open_slots = Tokens(
            ids=self.tokens.ids[:, self.first_open :],
            positions=self.tokens.positions[:, self.first_open :],
            segments=self.tokens.segments[:, self.first_open :],
            mask=self.tokens.mask[:, self.first_open :],
        )
        past = Past(source_layers, positions=self.tokens.positions)
        return self._replace(tokens=open_slots, past=past)

    def indices_to_read(self, source_count: int) -> Int[Array, "B read"] | None:
        """Returns the indices of the first `source_count` tokens, then those of the slots to read.

        None stands for all tokens, as in a pass without open slots.
        """
        has_only_open_slots = source_count == 0 and self.first_open == 0
        if self.open_count == 0 or has_only_open_slots:
            return self.read
        row_count = len(self.tokens.ids)
        slots = self.read
        if slots is None:
            slots = jnp.indices((row_count, self.open_count))[1]
        source_indices = jnp.indices((row_count, source_count))[1]
        return jnp.hstack([source_indices, self.first_open + slots])


def source_tokens(sources: Padded[Array]) -> Tokens:
    """Returns the sources by themselves, under a mask that hides their padding."""
    positions = jnp.broadcast_to(jnp.arange(sources.ids.shape[1]), sources.ids.shape)
    is_real = positions < sources.lengths[:, None]
    return Tokens(sources.ids, positions, segments=jnp.zeros_like(positions), mask=is_real[:, None])


def source_and_slot_tokens(
    sources: Padded[Array],
    *,
    slots: Int[Array, "T"],  # the number of each slot, which sets its position
    slot_ids: Int[Array, "B T"],
    visible: Bool[Array, "B T"],
) -> Tokens:
    """Returns the sources followed by the slots. Every token attends to every visible one."""
    source = source_tokens(sources)
    # The slots' positions run on from the source's last token, across the padding.
    slot_positions = sources.lengths[:, None] + slots
    return Tokens(
        ids=jnp.hstack([source.ids, slot_ids]),
        positions=jnp.hstack([source.positions, slot_positions]),
        segments=jnp.hstack([source.segments, jnp.ones_like(slot_ids)]),
        mask=jnp.concatenate([source.mask, visible[:, None]], axis=2),
    )
