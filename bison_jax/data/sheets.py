"""Rows as a workbook. Unlike a CSV file's, its cells never turn into formulas or dates."""

import io
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from bison_jax.runtime.imports import needed

_MOST_ROWS, _MOST_CHARACTERS = 100_000, 32_000  # A cell holds 32,767.
_WIDE = ("source", "references", "output")
# What XML cannot hold, and what would read as Excel's spelling of that.
_ESCAPED = re.compile("[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def workbook(sheets: Mapping[str, Iterable[Mapping[str, Any]]]) -> bytes:
    """The keys of a sheet's first row are its header."""
    openpyxl = needed("openpyxl", "A workbook")
    book, content = openpyxl.Workbook(write_only=True), io.BytesIO()
    alignment = openpyxl.styles.Alignment(wrap_text=True, vertical="top")

    def cell(sheet: Any, value: Any) -> Any:
        if isinstance(value, (int, float)):
            return value
        made = openpyxl.cell.WriteOnlyCell(sheet, _text(value))
        made.data_type, made.number_format, made.alignment = "s", "@", alignment
        return made

    for title, rows in sheets.items():
        sheet, names = book.create_sheet(title), list[str]()
        sheet.freeze_panes = "A2"
        for row in itertools.islice(rows, _MOST_ROWS):
            if not names:
                names = list(row)
                for letter, name in zip("ABCDEFGHIJ", names, strict=False):
                    sheet.column_dimensions[letter].width = 60 if name in _WIDE else 14
                sheet.append(names)
            sheet.append([cell(sheet, row.get(name, "")) for name in names])
    book.save(content)
    return content.getvalue()


def _text(value: Any) -> str:
    text = "\n".join(map(str, value)) if isinstance(value, list) else str(value)
    text = _ESCAPED.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
    return f"{text[:_MOST_CHARACTERS]} […]" if len(text) > _MOST_CHARACTERS else text
