"""A search turns a network's predictions into one example's output."""

from bison_jax.decoding.searches import beam, verify
from bison_jax.decoding.searches.base import Search

# A call takes the first of these that offers itself. If none does, it takes the paper's `Uncover`.
SEARCHES: list[type[Search]] = [
    beam.BeamSearch,
    verify.DraftAndVerify,
]
