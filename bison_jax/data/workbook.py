"""An Excel workbook, read as the CSV file that its sheet would be saved as."""

import csv
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from bison_jax.data import cells, columns, files, tables
from bison_jax.data.examples import Records, Request
from bison_jax.errors import UserError, check_choice, first_line
from bison_jax.runtime.imports import needed

_FAULT = "\udfff"  # starts a cell that holds why it cannot be read; no text holds this
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')


def read(path: str, request: Request) -> Records:
    openpyxl = needed("openpyxl", path)
    with files.open_binary(path, files.WHOLE_FILE_LIMIT) as file:
        packed = file.read()
    try:
        size = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(packed)).infolist())
        files.check_unpacked(size, len(packed), files.WHOLE_FILE_LIMIT, path)
        with warnings.catch_warnings(action="ignore"):  # They are about styles.
            results, formulas = (
                openpyxl.load_workbook(io.BytesIO(packed), read_only=True, data_only=data_only)
                for data_only in (True, False)
            )
        title = _title(results, formulas, path, request)
        for place, record in tables.parse(_lines(results[title], formulas[title]), path, request):
            used = set(map(columns.folded, [*columns.wanted(request, record), "id"]))
            for name, cell in record.items():
                if cell.startswith(_FAULT) and columns.folded(name) in used:
                    raise UserError(f"{path}, sheet {title!r}: {cell[1:]}")
            yield place, record
    except (UserError, MemoryError):
        raise
    except Exception as error:  # The zip, XML and workbook readers each raise their own.
        raise UserError(
            f"{path} is not a whole Excel workbook ({first_line(error)}). Save it again."
        ) from error


def _title(results: Any, formulas: Any, path: str, request: Request) -> str:
    """Of the sheet to read."""

    def has_columns(title: str) -> bool:
        top = itertools.islice(_lines(results[title], formulas[title]), tables.HEADER_SEARCH)
        header = tables.find_header(list(top), request)
        return header is not None and not columns.missing(request, header.names)

    if request.sheet is not None:
        titles = {columns.folded(sheet.title): sheet.title for sheet in results.worksheets}
        title = titles.get(columns.folded(request.sheet), request.sheet)
        check_choice(f"The sheet of {path}", title, list(titles.values()))
        return str(title)
    visible = [sheet.title for sheet in results.worksheets if sheet.sheet_state == "visible"]
    if len(fitting := list(filter(has_columns, visible))) > 1:
        raise UserError(
            f"Several sheets of {path} have the columns: {columns.listed(fitting)}. Name one with "
            "--sheet."
        )
    return str((fitting or visible)[0])


def _lines(results: Any, formulas: Any) -> Iterator[str]:
    """One for each row, even if it holds line breaks."""
    rows = _rows(results, formulas)
    top = list(itertools.islice(rows, tables.HEADER_SEARCH))
    width = max(map(len, top), default=0)
    for row in itertools.chain(top, rows):
        line = io.StringIO()
        writer = csv.writer(line, quoting=csv.QUOTE_ALL, lineterminator="\n")
        writer.writerow([*row, *[""] * (width - len(row))])
        yield line.getvalue()


def _rows(results: Any, formulas: Any) -> Iterator[list[str]]:
    """A merged cell's text stands in each of its rows."""
    column_number = needed("openpyxl.utils", "A workbook").column_index_from_string
    with results._get_source() as source:  # A workbook that is streamed does not list them.
        merged = _MERGED.findall(source.read())
    ends = dict[int, dict[int, int]]()  # by the first row, and the column
    for letters, first, last in merged:
        ends.setdefault(int(first), {})[column_number(letters.decode()) - 1] = int(last)
    results.reset_dimensions()  # Some programs state them wrongly.
    formulas.reset_dimensions()
    carried = dict[int, tuple[int, str]]()  # by the column, the last row and the text
    for number, both in enumerate(zip(results.rows, formulas.rows, strict=True), 1):
        row = dict(enumerate(map(_text, *both)))
        row |= {column: text for column, (last, text) in carried.items() if number <= last}
        carried |= {x: (last, row.get(x, "")) for x, last in ends.get(number, {}).items()}
        yield [row.get(column, "") for column in range(max(row, default=-1) + 1)]


def _text(cell: Any, formula: Any) -> str:
    if cell.data_type == "e":
        return f"{_FAULT}{cell.coordinate} holds the error {cell.value}. Mend that cell."
    if formula.data_type == "f" and cell.value is None and cell.data_type == "n":
        return (
            f"{_FAULT}{formula.coordinate} holds a formula without its result. Open the workbook "
            "in a spreadsheet program, and save it there."
        )
    try:
        return cells.shown(cell.value, cell.number_format or "General")
    except (cells.Unclear, ArithmeticError):
        return (
            f"{_FAULT}{cell.coordinate} has the format {cell.number_format!r}, which cannot be "
            "shown here. Save the sheet as CSV UTF-8."
        )
