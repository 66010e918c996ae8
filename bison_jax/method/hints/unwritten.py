"""This hint tells each placeholder what of the source is still to be said.

It shows the mean state of the source's tokens that the output lacks so far. It is not in the paper.
"""

from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from bison_jax.codec import Codec
from bison_jax.data.batches import Padded
from bison_jax.method.hints.base import Hint, SourceWithStates, embedding_width
from bison_jax.method.layouts import LAYOUTS
from bison_jax.models.layers import Params, TransformerConfig, linear, product
from bison_jax.text.codes import token_of


@dataclass(frozen=True)
class Unwritten(Hint):
    """The track marks the source positions whose token the output lacks so far."""

    name = "unwritten"

    @classmethod
    def for_codec(cls, codec: Codec) -> Self | None:
        layout = LAYOUTS[codec.settings.layout]
        return cls() if layout.encodes_source_first and codec.settings.pointer else None

    def init(self, config: TransformerConfig, key: Array) -> Params:
        return {"projection": jnp.zeros((embedding_width(config), config.width))}

    def for_placeholders(
        self,
        config: TransformerConfig,
        params: Params,
        source: SourceWithStates,
        track: Bool[Array, "B O S"],
    ) -> Float[Array, "B O W"]:
        assert source.states is not None
        shares = track / jnp.maximum(track.sum(axis=2, keepdims=True), 1)
        mean_state = product(config, "bos,bsh->boh", shares, source.states)
        return linear(config, mean_state, params[self.name]["projection"])

    def start(self, source: Padded[Array]) -> Bool[Array, "S"]:
        return jnp.arange(source.ids.shape[0]) < source.lengths

    def after(self, track: Array, token: Array, source: Padded[Array]) -> Bool[Array, "S"]:
        return track & (token_of(source.ids) != token_of(token))
