"""Templates such as "Do you _ _ in the UK?": fixed words, and one token for each blank."""

import itertools
import numbers
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from bison_jax.errors import UserError
from bison_jax.text.spelling import Word
from bison_jax.text.tokenizer import Tokenizer

# Underscores inside a word, as in snake_case, or after a backslash, are text.
_BLANKS = re.compile(r"(?<![\w\\])(_+)(?!\w)")


class Template(NamedTuple):
    ids: list[int]  # with the placeholder in the blanks
    typed: dict[int, Word]  # the fixed words, by the slot of their first token
    lacks_forms: bool = False  # It was given as token ids.


def for_each_source(given: Iterable[Any]) -> tuple[Iterator[Any], bool]:
    """The templates in turn, and whether there is one for all sources: a text, or token ids."""
    if isinstance(given, str):
        return itertools.repeat(given), True
    members = iter(given)
    first = list(itertools.islice(members, 1))
    if first and not isinstance(first[0], Iterable):
        return itertools.repeat([*first, *members]), True
    return itertools.chain(first, members), False


def slot_ids(slots: Iterable[object], placeholder: int, vocab_size: int) -> list[int]:
    """Of a user's token ids, which have None for a placeholder."""
    ids = []
    for token in slots if isinstance(slots, Iterable) else [slots]:
        is_id = isinstance(token, numbers.Integral) and 0 <= int(token) < vocab_size
        if (
            not isinstance(slots, Iterable)
            or isinstance(token, bool)
            or not (is_id or token is None)
        ):
            raise UserError(
                f"Slots must be a list of token ids below {vocab_size}, with None for a "
                f"placeholder. {token!r:.40} does not fit that."
            )
        ids.append(placeholder if token is None else int(token))  # type: ignore[call-overload]
    return ids


def parse(text: str, tokenizer: Tokenizer) -> Template:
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
    return template


def in_forms(text: str, encode: Callable[[str], list[int]], placeholder: int) -> Template:
    """`encode` takes text with the space before it. A blank has a form of its own choice."""
    ids = []
    parts = _BLANKS.split(f" {text.strip(' ')}")
    for number, part in enumerate(parts):
        if number % 2:
            ids += [placeholder] * len(part)
        else:
            ids += encode(part.replace("\\_", "_").removesuffix(" "))
    return Template(ids, {})
