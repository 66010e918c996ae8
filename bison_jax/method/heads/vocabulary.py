"""The masked-LM head: whole, as in the paper, or cut to the tokens that the targets need."""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from bison_jax.codec import Codec
from bison_jax.data.batches import Padded
from bison_jax.method.cross_entropy import cross_entropy
from bison_jax.method.heads.base import Head, Reading
from bison_jax.method.passes import Loss, Prediction
from bison_jax.models import masked_lm
from bison_jax.models.layers import Params, TransformerConfig


@dataclass(frozen=True)
class Full(Head):
    @classmethod
    def of(cls, codec: Codec, inner: Head) -> Head:
        return cls()

    def own_params(self, params: Params) -> Params:
        """Those with which `masked_lm.logits` has a column for each token that the head covers."""
        return masked_lm.head_params(params)

    def columns(
        self, ids: Int[Array, "*shape"]
    ) -> tuple[Int[Array, "*shape"], Bool[Array, "*shape"]]:
        """Each token's, and whether it has one."""
        return ids, jnp.ones_like(ids, bool)

    def predict(self, params: Params, reading: Reading) -> Prediction:
        return Prediction.of_all_tokens(masked_lm.logits(reading.config, params, reading.states))

    def loss(
        self, params: Params, reading: Reading, targets: Padded[Array], carries_loss: Array
    ) -> Loss:
        columns, has_column = self.columns(targets.ids)
        logits = functools.partial(masked_lm.logits, reading.config)
        carries_loss &= has_column
        total = cross_entropy(
            logits, self.own_params(params), reading.states, columns, carries_loss
        )
        return Loss(total, carries_loss.sum())


@dataclass(frozen=True)
class Cut(Full):
    ids: tuple[int, ...]  # ascending

    @classmethod
    def of(cls, codec: Codec, inner: Head) -> Head:
        return inner if codec.vocabulary is None else cls(codec.vocabulary)

    def size(self, config: TransformerConfig) -> int:
        return len(self.ids)

    def own_params(self, params: Params) -> Params:
        rows = masked_lm.token_rows(params, np.array(self.ids))
        return masked_lm.with_token_rows(super().own_params(params), lambda x: jnp.asarray(x)[rows])

    def columns(self, ids: Array) -> tuple[Array, Array]:
        table = np.full(self.ids[-1] + 2, -1, np.int32)  # The last row stands for all other tokens.
        table[list(self.ids)] = range(len(self.ids))
        columns = jnp.asarray(table).at[ids].get(mode="clip")
        return jnp.maximum(columns, 0), columns >= 0

    def predict(self, params: Params, reading: Reading) -> Prediction:
        logits = masked_lm.logits(reading.config, self.own_params(params), reading.states)
        return Prediction(logits, jnp.tile(jnp.array(self.ids), (len(logits), 1)))
