"""This hint tells each placeholder the token before it, which its attention may not show it.

It is not in the paper.
"""

from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from bison_jax.codec import Codec
from bison_jax.data.batches import Padded
from bison_jax.method.hints.base import Hint, SourceWithStates, embedding_width
from bison_jax.method.hints.form_signs import embed_codes
from bison_jax.method.layouts import LAYOUTS
from bison_jax.models.layers import Params, TransformerConfig, linear


@dataclass(frozen=True)
class TokenBefore(Hint):
    """The track is the code of the token before the slot."""

    name = "before"

    @classmethod
    def for_codec(cls, codec: Codec) -> Self | None:
        layout = LAYOUTS[codec.settings.layout]
        return cls() if layout.encodes_source_first or not layout.shows_written_tokens else None

    def init(self, config: TransformerConfig, key: Array) -> Params:
        return {"projection": jnp.eye(embedding_width(config))}

    def for_placeholders(
        self, config: TransformerConfig, params: Params, source: SourceWithStates, track: Array
    ) -> Float[Array, "B O W"]:
        return linear(config, embed_codes(config, params, track), params[self.name]["projection"])

    def start(self, source: Padded[Array]) -> Array:
        return source.ids[0]  # [CLS]

    def after(self, track: Array, token: Array, source: Padded[Array]) -> Array:
        return token
