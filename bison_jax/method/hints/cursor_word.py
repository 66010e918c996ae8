"""Tells each placeholder which word of the source is next to keep or replace. Not in the paper."""

from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from bison_jax.codec import Codec
from bison_jax.data.batches import Padded
from bison_jax.method import cursor
from bison_jax.method.cursor import Cursor
from bison_jax.method.hints.base import Hint
from bison_jax.models import masked_lm
from bison_jax.models.layers import Params, TransformerConfig, linear


@dataclass(frozen=True)
class CursorWord(Hint):
    placeholder: int
    name = "cursor"

    @classmethod
    def of(cls, codec: Codec) -> Self | None:
        return cls(codec.special.mask) if codec.settings.pointer else None

    def init(self, config: TransformerConfig, key: Array) -> Params:
        width = config.embedding_width or config.width
        return {
            "projection": jnp.eye(width),
            "idle": jnp.zeros((cursor.MOST_IDLE + 1, width)),
            "covered": jnp.zeros((cursor.MOST_COVERED + 1, width)),
        }

    def for_placeholders(
        self, config: TransformerConfig, params: Params, sources: Padded[Array], track: Cursor
    ) -> Float[Array, "B O W"]:
        own = params[self.name]
        next_ids = jnp.take_along_axis(sources.ids, track.position, axis=1, mode="clip")
        embedded = masked_lm.embedded(config, params, next_ids, track.position)
        return (
            linear(config, embedded, own["projection"])
            + jnp.take(own["idle"], track.idle, axis=0)
            + jnp.take(own["covered"], track.covered, axis=0)
        )

    def start(self, source: Padded[Array]) -> Cursor:
        return cursor.start(source)

    def after(self, track: Cursor, token: Array, source: Padded[Array]) -> Cursor:
        return cursor.after(track, token, source, self.placeholder)
