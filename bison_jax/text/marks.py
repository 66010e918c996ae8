"""Tokens past the backbone's own, for what its tokeniser would lose.

Forms need only the bytes. In a model of format 3, a run of bytes is all the text between two words,
with its spaces. GLUE is such a run without any bytes, and the other marks set the next word's case.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

from bison_jax.text.spelling import Word

BYTES = GLUE = 256  # Marks are numbered from 0, and those below this are the bytes of UTF-8.
CASES: dict[int, Callable[[str], str]] = {257: str, 258: str.capitalize, 259: str.upper}
COUNT = 260  # Phrases follow them.
FIRST_KEY = "bison_first_mark"  # in the config.json of a model whose tables have rows for marks
_LABELS = {GLUE: "[glue]", 257: "[plain]", 258: "[capital]", 259: "[upper]"}
_LABELS |= {ord(" "): "[space]", ord("\t"): "[tab]", ord("\n"): "[line]"}


def label(mark: int) -> str:
    is_visible = ord(" ") < mark <= ord("~")
    return chr(mark) if is_visible else _LABELS.get(mark, f"[x{mark:02X}]")


def split(token_ids: Iterable[int], first_mark: int) -> tuple[list[int], dict[int, list[int]]]:
    """The tokeniser's own tokens, and the marks by how many of those stand before them."""
    own, found = list[int](), dict[int, list[int]]()
    for token in token_ids:
        if token < first_mark:
            own.append(token)
        else:
            found.setdefault(len(own), []).append(token - first_mark)
    return own, found


def gap(marks: Sequence[int], usual: str = "") -> str:
    """Bytes that make no whole character are left out."""
    if all(mark > GLUE for mark in marks):
        return usual
    return bytes(mark for mark in marks if mark < GLUE).decode(errors="ignore")


def applied(words: Sequence[Word], before: Mapping[int, Sequence[int]]) -> str:
    """The text of these words, with marks before some of them or after the last."""
    parts = []
    for number, word in enumerate(words):
        space, text = word.gap, word.text
        if marks := before.get(number):
            cased = (CASES[mark](word.key) for mark in marks if mark in CASES)
            space, text = gap(marks, space), next(cased, text)
        parts += [space, text]
    return "".join(parts) + gap(before.get(len(words), ()))
