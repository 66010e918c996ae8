"""This strategy is Mask-Predict (Ghazvininejad et al., 2019), for a model in the full layout.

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
        """Uncovers every placeholder."""
        return covered

    def cover(self, log_probs: Array, written: Array, step: Array) -> Array:
        """Covers the least probable tokens again. Of four rounds, the first covers 3/4 of them."""
        rounds_left = self.rounds - 1 - step
        count = written.sum() * rounds_left // self.rounds
        rank = jnp.where(written, log_probs, jnp.inf).argsort().argsort()  # 0 is the worst
        return rank < count


four_rounds = MaskPredict(rounds=4)
