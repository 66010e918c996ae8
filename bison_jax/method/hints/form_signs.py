"""This hint tells the encoder each token's form: its case, and the space before it.

It is not in the paper.
"""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from bison_jax.codec import Codec
from bison_jax.method.hints.base import Hint, embedding_width
from bison_jax.models import masked_lm
from bison_jax.models.layers import Params, TransformerConfig, product
from bison_jax.text.codes import FORMS, form_of, token_of


@dataclass(frozen=True)
class FormSigns(Hint):
    name = "form_signs"

    @classmethod
    def for_codec(cls, codec: Codec) -> Self | None:
        return cls() if codec.has_forms else None

    def init(self, config: TransformerConfig, key: Array) -> Params:
        return {"embedding": jnp.zeros((FORMS, embedding_width(config)))}

    def for_tokens(
        self, config: TransformerConfig, params: Params, codes: Int[Array, "B L"]
    ) -> Float[Array, "B L W"]:
        forms = jax.nn.one_hot(form_of(codes), FORMS)
        return product(config, "...f,fw->...w", forms, params[self.name]["embedding"])


def embed_codes(
    config: TransformerConfig, params: Params, codes: Array, positions: Array | None = None
) -> Array:
    """Embeds tokens as the encoder is shown them: with their forms, if the model has forms."""
    embeddings = masked_lm.embed(config, params, token_of(codes), positions)
    if FormSigns.name in params:
        return embeddings + FormSigns().for_tokens(config, params, codes)
    return embeddings
