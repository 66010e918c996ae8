"""Spells out the classes of characters in the patterns that an export uses.

What is a letter or a capital depends on the version of Unicode, which differs between Pythons,
Nodes and browsers. So an export takes its classes from here, and none from where it runs.
"""

import functools
import re
import sys
from collections.abc import Callable

from bison_jax.text import forms, pieces, splitting

# These stand for a class: brackets with a named class in them, or else a named class alone.
_NAMED_CLASS = re.compile(r"\[[^\]]*\\[dsw][^\]]*\]|\\[dsw]", re.IGNORECASE)
_POSSESSIVE_MARK = re.compile(r"(?<=[+*])\+")  # JavaScript and Python 3.10 lack it.


@functools.cache
def patterns() -> dict[str, str]:
    """Returns regular expressions that Python and JavaScript read alike."""
    return {
        "unit": _spelled_out(forms.unit_pattern()),
        "abbreviation": _spelled_out(pieces.ABBREVIATION.pattern),
        "markers": _spelled_out(splitting.MARKERS.pattern),
        "letter": _class_of(str.isalpha),
        "alphanumeric": _class_of(str.isalnum),
        "capital": _class_of(str.isupper),
        "small_letter": _class_of(str.islower),
        "has_capital": _class_of(lambda character: character.upper() != character),
    }


def _spelled_out(pattern: str) -> str:
    def spell_out(named_class: re.Match[str]) -> str:
        runs = re.findall(f"{named_class[0]}+", _all_characters())
        return _as_class(runs)

    return _NAMED_CLASS.sub(spell_out, _POSSESSIVE_MARK.sub("", pattern))


def _class_of(belongs: Callable[[str], bool]) -> str:
    runs: list[str] = []
    for character in filter(belongs, _all_characters()):
        if runs and ord(character) == ord(runs[-1][-1]) + 1:
            runs[-1] = runs[-1][0] + character
        else:
            runs.append(character)
    return _as_class(runs)


def _as_class(runs: list[str]) -> str:
    """Returns a class with the range from the first to the last character of each run."""
    ranges = [f"{_escaped(run[0])}-{_escaped(run[-1])}" for run in runs]
    return f"[{''.join(ranges)}]"


def _escaped(character: str) -> str:
    return rf"\x{ord(character):02x}" if character.isascii() else character


@functools.cache
def _all_characters() -> str:
    return "".join(map(chr, range(sys.maxunicode + 1)))
