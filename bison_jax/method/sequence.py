"""The sequence that the encoder sees: `[CLS] source [SEP] slot_1 ... slot_T`.

In the array, the sources are padded to one width S, and the slots follow the padding.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from bison_jax.data.batches import Padded
from bison_jax.models.layers import Cache, Tokens
from bison_jax.runtime.shapes import Bool, Int


class Query(NamedTuple):
    """What generation asks of the model in one step."""

    slot_ids: Int[Array, "B T"]  # a token or the placeholder in each
    visible: Bool[Array, "B T"]  # the slots that can be attended to
    read: Int[Array, "B K"]  # the slots whose logits are wanted, all in one block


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


def source_and_slots(
    encode: Callable[..., tuple[Array, Cache]], tokens: Tokens, width: int, read: Int[Array, "B K"]
) -> list[Array]:
    """From one pass, the states of the first `width` tokens, and of those that are `read`."""
    both, _ = encode(tokens, read=jnp.hstack([jnp.indices((len(read), width))[1], read]))
    return jnp.split(both, [width], axis=1)
