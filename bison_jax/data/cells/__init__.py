"""Turns the value of a workbook's cell into the text that its sheet shows.

A format is followed only if every symbol in it is known. Any other is refused, and never guessed.
"""

import datetime
import re

from bison_jax.data.cells import numbers, sections, times
from bison_jax.data.cells.sections import UnsupportedFormatError

__all__ = ["UnsupportedFormatError", "display_text"]

# Excel spells a control character, or an underscore that would start such a spelling, by its code.
_ESCAPED_CHARACTER = re.compile(r"_x(00[01][0-9A-F]|005F)_")
_ESCAPED_CR = "_x000D_"


def display_text(value: object, number_format: str) -> str:
    """Returns the text that a sheet shows for a value in this format."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, (int, float)):
        return numbers.display(value, number_format)
    if isinstance(value, datetime.timedelta):
        return times.display_duration(value, number_format)
    if isinstance(value, (datetime.date, datetime.time)):
        return times.display_moment(value, number_format)
    return _display_string(str(value), number_format)


def _display_string(stored: str, number_format: str) -> str:
    text = stored.replace(_ESCAPED_CR, "")  # A CR is only half of a line's end.
    text = _ESCAPED_CHARACTER.sub(lambda match: chr(int(match[1], 16)), text)
    section = sections.for_text(number_format)
    if section is None:
        return text
    return section.with_literals(section.symbols).replace(sections.TEXT, text)
