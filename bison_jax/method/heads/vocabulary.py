"""The masked-LM head is whole, as in the paper, or cut to the tokens that the targets need."""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from bison_jax.codec import Codec
from bison_jax.data.batches import Padded
from bison_jax.method.cross_entropy import cross_entropy
from bison_jax.method.heads.base import Head, HeadInput
from bison_jax.method.passes import Loss, Prediction
from bison_jax.models import masked_lm
from bison_jax.models.layers import Params, TransformerConfig

_NO_COLUMN = -1


@dataclass(frozen=True)
class FullHead(Head):
    """This head has a column of logits for every token."""

    @classmethod
    def for_codec(cls, codec: Codec, inner: Head) -> Head:
        return cls()

    def logit_params(self, params: Params) -> Params:
        """Returns the parameters with which `masked_lm.logits` gives just this head's columns."""
        return masked_lm.head_params(params)

    def columns(
        self, ids: Int[Array, "*shape"]
    ) -> tuple[Int[Array, "*shape"], Bool[Array, "*shape"]]:
        """Returns each token's column, and whether it has one."""
        return ids, jnp.ones_like(ids, bool)

    def predict(self, params: Params, inputs: HeadInput) -> Prediction:
        logits = masked_lm.logits(inputs.config, params, inputs.states, inputs.favoured)
        return Prediction.of_all_tokens(logits)

    def loss(
        self, params: Params, inputs: HeadInput, targets: Padded[Array], carries_loss: Array
    ) -> Loss:
        columns, has_column = self.columns(targets.ids)
        carries_loss &= has_column
        head = functools.partial(masked_lm.logits, inputs.config)
        total = cross_entropy(head, self.logit_params(params), inputs.states, columns, carries_loss)
        return Loss(total, carries_loss.sum())


@dataclass(frozen=True)
class CutHead(FullHead):
    """This head has columns for only some tokens, which makes it cheaper."""

    ids: tuple[int, ...]  # the token of each column, ascending

    @classmethod
    def for_codec(cls, codec: Codec, inner: Head) -> Head:
        return inner if codec.vocabulary is None else cls(codec.vocabulary)

    def size(self, config: TransformerConfig) -> int:
        return len(self.ids)

    def logit_params(self, params: Params) -> Params:
        rows = masked_lm.token_rows(params, np.array(self.ids))
        head_params = super().logit_params(params)
        return masked_lm.map_token_tables(head_params, lambda table: jnp.asarray(table)[rows])

    def columns(self, ids: Array) -> tuple[Array, Array]:
        # The table ends one past the highest token. All higher ids are clipped to that entry.
        column_by_token = np.full(self.ids[-1] + 2, _NO_COLUMN, np.int32)
        column_by_token[list(self.ids)] = range(len(self.ids))
        columns = jnp.asarray(column_by_token).at[ids].get(mode="clip")
        return jnp.maximum(columns, 0), columns >= 0

    def predict(self, params: Params, inputs: HeadInput) -> Prediction:
        head_params = self.logit_params(params)
        logits = masked_lm.logits(inputs.config, head_params, inputs.states, inputs.favoured)
        return Prediction(logits, tokens=jnp.tile(jnp.array(self.ids), (len(logits), 1)))
