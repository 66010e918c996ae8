"""Any text as codes that read back exactly, with nothing learnt.

A word takes the tokeniser's pieces, each in the form that spells it. What no piece spells, and all
white space but one space before a word, is written as bytes. A text counts as following a space,
so a word has the same codes wherever it stands.
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator

from bison_jax.text.codes import AS_IS, CAPITAL, GLUED, UPPER, code_of, form_of, token_of
from bison_jax.text.tokenizer import Tokenizer

_ACCENTS = "".join(x for x in map(chr, range(0x300, 0xFFFF)) if unicodedata.category(x)[0] == "M")
# A word, a number or a run of one symbol, with the space before it; or other white space.
UNIT = re.compile(rf" ?(?:(?:[^\W\d_]+|[{_ACCENTS}]+)++|\d+|(\S)\1*+)|\s")
_REMEMBERED_WORDS = 2**16


class Forms:
    def __init__(self, tokenizer: Tokenizer, in_letters: bool = False) -> None:
        self._tokenizer, self._first_byte = tokenizer, tokenizer.first_mark
        self._in_letters = in_letters  # Each is then a word by itself.
        self._barred = {*tokenizer.special, tokenizer.unknown}
        self._of_unit = functools.lru_cache(_REMEMBERED_WORDS)(self._unit_codes)
        self.bytes_of = functools.lru_cache(_REMEMBERED_WORDS)(self._bytes_of)

    def encode(self, text: str) -> list[int]:
        return self.encode_part(f" {text}") if text else []

    def encode_part(self, text: str) -> list[int]:
        """Of what follows other text, and so has its own space in front."""
        return [code for unit in UNIT.finditer(text) for code in self._of_unit(unit[0])]

    def decode(self, codes: Iterable[int]) -> str:
        """A model may write bytes that make no character. They read as U+FFFD."""
        return b"".join(map(self.bytes_of, codes)).decode(errors="replace").removeprefix(" ")

    def _bytes_of(self, code: int) -> bytes:
        token, form = token_of(code), form_of(code)
        if token >= self._tokenizer.first_phrase:  # It has its own space and case.
            return self._tokenizer.phrases[token - self._tokenizer.first_phrase]
        gap = b" " if form < GLUED else b""
        if token >= self._first_byte:
            return gap + bytes([token - self._first_byte])
        return gap + _cased(self._tokenizer.spelling(token), form % GLUED)

    def in_bytes(self, code: int) -> list[int]:
        """The same text, without this token."""
        text = self.bytes_of(code_of(token_of(code), GLUED + form_of(code) % GLUED))
        return _spaced(self._bytes(text)) if form_of(code) < GLUED else self._bytes(text)

    def located(self, text: str) -> list[tuple[int, int, int]]:
        """Each code, and the characters of the text that it has a part in."""
        owners = [-1, *(i for i, letter in enumerate(text) for _ in letter.encode())]
        found, end = [], 0
        for code in self.encode(text):
            start, end = end + (1 if form_of(code) < GLUED else 0), end + len(self.bytes_of(code))
            found.append((code, max(owners[start], 0), owners[end - 1] + 1))
        return found

    def _unit_codes(self, unit: str) -> list[int]:
        if unit.isspace():
            return self._bytes(unit.encode())
        word = unit.removeprefix(" ")
        parts = _of_one_case(word) if self._tokenizer.is_uncased else [word]
        codes = [
            code for part in (word if self._in_letters else parts) for code in self._word(part)
        ]
        return codes if word == unit else _spaced(codes)

    def _word(self, word: str) -> list[int]:
        """All glued. Where the pieces do not spell it, it is taken apart until they do."""
        if codes := self._in_pieces(word):
            return codes
        if len(word) == 1:
            return self._bytes(word.encode())
        has_piece = {letter: bool(self._in_pieces(letter)) for letter in set(word)}
        if not any(has_piece.values()):
            return self._bytes(word.encode())
        parts = ["".join(run) for _, run in itertools.groupby(word, has_piece.get)]
        if len(parts) == 1:
            parts = [word[: len(word) // 2], word[len(word) // 2 :]]
        return [code for part in parts for code in self._word(part)]

    def _in_pieces(self, word: str) -> list[int] | None:
        tokenizer, text, codes, reached = self._tokenizer, word.encode(), [], 0
        is_mark = not word[0].isalnum()  # It mostly follows a word with no space.
        tokens = tokenizer.encode_after_word(word) if is_mark else tokenizer.encode_word(word)
        for token in tokens:
            if not (piece := tokenizer.spelling(token)):  # SentencePiece's lone space
                continue
            cases = (
                x for x in (AS_IS, CAPITAL, UPPER) if text.startswith(_cased(piece, x), reached)
            )
            if (case := next(cases, None)) is None or token in self._barred:
                return None
            codes.append(code_of(token, GLUED + case))
            reached += len(_cased(piece, case))
        return codes if reached == len(text) else None

    def _bytes(self, text: bytes) -> list[int]:
        return [code_of(self._first_byte + byte, GLUED) for byte in text]


def _spaced(glued: list[int]) -> list[int]:
    return [code_of(token_of(code), form_of(code) - GLUED) for code in glued[:1]] + glued[1:]


def _cased(piece: bytes, case: int) -> bytes:
    if case == AS_IS:
        return piece
    text = piece.decode(errors="surrogateescape")  # A piece may hold half a character.
    text = text.upper() if case == UPPER else text[:1].upper() + text[1:]
    return text.encode(errors="surrogateescape")


def _of_one_case(word: str) -> Iterator[str]:
    """Splits "iPhone" and "HTMLParser" before the P."""
    start = 0
    for i in range(1, len(word)):
        if word[i].isupper() and (word[i - 1].islower() or word[i + 1 : i + 2].islower()):
            yield word[start:i]
            start = i
    yield word[start:]
