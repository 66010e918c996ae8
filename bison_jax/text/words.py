"""A word ties what a model reads to what a person wrote: "cafe" to "Café"."""

import itertools
import re
from typing import NamedTuple

CONTINUATION = "##"  # WordPiece puts this before each piece of a word but the first.

# A word is one CJK character, a run of other letters and digits, or one symbol.
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]+|\S")


class Word(NamedTuple):
    key: str  # as the model has it: "cafe"
    text: str  # as it was written: "Café"
    spaced: bool  # whether a space stood before it

    @property
    def gap(self) -> str:
        return " " if self.spaced else ""


def split_words(text: str) -> list[Word]:
    """Splits a text without a tokeniser. Each word is its own key, and counts as spaced."""
    return [Word(key=word, text=word, spaced=True) for word in _WORD.findall(text)]


def word_keys(pieces: list[str], word_starts: list[int]) -> list[str]:
    """Joins WordPiece's pieces into words.

    The pieces ["it", "##s", "here"] with the starts [0, 2] give ["its", "here"].
    """
    bare_pieces = [piece.removeprefix(CONTINUATION) or piece for piece in pieces]
    if len(word_starts) == len(pieces):
        return bare_pieces
    bounds = itertools.pairwise([*word_starts, len(pieces)])
    return ["".join(bare_pieces[start:end]) for start, end in bounds]
