"""Reads an Excel workbook as the CSV file that its sheet would be saved as."""

import csv
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from bison_jax.data import cells, columns, files, side_columns, tables
from bison_jax.data.examples import ReadRequest, Record, Records
from bison_jax.errors import UserError, check_choice, first_line
from bison_jax.runtime.imports import import_required

# A cell that cannot be read holds this and then the reason, which becomes an error only if its
# column is used. No text holds this lone surrogate.
_UNREADABLE_PREFIX = "\udfff"
_MERGED_RANGE = re.compile(rb'mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')

# These are among openpyxl's codes for the type of a cell.
_ERROR_TYPE = "e"
_FORMULA_TYPE = "f"
_NUMBER_TYPE = "n"  # It is also the type of an empty cell.

# A workbook gives these formats, such as Japanese dates, by number. openpyxl calls them General.
_REGIONAL_FORMAT_IDS = {*range(27, 37), *range(50, 82)}


class _Book(NamedTuple):
    """Holds a workbook twice, since openpyxl loads either the formulas or their saved results."""

    results: Any
    formulas: Any


def read(path: str, request: ReadRequest) -> Records:
    openpyxl = import_required("openpyxl", path)
    with files.open_binary(path, files.WHOLE_FILE_LIMIT) as file:
        content = file.read()
    try:
        book = _load(openpyxl, content, path)
        title = _choose_sheet(book, path, request)
        for place, record in tables.parse(_csv_lines(book, title), path, request):
            _check_readable(record, request, f"{path}, sheet {title!r}")
            yield place, record
    except (UserError, MemoryError):
        raise
    except Exception as error:  # The zip, XML and workbook readers each raise their own.
        raise UserError(
            f"{path} is not a whole Excel workbook ({first_line(error)}). Save it again."
        ) from error


def _load(openpyxl: Any, content: bytes, path: str) -> _Book:
    members = zipfile.ZipFile(io.BytesIO(content)).infolist()
    unpacked_size = sum(member.file_size for member in members)
    files.check_unpacked_size(unpacked_size, len(content), files.WHOLE_FILE_LIMIT, path)
    with warnings.catch_warnings(action="ignore"):  # The warnings are about styles.
        return _Book(
            results=openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True),
            formulas=openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=False),
        )


def _check_readable(record: Record, request: ReadRequest, place: str) -> None:
    """Refuses a record that has an unreadable cell in a requested column, or in a side column."""
    requested = {columns.normalize_name(name) for name in columns.requested_names(request, record)}
    for name, text in record.items():
        if not text.startswith(_UNREADABLE_PREFIX):
            continue
        is_read = columns.normalize_name(name) in requested or side_columns.is_read(name)
        if is_read or columns.is_label_sheet(record):
            raise UserError(f"{place}: {text.removeprefix(_UNREADABLE_PREFIX)}")


def _choose_sheet(book: _Book, path: str, request: ReadRequest) -> str:
    """Returns the title of the requested sheet, or else of the visible one that has the columns.

    If no sheet has them, it returns the first visible one, whose columns the error will list.
    """
    sheets = book.results.worksheets
    if request.sheet is not None:
        titles = {columns.normalize_name(sheet.title): sheet.title for sheet in sheets}
        title = titles.get(columns.normalize_name(request.sheet), request.sheet)
        check_choice(f"The sheet of {path}", title, list(titles.values()))
        return title

    visible = [sheet.title for sheet in sheets if sheet.sheet_state == "visible"]
    with_columns = [title for title in visible if _has_columns(book, title, request)]
    if len(with_columns) > 1:
        raise UserError(
            f"Several sheets of {path} have the columns: {columns.list_for_message(with_columns)}. "
            "Name one with --sheet."
        )
    return with_columns[0] if with_columns else visible[0]


