"""A head turns the slots' states into probabilities, and into the loss."""

from bison_jax.method.heads import decide, forms, pointer, vocabulary
from bison_jax.method.heads.base import Head

# From the inside out. Starting from the full head, each may wrap or replace the one before it.
HEADS: list[type[Head]] = [
    vocabulary.Cut,
    pointer.Pointer,
    forms.Forms,
    decide.Decide,
]
