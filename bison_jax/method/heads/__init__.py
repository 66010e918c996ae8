"""A head turns the slots' states into probabilities, and into the loss."""

from bison_jax.codec import Codec
from bison_jax.method.heads import characters, decide, forms, pointer, records, vocabulary
from bison_jax.method.heads.base import Head

# They stand from the inside out.
HEADS: list[type[Head]] = [
    vocabulary.CutHead,
    pointer.Pointer,
    characters.CharacterPointer,
    records.RecordHead,
    forms.FormHead,
    decide.DecisionHead,
]


def build_head(codec: Codec) -> Head:
    """Starts from the full head, and lets each of `HEADS` wrap or replace the one before it."""
    head: Head = vocabulary.FullHead()
    for head_class in HEADS:
        head = head_class.for_codec(codec, head)
    return head
