"""Lays the outputs out as a table: the input's own columns, and then the model's."""

import csv
import io
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bison_jax.commands import output_file
from bison_jax.data import sheets
from bison_jax.data.examples import Example
from bison_jax.errors import UserError
from bison_jax.records.values import Number, json_text, parse_record, python_value
from bison_jax.runtime.imports import import_required

if TYPE_CHECKING:
    from bison_jax.inference.model import Model

_log = logging.getLogger(__name__)

Row = dict[str, Any]

_JSON_LINES_ENDINGS = (".jsonl", ".ndjson", "")
_LIBRARIES = {".xlsx": "openpyxl", ".parquet": "pyarrow"}
_MARK_OF_A_CLASH = " (model)"  # after the name of a column that the input has too
_OPTIONAL_COLUMNS = ("sample", "score")
_UNFINISHED = "The output reached a limit before the model ended it."
_TRUNCATED = "The source was cut, so a part of it was not read."
_MAX_EXACT_DIGITS = 15  # A spreadsheet's number loses any further ones.


class Table:
    """A table collects its rows, since its columns are known only at the end."""

    def __init__(self, ending: str) -> None:
        self._ending = ending
        self.fields: Sequence[str] = ()  # These have a column, even if no output has them.
        self._rows: list[tuple[Row, Row, Row]] = []  # the input's cells, the output's, and the rest

    def add(self, example: Example, row: Row) -> None:
        """Adds one of `generate`'s rows."""
        if self._ending == ".xlsx" and len(self._rows) == sheets.MAX_ROWS:
            raise UserError(
                f"A workbook holds {sheets.MAX_ROWS:,} rows. Write .csv or .parquet instead."
            )
        record = parse_record(row["output"]) if "value" in row else None
        if isinstance(record, dict):
            written = record
        else:
            written = {"output": row["output"]} if row["output"] or not self.fields else {}
        about = {name: row[name] for name in _OPTIONAL_COLUMNS if name in row}
        about |= {name: row[name] for name in ("p_correct", "unfamiliar")}
        about["error"] = _error_of(row)
        self._rows.append((example.cells or {"source": example.source}, written, about))

    def to_bytes(self) -> bytes:
        header: list[str] = []
        parts = []
        for index, cells in enumerate(zip(*self._rows, strict=True)):
            first_names = self.fields if index == 1 else ()
            names = list(dict.fromkeys([*first_names, *(name for row in cells for name in row)]))
            parts.append(names)
            for name in names:
                while name in header:
                    name += _MARK_OF_A_CLASH
                header.append(name)
        rows = []
        for row in self._rows:
            in_parts = zip(row, parts, strict=True)
            rows.append([cells.get(name) for cells, names in in_parts for name in names])
        return to_bytes(self._ending, header, rows)


def to_bytes(ending: str, header: list[str], rows: list[list[Any]]) -> bytes:
    return _WRITERS[ending](header, rows)


def field_names(model: "Model") -> Sequence[str]:
    """Returns the top-level keys of the model's records, in the order of its training file."""
    if model.settings.fields:
        names = [name.strip() for name in model.settings.fields.split(",")]
        return [name for name in names if not name.isdecimal()]  # A number only gives a place.
    return (model.codec.field_tokens and model.codec.json_keys) or ()


def table_for(output: str | None) -> Table | None:
    """Returns the table that a path's ending asks for, or None for JSON Lines."""
    if output is None or not output_file.is_regular_file(output):
        return None
    ending = Path(output).suffix.lower()
    if ending in _JSON_LINES_ENDINGS:
        return None
    if ending not in _WRITERS:
        raise UserError(
            f"--output {output} must end in .jsonl, or in one of {', '.join(_WRITERS)}."
        )
    if ending in _LIBRARIES:
        import_required(_LIBRARIES[ending], output)
    return Table(ending)


def _error_of(row: Row) -> str | None:
    """Returns all that is amiss with a row. A table has no other column to say that in."""
    if "error" in row:
        return row["error"]
    if not row["finished"]:
        return _UNFINISHED
    return _TRUNCATED if row["truncated"] else None


def _as_text(cell: Any) -> str:
    if cell is None or cell != cell:  # Only NaN differs from itself.
        return ""
    return json_text(cell) if isinstance(cell, (dict, list, bool)) else str(cell)


def _to_delimited(delimiter: str, header: list[str], rows: list[list[Any]]) -> bytes:
    content = io.StringIO()
    writer = csv.writer(content, delimiter=delimiter)
    formula_count = 0
    for row in [header, *rows]:
        texts = [_as_text(cell) for cell in row]
        guarded = [sheets.with_guard(text) for text in texts]
        formula_count += guarded != texts
        writer.writerow(guarded)
    if formula_count:
        _log.warning(
            f"In {formula_count} rows a cell now starts with an apostrophe, or a spreadsheet would "
            "run it as a formula. An .xlsx or .parquet file needs none."
        )
    text = content.getvalue()
    # Without a byte order mark, Excel would take the file to be in a code page.
    return text.encode("ascii" if text.isascii() else "utf-8-sig", errors="replace")


def _to_workbook(header: list[str], rows: list[list[Any]]) -> bytes:
    def as_cell(cell: Any) -> Any:
        text = _as_text(cell)
        is_number = isinstance(cell, (Number, int, float)) and not isinstance(cell, bool)
        if text and is_number and sum(map(str.isdigit, text)) <= _MAX_EXACT_DIGITS:
            return _python_value(cell)
        return cell if isinstance(cell, sheets.Marked) else text

    named_rows = [dict(zip(header, map(as_cell, row), strict=True)) for row in rows]
    return sheets.to_xlsx({"outputs": named_rows})


def _to_parquet(header: list[str], rows: list[list[Any]]) -> bytes:
    pyarrow = import_required("pyarrow", "A Parquet file")
    pyarrow_parquet = import_required("pyarrow.parquet", "A Parquet file")

    def as_column(cells: Sequence[Any]) -> Any:
        """A column has one type. If its cells have several, all become text."""
        if not any(isinstance(cell, (dict, list)) for cell in cells):
            try:
                return pyarrow.array([_python_value(cell) for cell in cells])
            except (pyarrow.ArrowException, OverflowError):
                pass
        return pyarrow.array([None if cell is None else _as_text(cell) for cell in cells])

    columns = [as_column(cells) for cells in zip(*rows, strict=True)]
    content = io.BytesIO()
    pyarrow_parquet.write_table(pyarrow.table(columns, names=header), content)
    return content.getvalue()


def _python_value(cell: Any) -> Any:
    if not isinstance(cell, Number):
        return cell
    (number,) = python_value(f"[{cell}]") or [str(cell)]
    return number


_WRITERS: dict[str, Callable[[list[str], list[list[Any]]], bytes]] = {
    ".csv": partial(_to_delimited, ","),
    ".tsv": partial(_to_delimited, "\t"),
    ".xlsx": _to_workbook,
    ".parquet": _to_parquet,
}
