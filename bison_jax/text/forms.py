"""Encodes any text as codes that decode to exactly that text, with nothing learnt.

A word takes the tokeniser's tokens, each in the form that spells it. What no token spells, and all
white space but one space before a word, is written as bytes. A text counts as following a space,
so a word has the same codes wherever it stands.

An export copies this module into its bison.py.
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Protocol

from bison_jax.text.codes import AS_IS, CAPITAL, GLUED, UPPER, code_of, form_of, token_of

_CACHE_SIZE = 2**16  # in units, and in codes
_ACCENT_CODE_POINTS = range(0x300, 0xFFFF)  # where combining characters are looked for


class WordTokenizer(Protocol):
    """This is all that `Forms` needs of a tokeniser."""

    first_mark: int  # the token of the byte 0, which those of the other bytes follow
    phrases: Sequence[bytes]  # the text of each, with the space before it
    unknown: int | None
    is_uncased: bool

    @property
    def special(self) -> Iterable[int]: ...

    @property
    def first_phrase(self) -> int: ...

    def encode_word(self, word: str) -> list[int]:
        """Returns the tokens that a word has after a space."""

    def encode_after_word(self, text: str) -> list[int]:
        """Returns the tokens that a text has straight after a word, with no space between."""

    def spelling(self, token: int) -> bytes:
        """Returns a token's text, without what marks it as starting or continuing a word."""


@functools.cache
def unit_pattern() -> str:
    """Returns the regular expression for a unit, which is a part of a text that is encoded alone.

    A unit is a word, a number or a run of one symbol, with the space before it. Any other
    character of white space is a unit too. So " Wait...  42" has " Wait", "...", " " and " 42".
    """
    characters = map(chr, _ACCENT_CODE_POINTS)
    accents = "".join(x for x in characters if unicodedata.category(x).startswith("M"))
    word = rf"(?:[^\W\d_]+|[{accents}]+)++"
    number = r"\d+"
    run_of_a_symbol = r"(\S)\1*+"
    return rf" ?(?:{word}|{number}|{run_of_a_symbol})|\s"