def _has_columns(book: _Book, title: str, request: ReadRequest) -> bool:
    head = list(itertools.islice(_csv_lines(book, title), tables.HEADER_SEARCH_LINES))
    header = tables.find_header(head, request)
    return header is not None and not columns.missing(request, header.names)


def _csv_lines(book: _Book, title: str) -> Iterator[str]:
    """Yields one string of CSV for each row of a sheet, even if the row holds line breaks."""
    rows = _text_rows(book.results[title], book.formulas[title])
    head = list(itertools.islice(rows, tables.HEADER_SEARCH_LINES))
    width = max((len(row) for row in head), default=0)
    for row in itertools.chain(head, rows):
        padding = [""] * (width - len(row))
        line = io.StringIO()
        writer = csv.writer(line, quoting=csv.QUOTE_ALL, lineterminator="\n")
        writer.writerow(row + padding)
        yield line.getvalue()


def _text_rows(result_sheet: Any, formula_sheet: Any) -> Iterator[list[str]]:
    """Yields the texts of each row's cells. A merged cell's text stands in each of its rows."""
    merged_ranges = _merged_ranges(result_sheet)
    # Some programs state a sheet's size wrongly.
    result_sheet.reset_dimensions()
    formula_sheet.reset_dimensions()

    merged_cells: dict[int, tuple[int, str]] = {}  # by column, the last row and the text
    rows = zip(result_sheet.rows, formula_sheet.rows, strict=True)
    for number, (result_row, formula_row) in enumerate(rows, 1):
        texts = dict(enumerate(map(_cell_text, result_row, formula_row)))  # by column
        for column, (last_row, text) in merged_cells.items():
            if number <= last_row:
                texts[column] = text
        for column, last_row in merged_ranges.get(number, {}).items():
            merged_cells[column] = (last_row, texts.get(column, ""))
        width = max(texts, default=-1) + 1
        yield [texts.get(column, "") for column in range(width)]


def _merged_ranges(sheet: Any) -> dict[int, dict[int, int]]:
    """Returns the last row of each merged range, by its first row and then by its first column.

    Rows count from 1 and columns from 0, so the range B2:C4 gives {2: {1: 4}}.
    """
    column_number = import_required("openpyxl.utils", "A workbook").column_index_from_string
    # A workbook that is streamed does not list its merged ranges, so they are read from its XML.
    with sheet._get_source() as xml:
        matches = _MERGED_RANGE.findall(xml.read())
    ranges: dict[int, dict[int, int]] = {}
    for letters, first_row, last_row in matches:
        column = column_number(letters.decode()) - 1
        ranges.setdefault(int(first_row), {})[column] = int(last_row)
    return ranges


def _cell_text(result: Any, formula: Any) -> str:
    """Returns what a cell shows, or `_UNREADABLE_PREFIX` and why that cannot be read."""
    if result.data_type == _ERROR_TYPE:
        return (
            f"{_UNREADABLE_PREFIX}{result.coordinate} holds the error {result.value}. "
            "Mend that cell."
        )
    has_no_result = result.value is None and result.data_type == _NUMBER_TYPE
    if formula.data_type == _FORMULA_TYPE and has_no_result:
        return (
            f"{_UNREADABLE_PREFIX}{formula.coordinate} holds a formula without its result. "
            "Open the workbook in a spreadsheet program, and save it there."
        )
    is_number = result.data_type == _NUMBER_TYPE and result.value is not None
    if is_number and result.style_array.numFmtId in _REGIONAL_FORMAT_IDS:
        return _unsupported_format(result.coordinate, "a regional format")
    try:
        return cells.display_text(result.value, result.number_format or "General")
    except (cells.UnsupportedFormatError, ArithmeticError):
        return _unsupported_format(result.coordinate, f"the format {result.number_format!r:.80}")


def _unsupported_format(coordinate: str, description: str) -> str:
    return (
        f"{_UNREADABLE_PREFIX}{coordinate} has {description}, which cannot be shown here. "
        "Save the sheet as CSV UTF-8."
    )
