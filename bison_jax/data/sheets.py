"""Writes rows as a workbook. Unlike a CSV file's, its cells never turn into formulas or dates."""

import io
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from bison_jax.runtime.imports import import_required

MAX_ROWS = 100_000
_MAX_CELL_CHARACTERS = 32_000  # A cell holds 32,767.

_COLUMNS_WITH_SET_WIDTH = "ABCDEFGHIJ"
_WIDE_COLUMNS = ("source", "references", "output", "error")
_WIDE_WIDTH = 60  # characters
_NARROW_WIDTH = 14

# Excel spells a character that XML cannot hold as _xHHHH_. An underscore that would be read as
# the start of such a spelling must be spelled so too.
_NEEDS_ESCAPE = re.compile("[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def to_xlsx(sheets: Mapping[str, Iterable[Mapping[str, Any]]]) -> bytes:
    """Returns an .xlsx file with the rows under each title. The rows' keys are the header."""
    openpyxl = import_required("openpyxl", "A workbook")
    book = openpyxl.Workbook(write_only=True)
    alignment = openpyxl.styles.Alignment(wrap_text=True, vertical="top")

    def make_cell(sheet: Any, value: object) -> Any:
        if isinstance(value, (int, float)):
            return value
        cell = openpyxl.cell.WriteOnlyCell(sheet, _cell_text(value))
        cell.data_type = "s"  # It is a string, even if it starts with "=".
        cell.number_format = "@"  # It stays text when it is edited.
        cell.alignment = alignment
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
    for letter, name in zip(_COLUMNS_WITH_SET_WIDTH, names, strict=False):
        width = _WIDE_WIDTH if name in _WIDE_COLUMNS else _NARROW_WIDTH
        sheet.column_dimensions[letter].width = width


def _cell_text(value: object) -> str:
    """Returns the value as text that a cell can hold. A list has a line for each member."""
    if value is None:
        return ""
    text = "\n".join(map(str, value)) if isinstance(value, list) else str(value)
    text = _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
    if len(text) > _MAX_CELL_CHARACTERS:
        return f"{text[:_MAX_CELL_CHARACTERS]} […]"
    return text
