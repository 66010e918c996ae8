"""In one stream, tells each placeholder the token before it. Not in the paper."""

from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from bison_jax.codec import Codec
from bison_jax.data.batches import Padded
from bison_jax.method.hints.base import Hint, Source
from bison_jax.method.hints.form_signs import embedded
from bison_jax.method.layouts import LAYOUTS
from bison_jax.models.layers import Params, TransformerConfig, linear


@dataclass(frozen=True)
class TokenBefore(Hint):
    name = "before"

    @classmethod
    def of(cls, codec: Codec) -> Self | None:
        return cls() if LAYOUTS[codec.settings.layout].is_one_stream else None

    def init(self, config: TransformerConfig, key: Array) -> Params:
        return {"projection": jnp.eye(config.embedding_width or config.width)}

    def for_placeholders(
        self, config: TransformerConfig, params: Params, source: Source, track: Array
    ) -> Float[Array, "B O W"]:
        return linear(config, embedded(config, params, track), params[self.name]["projection"])

    def start(self, source: Padded[Array]) -> Array:
        return source.ids[0]  # [CLS]

    def after(self, track: Array, token: Array, source: Padded[Array]) -> Array:
        return token
