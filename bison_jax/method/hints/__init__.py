"""A hint is added to the embeddings, and tells the encoder what it would be slow to work out."""

from bison_jax.method.hints import cursor_word, field_signs, form_signs, token_before, unwritten
from bison_jax.method.hints.base import Hint

# A model has each one that `of` gives for it.
HINTS: list[type[Hint]] = [
    field_signs.FieldSigns,
    cursor_word.CursorWord,
    form_signs.FormSigns,
    token_before.TokenBefore,
    unwritten.Unwritten,
]
