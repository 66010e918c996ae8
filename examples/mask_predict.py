"""Mask-Predict (Ghazvininejad et al., 2019) as a strategy, for a model in the full layout.

    bison-jax generate --model DIR --text "..." --strategy mask_predict:four_rounds

Run that in this folder. Each round writes every covered slot, and then covers the least probable
tokens again, fewer each time. The paper predicts the length first. Here the closing token sets it,
and can be taken back like any other.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array


@dataclass(frozen=True)
class MaskPredict:
    rounds: int

    def __call__(self, log_probs: Array, covered: Array) -> Array:
        return covered

    def cover(self, log_probs: Array, written: Array, step: Array) -> Array:
        count = written.sum() * (self.rounds - 1 - step) // self.rounds
        rank = jnp.where(written, log_probs, jnp.inf).argsort().argsort()
        return rank < count


four_rounds = MaskPredict(4)
