"""A search turns a network's predictions into one example's output."""

from bison_jax.decoding.searches import beam, verify
from bison_jax.decoding.searches.base import Search

# The first that `of` gives for a call is taken. Where none does, that is the paper's `Uncover`.
SEARCHES: list[type[Search]] = [
    beam.BeamSearch,
    verify.DraftAndVerify,
]
