"""The sequence that the encoder sees: `[CLS] source [SEP] slot_1 ... slot_T`.

In the array, the sources are padded to one width S, and the slots follow the padding.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from bison_jax.data.batches import Padded
from bison_jax.models.layers import NO_PAST, Cache, Past, Tokens


class View(NamedTuple):
    """What one pass shows the encoder: the source, unless that is in the past, and then slots."""

    tokens: Tokens
    open_count: int  # The last so many tokens are the open slots, which may hold placeholders.
    read: Int[Array, "B K"] | None = None  # among those; None is all of them
    past: Past = NO_PAST

    @property
    def has_source(self) -> bool:
        return self.past.cache is None

    @property
    def first_open(self) -> int:
        return self.tokens.ids.shape[1] - self.open_count

    def after_source(self, layers: Cache) -> "View":
        """The open slots alone, with these keys and values of all before them."""
        ids, positions, segments, mask = (x[:, self.first_open :] for x in self.tokens[:4])
        past = Past(layers, positions=self.tokens.positions)
        return self._replace(tokens=Tokens(ids, positions, segments, mask), past=past)

    def tokens_read(self, of_source: int) -> Int[Array, "B read"] | None:
        """So many of the source's first, and then the slots. None is all, where no slot is open."""
        if not self.open_count or not (of_source or self.first_open):
            return self.read
        rows = len(self.tokens.ids)
        slots = jnp.indices((rows, self.open_count))[1] if self.read is None else self.read
        return jnp.hstack([jnp.indices((rows, of_source))[1], self.first_open + slots])


def source_tokens(sources: Padded[Array]) -> Tokens:
    """The sources by themselves. Padding is never attended to."""
    positions = jnp.broadcast_to(jnp.arange(sources.ids.shape[1]), sources.ids.shape)
    is_real = positions < sources.lengths[:, None]
    return Tokens(sources.ids, positions, jnp.zeros_like(positions), mask=is_real[:, None])


def with_slots(
    sources: Padded[Array], *, slots: Array, slot_ids: Array, visible: Bool[Array, "B T"]
) -> Tokens:
    """Sources and the slots of these numbers, with every token attending to every other."""
    source = source_tokens(sources)
    return Tokens(
        ids=jnp.hstack([source.ids, slot_ids]),
        # The slots' positions run on from the source's last token, across the padding.
        positions=jnp.hstack([source.positions, sources.lengths[:, None] + slots]),
        segments=jnp.hstack([source.segments, jnp.ones_like(slot_ids)]),
        mask=jnp.concatenate([source.mask, visible[:, None]], axis=2),
    )
