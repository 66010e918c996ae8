"""The decision head: from [CLS], one of a few fixed answers, or to write. Not in the paper."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from bison_jax.codec import Codec
from bison_jax.codec.answers import WRITE
from bison_jax.data.batches import Padded
from bison_jax.method.heads.base import Head, Kept, Reading, Wrapper
from bison_jax.method.passes import Loss, Prediction
from bison_jax.models.layers import Params, TransformerConfig

NAME = "decisions"
_WEIGHT = 4  # A decision counts as so many tokens in the loss.


@dataclass(frozen=True)
class Decide(Wrapper):
    answer_count: int

    @classmethod
    def of(cls, codec: Codec, inner: Head) -> Head:
        return cls(inner, len(codec.answers)) if codec.answers else inner

    def init(self, config: TransformerConfig, key: Array) -> Params:
        count, own_key = 1 + self.answer_count, jax.random.fold_in(key, 2)
        weight = 0.02 * jax.random.normal(own_key, (count, config.width))
        return self.inner.init(config, key) | {NAME: {"weight": weight, "bias": jnp.zeros(count)}}

    def source_states_needed(self, width: int) -> int:
        return max(self.inner.source_states_needed(width), 1)

    def prefill(self, config: TransformerConfig, params: Params, states: Array) -> Kept:
        own = params[NAME]
        logits = jnp.matmul(states[:, 0], own["weight"].T, precision="highest") + own["bias"]
        return self.inner.prefill(config, params, states) | {NAME: jax.nn.log_softmax(logits)}

    def predict(self, params: Params, reading: Reading) -> Prediction:
        return self.inner.predict(params, reading)._replace(choices=reading.kept[NAME])

    def loss(
        self, params: Params, reading: Reading, targets: Padded[Array], carries_loss: Array
    ) -> Loss:
        """The slots learn only from the targets that are written."""
        choices = jnp.maximum(-targets.ids[:, :1], WRITE)
        tokens = targets._replace(ids=jnp.maximum(targets.ids, 0))
        written = self.inner.loss(params, reading, tokens, carries_loss & (choices == WRITE))
        log_probs = jnp.take_along_axis(reading.kept[NAME], choices, axis=1)[:, 0]
        weights = jnp.where(targets.lengths > 0, _WEIGHT, 0)
        return Loss(written.total - (weights * log_probs).sum(), written.tokens + weights.sum())
