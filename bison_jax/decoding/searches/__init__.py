"""A search turns a model's logits into one example's output."""

from bison_jax.decoding.searches import beam, uncover, verify
from bison_jax.decoding.searches.base import Search

# The first that `suits` a call's options is taken.
SEARCHES: list[type[Search]] = [
    beam.BeamSearch,
    verify.DraftAndVerify,
    uncover.Uncover,
]
