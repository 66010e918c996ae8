"""A template such as "Do you _ _ in the UK?" has fixed words, and a blank for each other token."""

import itertools
import numbers
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from bison_jax.errors import UserError
from bison_jax.text.tokenizer import Tokenizer
from bison_jax.text.words import Word

# Underscores inside a word, as in snake_case, or after a backslash, are text.
# Splitting by this pattern gives fixed text at the even indices, and blanks at the odd ones.
_BLANKS = re.compile(r"(?<![\w\\])(_+)(?!\w)")


class Template(NamedTuple):
    ids: list[int]  # with the placeholder in the blanks
    typed: dict[int, Word]  # the fixed words, by the slot of their first token
    lacks_forms: bool = False  # whether it was given as token ids


def for_each_source(given: Iterable[Any]) -> tuple[Iterator[Any], bool]:
    """Returns an iterator over the sources' templates, and whether they all share one.

    They do if `given` is a single template: a text, or token ids. It may be read only once.
    """
    if isinstance(given, str):
        return itertools.repeat(given), True
    rest = iter(given)
    first = list(itertools.islice(rest, 1))
    members = itertools.chain(first, rest)
    is_token_ids = bool(first) and not isinstance(first[0], Iterable)
    if is_token_ids:
        return itertools.repeat(list(members)), True
    return members, False


def slot_ids(slots: Iterable[object], placeholder: int, vocab_size: int) -> list[int]:
    """Checks a user's token ids, and returns them with the placeholder for each None."""

    def refusal(value: object) -> UserError:
        return UserError(
            f"Slots must be a list of token ids below {vocab_size}, with None for a "
            f"placeholder. {value!r:.40} does not fit that."
        )

    if not isinstance(slots, Iterable):
        raise refusal(slots)
    ids = []
    for token in slots:
        if token is None:
            ids.append(placeholder)
        elif isinstance(token, bool) or not isinstance(token, numbers.Integral):
            raise refusal(token)
        elif 0 <= int(token) < vocab_size:
            ids.append(int(token))
        else:
            raise refusal(token)
    return ids


def parse(text: str, tokenizer: Tokenizer) -> Template:
    """Parses a template into the tokeniser's tokens, and notes how its words were typed."""
    ids: list[int] = []
    typed: dict[int, Word] = {}
    for index, part in enumerate(_BLANKS.split(text)):
        is_blanks = index % 2 == 1
        if is_blanks:
            ids += [tokenizer.special.mask] * len(part)
            continue
        fixed_text = _unescape(part).rstrip()  # A space belongs to the token after it.
        if index == 0:
            (fixed_ids,) = tokenizer.encode([fixed_text])
        else:
            fixed_ids = tokenizer.encode_after_word(fixed_text)
        if tokenizer.unknown in fixed_ids:
            raise UserError(
                f"The model's vocabulary cannot spell all of {fixed_text.strip()!r} in the "
                "template. Leave that character out."
            )
        (words,) = tokenizer.words([fixed_text])
        for start, word in zip(tokenizer.word_starts(fixed_ids), words, strict=False):
            typed[len(ids) + start] = word
        ids += fixed_ids
    return Template(ids, typed)


def parse_to_codes(text: str, encode: Callable[[str], list[int]], placeholder: int) -> Template:
    """Parses a template for a model with forms, which chooses the form of each blank itself.

    `encode` is given text with the space before it.
    """
    codes = []
    spaced_text = " " + text.strip(" ")
    for index, part in enumerate(_BLANKS.split(spaced_text)):
        is_blanks = index % 2 == 1
        if is_blanks:
            codes += [placeholder] * len(part)
        else:
            codes += encode(_unescape(part).removesuffix(" "))
    return Template(codes, typed={})


def _unescape(text: str) -> str:
    return text.replace("\\_", "_")
