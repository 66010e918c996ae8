"""Parses a cell's format, which has up to four sections: "positive;negative;zero;text".

A section, such as `#,##0.00" kg"`, mixes symbols with literal text. The literals are taken out
first, then the symbols are replaced by the value, and last the literals are put back.
"""

import functools
import re
from typing import NamedTuple

LITERAL = "\0"  # stands among the symbols for a literal that was taken out
TEXT = "\1"  # stands for the symbol @, so that it differs from an @ in a literal

_PART = re.compile(
    r"""
      "(?P<quoted>[^"]*)"
    | \\(?P<escaped>.)
    | \[\$(?P<currency>[^\]-]*)-?(?P<locale>[^\]]*)\]  # as in [$€-407]
    | (?P<padding>_.)
    | \*\                                              # spaces that fill the column's width
    | \[(?:black|blue|cyan|green|magenta|red|white|yellow|color\ ?\d+)\]
    | (?P<symbol>.)
    """,
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)
_MAX_FORMAT_LENGTH = 255  # Excel takes no longer one.
_MAX_SECTIONS = 4
_CONDITION = re.compile(r"\[[<>=]")
# A locale is a language, by number or by name. Two bytes before its number may choose the digits
# and the calendar, of which these are the Western ones.
_WESTERN_LOCALE = re.compile(r"(0?[01]0[012]|0?[012])?[0-9a-f]{0,4}|[a-z]+(-[a-z0-9]+)*")
_TEXT_SECTION = re.compile(r"[^0-9A-Za-z#?*\[]*")

# These are built-in formats that openpyxl misspells.
_CORRECTIONS = {
    r'_("$"* #,##0.00_)_("$"* \(#,##0.00\)_("$"* "-"??_)_(@_)': (
        r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'
    ),
    "mmss.0": "mm:ss.0",
}


class UnsupportedFormatError(Exception):
    """The cell has a format whose display cannot be reproduced here."""


class Section(NamedTuple):
    symbols: str
    literals: tuple[str, ...]  # one for each `LITERAL` among the symbols
    locale: str  # in lower case, such as "407" or "de-de"; empty if the section names none

    def with_literals(self, text: str) -> str:
        """Puts the literals back into a text that was made from the symbols."""
        remaining = iter(self.literals)
        return re.sub(LITERAL, lambda _: next(remaining), text).strip()


def for_number(number: float, number_format: str) -> tuple[Section, str]:
    """Returns the section that shows a number's magnitude, and the sign to put before it."""
    sections = _parse(number_format)
    if len(number_format) > _MAX_FORMAT_LENGTH or not all(map(_is_plain, sections)):
        raise UnsupportedFormatError
    if len(sections) > 1 and TEXT in sections[-1].symbols:
        sections = sections[:-1]
    if number < 0 and len(sections) > 1:
        return sections[1], ""  # It shows the sign in its own way, such as by brackets.
    if number == 0 and len(sections) > 2:
        return sections[2], ""
    return sections[0], "-" if number < 0 else ""


def for_text(number_format: str) -> Section | None:
    """Returns the section that shows a text, or None if the format leaves texts as they are."""
    sections = _parse(number_format)
    last = sections[-1]
    is_for_text = len(sections) == _MAX_SECTIONS or TEXT in last.symbols
    if not is_for_text:
        return None
    if last.symbols.count(TEXT) > 1 or not _TEXT_SECTION.fullmatch(last.symbols):
        raise UnsupportedFormatError
    return last


def _is_plain(section: Section) -> bool:
    """Tells whether the section has no condition, and Western digits and dates."""
    is_western = bool(_WESTERN_LOCALE.fullmatch(section.locale))
    return is_western and not _CONDITION.search(section.symbols)


@functools.lru_cache(maxsize=1024)
def _parse(number_format: str) -> tuple[Section, ...]:
    parts_by_section: list[list[re.Match[str]]] = [[]]
    for part in _PART.finditer(_CORRECTIONS.get(number_format, number_format)):
        if part["symbol"] == ";":
            parts_by_section.append([])
        else:
            parts_by_section[-1].append(part)
    return tuple(_section_of(parts) for parts in parts_by_section)


def _section_of(parts: list[re.Match[str]]) -> Section:
    symbols = ""
    literals = []
    locale = ""
    for part in parts:
        literal = " " if part["padding"] else part["quoted"] or part["escaped"] or part["currency"]
        if literal:
            symbols += LITERAL
            literals.append(literal)
        elif part["symbol"]:
            symbols += part["symbol"].replace("@", TEXT)
        locale = part["locale"] or locale
    return Section(symbols, tuple(literals), locale.lower())