class Forms:
    """Turns texts into codes and back.

    With `in_letters`, each letter is encoded as a word by itself. `pattern` is a saved
    `unit_pattern()`, which spares an exported model the time to build it.
    """

    def __init__(
        self, tokenizer: WordTokenizer, in_letters: bool = False, pattern: str | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._in_letters = in_letters
        self._unit_regex = re.compile(pattern or unit_pattern())
        self._first_byte = tokenizer.first_mark
        self._barred_tokens = {*tokenizer.special, tokenizer.unknown}
        self._cached_encode_unit = functools.lru_cache(_CACHE_SIZE)(self._encode_unit)
        self.bytes_of = functools.lru_cache(_CACHE_SIZE)(self._decode_code)

    def encode(self, text: str) -> list[int]:
        if not text:
            return []
        return self.encode_part(f" {text}")

    def encode_part(self, text: str) -> list[int]:
        """Encodes text that follows other text, and so brings its own space in front."""
        codes: list[int] = []
        for unit in self._unit_regex.finditer(text):
            codes += self._cached_encode_unit(unit[0])
        return codes

    def decode(self, codes: Iterable[int]) -> str:
        """Returns the text. A model may write bytes that make no character: they are left out."""
        utf8 = b"".join(map(self.bytes_of, codes))
        return utf8.decode(errors="ignore").removeprefix(" ")

    def in_bytes(self, code: int) -> list[int]:
        """Returns the codes of bytes that spell the same text as this code."""
        case = form_of(code) % GLUED
        utf8 = self.bytes_of(code_of(token_of(code), GLUED + case))
        codes = self._encode_bytes(utf8)
        return _with_space(codes) if _has_space(code) else codes

    def located(self, text: str) -> list[tuple[int, int, int]]:
        """Returns each code, with the start and end of the characters that it has a part in."""
        character_of_byte = [-1]  # The first byte is the space that `encode` puts in front.
        for index, character in enumerate(text):
            character_of_byte.extend(index for _ in character.encode())

        spans = []
        offset = 0  # in bytes
        for code in self.encode(text):
            first_byte = offset + 1 if _has_space(code) else offset
            offset += len(self.bytes_of(code))
            start = max(character_of_byte[first_byte], 0)
            end = character_of_byte[offset - 1] + 1
            spans.append((code, start, end))
        return spans

    def _decode_code(self, code: int) -> bytes:
        token = token_of(code)
        if token >= self._tokenizer.first_phrase:  # A phrase brings its own space and case.
            return self._tokenizer.phrases[token - self._tokenizer.first_phrase]
        space = b" " if _has_space(code) else b""
        if token >= self._first_byte:
            return space + bytes([token - self._first_byte])
        case = form_of(code) % GLUED
        return space + _in_case(self._tokenizer.spelling(token), case)

    def _encode_unit(self, unit: str) -> list[int]:
        if unit.isspace():
            return self._encode_bytes(unit.encode())
        word = unit.removeprefix(" ")
        if self._in_letters:
            parts = list(word)
        elif self._tokenizer.is_uncased:
            parts = _split_at_case_changes(word)
        else:
            parts = [word]
        codes = self._encode_parts(parts)
        return _with_space(codes) if unit.startswith(" ") else codes

    def _encode_parts(self, parts: Iterable[str]) -> list[int]:
        codes: list[int] = []
        for part in parts:
            codes += self._encode_word(part)
        return codes

    def _encode_word(self, word: str) -> list[int]:
        """Returns glued codes. A word that its tokens do not spell is taken apart until they do."""
        if codes := self._encode_in_tokens(word):
            return codes
        if len(word) == 1:
            return self._encode_bytes(word.encode())
        has_token = {letter: bool(self._encode_in_tokens(letter)) for letter in set(word)}
        if not any(has_token.values()):
            return self._encode_bytes(word.encode())
        # The letters with tokens are parted from those without. If all have them, it is halved.
        parts = ["".join(run) for _, run in itertools.groupby(word, has_token.get)]
        if len(parts) == 1:
            middle = len(word) // 2
            parts = [word[:middle], word[middle:]]
        return self._encode_parts(parts)

    def _encode_in_tokens(self, word: str) -> list[int] | None:
        """Returns the tokeniser's tokens as glued codes, or None unless they spell the word."""
        if word[0].isalnum():
            tokens = self._tokenizer.encode_word(word)
        else:  # A symbol mostly follows a word with no space.
            tokens = self._tokenizer.encode_after_word(word)

        utf8 = word.encode()
        offset = 0
        codes = []
        for token in tokens:
            spelling = self._tokenizer.spelling(token)
            if not spelling:  # It is SentencePiece's lone space.
                continue
            case = _matching_case(spelling, utf8, offset)
            if case is None or token in self._barred_tokens:
                return None
            codes.append(code_of(token, GLUED + case))
            offset += len(_in_case(spelling, case))
        return codes if offset == len(utf8) else None

    def _encode_bytes(self, utf8: bytes) -> list[int]:
        return [code_of(self._first_byte + byte, GLUED) for byte in utf8]


def _has_space(code: int) -> bool:
    return form_of(code) < GLUED


def _with_space(glued_codes: list[int]) -> list[int]:
    """Returns the codes with a space before the first."""
    if not glued_codes:
        return []
    first, *rest = glued_codes
    return [code_of(token_of(first), form_of(first) - GLUED), *rest]


def _in_case(spelling: bytes, case: int) -> bytes:
    if case == AS_IS:
        return spelling
    text = spelling.decode(errors="surrogateescape")  # A token may hold half a character.
    text = text.upper() if case == UPPER else text[:1].upper() + text[1:]
    return text.encode(errors="surrogateescape")


def _matching_case(spelling: bytes, utf8: bytes, offset: int) -> int | None:
    """Returns the first case in which the text has this spelling at the offset, if there is one."""
    for case in (AS_IS, CAPITAL, UPPER):
        if utf8.startswith(_in_case(spelling, case), offset):
            return case
    return None


def _split_at_case_changes(word: str) -> list[str]:
    """Splits before a capital that is next to a small letter: "i|Phone" and "HTML|Parser"."""
    parts = []
    start = 0
    for index in range(1, len(word)):
        previous = word[index - 1]
        following = word[index + 1 : index + 2]
        if word[index].isupper() and (previous.islower() or following.islower()):
            parts.append(word[start:index])
            start = index
    parts.append(word[start:])
    return parts
