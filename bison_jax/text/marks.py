"""Marks are tokens past the backbone's vocabulary, for what its tokeniser would lose.

They are numbered from 0, and mark n is the token `Tokenizer.first_mark + n`. The first 256 are the
bytes of UTF-8, and a model with forms needs only those.

In a model of format 3, a run of bytes is all the text between two words, with its spaces. `GLUE` is
such a run without any bytes, and the last three marks set the next word's case.
"""

from collections.abc import Callable

BYTES = 256  # The marks below this are bytes.
GLUE = 256
PLAIN = 257
CAPITAL = 258
UPPER = 259
COUNT = 260  # Phrases follow the marks.

# What each mark of case does to a word's key.
CASES: dict[int, Callable[[str], str]] = {PLAIN: str, CAPITAL: str.capitalize, UPPER: str.upper}

# The key of the first mark's id, in the config.json of a model whose tables have rows for marks.
FIRST_KEY = "bison_first_mark"

_LABELS = {
    GLUE: "[glue]",
    PLAIN: "[plain]",
    CAPITAL: "[capital]",
    UPPER: "[upper]",
    ord(" "): "[space]",
    ord("\t"): "[tab]",
    ord("\n"): "[line]",
}


def label(mark: int) -> str:
    """Returns a mark for a person to read, such as "a", "[tab]" or "[xE2]"."""
    is_visible_ascii = ord(" ") < mark <= ord("~")
    if is_visible_ascii:
        return chr(mark)
    return _LABELS.get(mark, f"[x{mark:02X}]")
