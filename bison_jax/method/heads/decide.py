"""The decision head reads [CLS], and chooses one of a few fixed answers, or to write.

The choices are numbered: WRITE is 0, and the answers follow. A target that is a fixed answer starts
with the negative of that number. The head is not in the paper.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from bison_jax.codec import Codec
from bison_jax.codec.answers import WRITE
from bison_jax.data.batches import Padded
from bison_jax.method.heads.base import Head, HeadInput, SourceFeatures, Wrapper
from bison_jax.method.passes import Loss, Prediction
from bison_jax.models.layers import Params, TransformerConfig

NAME = "decisions"
_TOKENS_PER_DECISION = 4  # A decision counts as this many tokens in the loss.
_INIT_STD = 0.02


@dataclass(frozen=True)
class DecisionHead(Wrapper):
    answer_count: int

    @classmethod
    def for_codec(cls, codec: Codec, inner: Head) -> Head:
        return cls(inner, len(codec.answers)) if codec.answers else inner

    def init(self, config: TransformerConfig, key: Array) -> Params:
        choice_count = 1 + self.answer_count
        weight_key = jax.random.fold_in(key, 2)  # The heads inside this one use the key too.
        weights = {
            "weight": _INIT_STD * jax.random.normal(weight_key, (choice_count, config.width)),
            "bias": jnp.zeros(choice_count),
        }
        return self.inner.init(config, key) | {NAME: weights}

    def source_states_needed(self, width: int) -> int:
        return max(self.inner.source_states_needed(width), 1)

    def prefill(self, config: TransformerConfig, params: Params, states: Array) -> SourceFeatures:
        weights = params[NAME]
        cls_states = states[:, 0]
        logits = jnp.matmul(cls_states, weights["weight"].T, precision="highest") + weights["bias"]
        return self.inner.prefill(config, params, states) | {NAME: jax.nn.log_softmax(logits)}

    def predict(self, params: Params, inputs: HeadInput) -> Prediction:
        return self.inner.predict(params, inputs)._replace(choices=inputs.source_features[NAME])

    def loss(
        self, params: Params, inputs: HeadInput, targets: Padded[Array], carries_loss: Array
    ) -> Loss:
        choices = jnp.maximum(-targets.ids[:, :1], WRITE)  # [B, 1]

        # The slots learn only from the targets that are written.
        token_targets = targets._replace(ids=jnp.maximum(targets.ids, 0))
        carries_loss = carries_loss & (choices == WRITE)
        slot_loss = self.inner.loss(params, inputs, token_targets, carries_loss)

        log_probs = jnp.take_along_axis(inputs.source_features[NAME], choices, axis=1)[:, 0]
        row_weights = jnp.where(targets.lengths > 0, _TOKENS_PER_DECISION, 0)  # 0 in a filler row
        return Loss(
            total=slot_loss.total - (row_weights * log_probs).sum(),
            tokens=slot_loss.tokens + row_weights.sum(),
        )
