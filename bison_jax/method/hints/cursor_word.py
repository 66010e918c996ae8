"""This hint tells each placeholder which word of the source is next to keep or replace.

It is not in the paper.
"""

from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from bison_jax.codec import Codec
from bison_jax.data.batches import Padded
from bison_jax.method import cursor
from bison_jax.method.cursor import Cursor
from bison_jax.method.hints.base import Hint, SourceWithStates, embedding_width
from bison_jax.method.hints.form_signs import embed_codes
from bison_jax.method.layouts import LAYOUTS
from bison_jax.models.layers import Params, TransformerConfig, linear


@dataclass(frozen=True)
class CursorWord(Hint):
    """The track is the cursor. The hint shows the word there, and how long it has stood still."""

    placeholder: int
    shows_state: bool = False  # whether it also shows the encoder's final state at that word
    name = "cursor"

    @classmethod
    def for_codec(cls, codec: Codec) -> Self | None:
        if not codec.settings.pointer:
            return None
        layout = LAYOUTS[codec.settings.layout]
        return cls(codec.special.mask, shows_state=layout.encodes_source_first)

    def init(self, config: TransformerConfig, key: Array) -> Params:
        width = embedding_width(config)
        weights = {
            "projection": jnp.eye(width),
            "idle": jnp.zeros((cursor.MAX_IDLE + 1, width)),
            "covered": jnp.zeros((cursor.MAX_COVERED + 1, width)),
        }
        if self.shows_state:
            weights["state"] = jnp.zeros((width, config.width))
        return weights

    def for_placeholders(
        self, config: TransformerConfig, params: Params, source: SourceWithStates, track: Cursor
    ) -> Float[Array, "B O W"]:
        weights = params[self.name]
        codes = jnp.take_along_axis(source.codes.ids, track.position, axis=1, mode="clip")
        words = embed_codes(config, params, codes, track.position)
        hint = (
            linear(config, words, weights["projection"])
            + jnp.take(weights["idle"], track.idle, axis=0)
            + jnp.take(weights["covered"], track.covered, axis=0)
        )
        if source.states is None:
            return hint
        states = jnp.take_along_axis(source.states, track.position[..., None], axis=1, mode="clip")
        return hint + linear(config, states, weights["state"])

    def start(self, source: Padded[Array]) -> Cursor:
        return cursor.start(source)

    def after(self, track: Cursor, token: Array, source: Padded[Array]) -> Cursor:
        return cursor.after(track, token, source, self.placeholder)
