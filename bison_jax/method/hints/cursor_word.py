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
from bison_jax.method.hints.base import Hint, Source
from bison_jax.method.hints.form_signs import embedded
from bison_jax.method.layouts import LAYOUTS
from bison_jax.models.layers import Params, TransformerConfig, linear


@dataclass(frozen=True)
class CursorWord(Hint):
    placeholder: int
    shows_state: bool = False  # the encoder's last one there, beside the word
    name = "cursor"

    @classmethod
    def of(cls, codec: Codec) -> Self | None:
        is_one_stream = LAYOUTS[codec.settings.layout].is_one_stream
        return cls(codec.special.mask, is_one_stream) if codec.settings.pointer else None

    def init(self, config: TransformerConfig, key: Array) -> Params:
        width = config.embedding_width or config.width
        state = {"state": jnp.zeros((width, config.width))} if self.shows_state else {}
        return state | {
            "projection": jnp.eye(width),
            "idle": jnp.zeros((cursor.MOST_IDLE + 1, width)),
            "covered": jnp.zeros((cursor.MOST_COVERED + 1, width)),
        }

    def for_placeholders(
        self, config: TransformerConfig, params: Params, source: Source, track: Cursor
    ) -> Float[Array, "B O W"]:
        own = params[self.name]
        next_ids = jnp.take_along_axis(source.codes.ids, track.position, axis=1, mode="clip")
        word = embedded(config, params, next_ids, track.position)
        hint = (
            linear(config, word, own["projection"])
            + jnp.take(own["idle"], track.idle, axis=0)
            + jnp.take(own["covered"], track.covered, axis=0)
        )
        if source.states is None:
            return hint
        states = jnp.take_along_axis(source.states, track.position[..., None], 1, mode="clip")
        return hint + linear(config, states, own["state"])

    def start(self, source: Padded[Array]) -> Cursor:
        return cursor.start(source)

    def after(self, track: Cursor, token: Array, source: Padded[Array]) -> Cursor:
        return cursor.after(track, token, source, self.placeholder)
