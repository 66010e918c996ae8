"""Writes rows as a workbook. Unlike a CSV file's, its cells never turn into formulas or dates."""

import io
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from bison_jax.runtime.imports import import_required

MAX_ROWS = 100_000
_MAX_CELL_CHARACTERS = 32_000  # A cell holds 32,767.

_WIDE_COLUMNS = ("source", "target", "references", "output", "error")
_WIDE_WIDTH = 60  # characters
_NARROW_WIDTH = 18

# Excel spells a character that XML cannot hold as _xHHHH_. An underscore that would be read as
# the start of such a spelling must be spelled so too.
_NEEDS_ESCAPE = re.compile("[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
# A spreadsheet would run such a cell of a CSV file. A phone number or "- an item" is left alone.
_FORMULA = re.compile(r"\s*(?:=|[-+@].*(?:[A-Za-z]\(|[|!]\S)|[-+]\$?[A-Z]+\$?[0-9]+$)", re.DOTALL)
_MARKING_COLOUR = "FFE699"


class Marked(str):
    """This is a text whose cell is coloured."""


def with_guard(text: str) -> str:
    """Returns a cell of a CSV file, with an apostrophe before what would be run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def without_guard(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text[1:]) else text


def to_xlsx(sheets: Mapping[str, Iterable[Mapping[str, Any]]]) -> bytes:
    """Returns an .xlsx file with the rows under each title. The rows' keys are the header."""
    openpyxl = import_required("openpyxl", "A workbook")
    book = openpyxl.Workbook(write_only=True)
    alignment = openpyxl.styles.Alignment(wrap_text=True, vertical="top")
    marking = openpyxl.styles.PatternFill("solid", fgColor=_MARKING_COLOUR)

    def make_cell(sheet: Any, value: object) -> Any:
        if isinstance(value, (int, float)):
            return value
        cell = openpyxl.cell.WriteOnlyCell(sheet, _cell_text(value))
        cell.data_type = "s"  # It is a string, even if it starts with "=".
        cell.number_format = "@"  # It stays text when it is edited.
        cell.alignment = alignment
        if isinstance(value, Marked):
            cell.fill = marking
        return cell

    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.freeze_panes = "A2"  # The header stays in view.
        first_rows = list(itertools.islice(rows, MAX_ROWS))
        names = list(dict.fromkeys(name for row in first_rows for name in row))
        _set_widths(sheet, names)
        sheet.append([make_cell(sheet, name) for name in names])
        for row in first_rows:
            sheet.append([make_cell(sheet, row.get(name)) for name in names])

    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


def _set_widths(sheet: Any, names: list[str]) -> None:
    letter_of = import_required("openpyxl.utils", "A workbook").get_column_letter
    for number, name in enumerate(names, 1):
        width = _WIDE_WIDTH if name in _WIDE_COLUMNS else _NARROW_WIDTH
        sheet.column_dimensions[letter_of(number)].width = width


def _cell_text(value: object) -> str:
    """Returns the value as text that a cell can hold. A list has a line for each member."""
    if value is None:
        return ""
    text = "\n".join(map(str, value)) if isinstance(value, list) else str(value)
    text = _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
    if len(text) > _MAX_CELL_CHARACTERS:
        return f"{text[:_MAX_CELL_CHARACTERS]} […]"
    return text
