"""Tells the encoder each token's form: its case, and the space before it. Not in the paper."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from bison_jax.codec import Codec
from bison_jax.method.hints.base import Hint
from bison_jax.models import masked_lm
from bison_jax.models.layers import Params, TransformerConfig, product
from bison_jax.text.codes import FORMS, form_of, token_of


@dataclass(frozen=True)
class FormSigns(Hint):
    name = "form_signs"

    @classmethod
    def of(cls, codec: Codec) -> Self | None:
        return cls() if codec.has_forms else None

    def init(self, config: TransformerConfig, key: Array) -> Params:
        return {"embedding": jnp.zeros((FORMS, config.embedding_width or config.width))}

    def for_tokens(
        self, config: TransformerConfig, params: Params, codes: Int[Array, "B L"]
    ) -> Float[Array, "B L W"]:
        forms = jax.nn.one_hot(form_of(codes), FORMS)
        return product(config, "...f,fw->...w", forms, params[self.name]["embedding"])


def embedded(
    config: TransformerConfig, params: Params, codes: Array, positions: Array | None = None
) -> Array:
    """As the encoder is shown these tokens."""
    words = masked_lm.embedded(config, params, token_of(codes), positions)
    return (
        words + FormSigns().for_tokens(config, params, codes) if FormSigns.name in params else words
    )
