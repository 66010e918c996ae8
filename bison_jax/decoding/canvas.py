"""A canvas is an output in the making."""

from typing import NamedTuple

from jax import Array
from jaxtyping import Bool, Float, Int


class Canvas(NamedTuple):
    """A canvas holds one example's slots, and records how each was filled."""

    slot_ids: Int[Array, "T"]  # a token or the placeholder in each
    order: Int[Array, "T"]  # the step that uncovered each slot; -1 for a template's
    log_probs: Float[Array, "T"]  # the model's for each token, in that step
    length: Array  # where the first [SEP] stands, or the template ends, or T
    steps: Array  # how many were taken so far

    def is_from_template(self, placeholder: int) -> Bool[Array, "T"]:
        """Marks the slots that a template has filled."""
        return (self.order < 0) & (self.slot_ids != placeholder)
