"""A hint is added to the embeddings, and tells the encoder what it would be slow to work out."""

from bison_jax.codec import Codec
from bison_jax.method.hints import (
    cursor_word,
    field_in_hand,
    field_signs,
    form_signs,
    token_before,
    unwritten,
)
from bison_jax.method.hints.base import Hint

HINTS: list[type[Hint]] = [
    field_signs.FieldSigns,
    cursor_word.CursorWord,
    form_signs.FormSigns,
    token_before.TokenBefore,
    unwritten.Unwritten,
    field_in_hand.FieldInHand,
]


def build_hints(codec: Codec) -> tuple[Hint, ...]:
    """Returns every hint that a model with this codec and its settings has a use for."""
    hints = [hint_class.for_codec(codec) for hint_class in HINTS]
    return tuple(hint for hint in hints if hint is not None)
