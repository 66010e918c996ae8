"""An output in the making."""

from typing import NamedTuple

from jax import Array
from jaxtyping import Bool, Float, Int


class Canvas(NamedTuple):
    slot_ids: Int[Array, "T"]  # a token or the placeholder in each
    order: Int[Array, "T"]  # the step that uncovered each slot; -1 for a template's
    log_probs: Float[Array, "T"]  # the model's for each token, in that step
    length: Array  # where the first [SEP] stands, or the template ends, or T
    steps: Array

    def fixed(self, placeholder: int) -> Bool[Array, "T"]:
        """The slots that a template has filled."""
        return (self.order < 0) & (self.slot_ids != placeholder)
