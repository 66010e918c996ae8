"""Templates such as "Do you _ _ in the UK?": fixed words, and one token for each blank."""

import re
from typing import NamedTuple

from bison_jax.errors import UserError
from bison_jax.text.spelling import Word
from bison_jax.text.tokenizer import Tokenizer

# Underscores inside a word, as in snake_case, or after a backslash, are text.
_BLANKS = re.compile(r"(?<![\w\\])(_+)(?!\w)")


class Template(NamedTuple):
    ids: list[int]  # with the placeholder in the blanks
    typed: dict[int, Word]  # the fixed words, by the slot of their first token


def parse(text: str, tokenizer: Tokenizer, slot_count: int) -> Template:
    template = Template([], {})
    for number, part in enumerate(_BLANKS.split(text)):
        if number % 2:
            template.ids.extend([tokenizer.special.mask] * len(part))
            continue
        part = part.replace("\\_", "_").rstrip()  # A space belongs to the token after it.
        ids = tokenizer.encode_after_word(part) if number else tokenizer.encode([part])[0]
        (words,) = tokenizer.words([part])
        if tokenizer.unknown in ids:
            raise UserError(
                f"The model's vocabulary cannot spell all of {part.strip()!r} in the template. "
                "Leave that character out."
            )
        starts = [len(template.ids) + start for start in tokenizer.word_starts(ids)]
        template.typed.update(zip(starts, words, strict=False))
        template.ids.extend(ids)
    if not 0 < len(template.ids) <= slot_count:
        raise UserError(
            f"The template has {len(template.ids)} tokens, and this model writes from 1 to "
            f'{slot_count}. Give one like "Do you _ _ in the UK?".'
        )
    return template
