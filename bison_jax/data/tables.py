"""Reads delimited text as spreadsheets save it.

The header is the first line that names the requested columns, and it also tells the delimiter.
"""

import csv
import itertools
import logging
from collections.abc import Iterator
from typing import NamedTuple

from bison_jax.data import columns, files, quoting
from bison_jax.data.examples import ReadRequest, Records
from bison_jax.errors import UserError

_log = logging.getLogger(__name__)

HEADER_SEARCH_LINES = 50
NO_LINE = 0  # the line of a header that is not in the file; lines count from 1

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a single column, in which a comma is just a comma
_MAX_WORDS_IN_USUAL_NAME = 3
# These keep the work small where lines and cells are huge.
_MAX_HEADER_CHARACTERS = 100_000
_MAX_NAME_CHARACTERS = 200

_ADVICE_ON_NUMBERS = " If the file has no header, give the columns' numbers, such as 1 and 2."


class Header(NamedTuple):
    """Holds a table's column names, and how its rows are written."""

    line: int  # its line number, or NO_LINE where the file has no header
    names: list[str]
    dialect: quoting.Dialect

    @property
    def is_in_file(self) -> bool:
        return self.line != NO_LINE

    @property
    def is_like_prose(self) -> bool:
        """Returns whether the line may be a sentence with a comma, such as "Source, please"."""
        return self.dialect.is_spaced and "target" not in map(columns.normalize_name, self.names)


def read(path: str, request: ReadRequest) -> Records:
    with files.open_text(path, request.encoding) as stream:
        yield from parse(files.read_lines(stream, path), path, request)


def parse(lines: Iterator[str], path: str, request: ReadRequest) -> Records:
    """Finds the header among the first lines, and yields a record for each row below it."""
    head = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    header = find_header(head, request)
    if header is None:
        return
    header_line = header.line if header.is_in_file else 1
    columns.require(request, header.names, f"{path}, line {header_line}", _ADVICE_ON_NUMBERS)
    _check_lines_above(head, header, path)

    dialect = header.dialect
    if dialect.delimiter == _NO_DELIMITER and files.extension(path) == ".tsv":
        dialect = dialect._replace(delimiter="\t")
    lines_below = itertools.chain(head[header.line :], lines)
    rows = quoting.split_rows(lines_below, dialect, path, first_number=header.line + 1)
    advice = f"A cell that holds a {dialect.delimiter!r} or a line break needs double quotes."
    yield from to_records(rows, header, path, advice)


def to_records(rows: quoting.NumberedRows, header: Header, path: str, advice: str) -> Records:
    """Yields each row that is not empty by column name.

    `advice` is added to the error for a row with too few or too many cells.
    """
    width = header.dialect.width
    normalized_names = [columns.normalize_name(name) for name in header.names]
    empty_rows = 0
    is_first_row = True
    for line, cells in rows:
        if not any(cell.strip() for cell in cells):
            empty_rows += 1
            continue
        if not header.dialect.fits(cells):
            names = columns.list_for_message(name for name in header.names if name)
            raise UserError(
                f"{path}, line {line}: {len(cells)} cells, but the table has {width} "
                f"({names}). {advice}"
            )
        if header.is_in_file:
            as_names = [
                columns.normalize_name(cell[:_MAX_NAME_CHARACTERS]) for cell in cells[:width]
            ]
            if as_names == normalized_names:
                raise UserError(f"{path}, line {line}: the header is repeated. Remove that line.")
        elif is_first_row:
            _log.info(
                "%s is read without a header, so its first example is %s. If those are the "
                "columns' names, give them as the source and the target.",
                path,
                columns.list_for_message(cells),
            )
        is_first_row = False
        yield f"line {line}", dict(zip(header.names, cells, strict=False))
    if empty_rows:
        _log.info("Skipped %d empty rows of %s.", empty_rows, path)


def numbered_names(width: int) -> list[str]:
    """Returns "1", "2" and so on, as the names of columns that have none."""
    return [str(number) for number in range(1, width + 1)]


def find_header(lines: list[str], request: ReadRequest) -> Header | None:
    """Returns the header among these lines, or None if they are all empty.

    Where no line names the requested columns it returns the likeliest, for an error to list.
    """
    candidates = _header_candidates(lines)
    if not candidates:
        return None
    is_label_sheet = any(columns.is_label_sheet(candidate.names) for candidate in candidates)
    if columns.are_numbers(request) and not is_label_sheet:
        first_line_candidates = [
            candidate for candidate in candidates if candidate.line == candidates[0].line
        ]
        return _header_for_numbered_columns(lines, first_line_candidates)

    def rank(header: Header) -> tuple[int, bool]:
        missing_count = len(columns.missing(request, header.names))
        if is_label_sheet and not columns.is_label_sheet(header.names):
            missing_count += len(header.names)  # Numbers would fit any of the sheet's rows.
        # Of a title and a header that both name a lone column, the header has several short cells.
        has_short_names = all(
            len(name.split()) <= _MAX_WORDS_IN_USUAL_NAME for name in header.names
        )
        has_several_names = len(header.names) > 1 and not header.is_like_prose
        return -missing_count, has_short_names and has_several_names

    return max(candidates, key=rank)  # The first of equals wins.


def lines_above(lines: list[str], header: Header) -> list[str]:
    """Returns the lines above the header, except those whose cells are all empty."""
    if not header.is_in_file:
        return []
    return [line for line in lines[: header.line - 1] if line.strip(f' \n"{_DELIMITERS}')]


def are_rows(lines: list[str], header: Header) -> bool:
    """Returns whether each of the lines fills all of the header's columns, as no title does."""
    width = header.dialect.width
    for line in lines:
        filled_cells = [cell for cell in _split_line(line, header.dialect.delimiter) if cell]
        # With a single column, a title cannot be told from a row.
        if width == 1 or len(filled_cells) != width:
            return False
    return True


def _check_lines_above(head: list[str], header: Header, path: str) -> None:
    """Refuses rows above the header. A title there is only logged."""
    skipped = lines_above(head, header)
    for line in skipped:
        if not header.dialect.is_spaced:
            # In a title a space follows a comma, and between cells it seldom does.
            line = line.replace(", ", " ")
        if are_rows([line], header):
            raise UserError(
                f"{path}, line {header.line}: the header stands below lines that look like rows. "
                "Move it to the top, or remove them."
            )
    if skipped:
        _log.info(
            "Skipped %d lines above the header of %s, line %d.", len(skipped), path, header.line
        )


def _header_candidates(lines: list[str]) -> list[Header]:
    """Returns the header that each line would be with each delimiter, unless that one is empty."""
    candidates = []
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            cells = [cell.strip() for cell in _split_line(line, delimiter)]
            if any(cells):
                candidates.append(_as_header(number, line, delimiter, cells))
    return candidates


def _as_header(number: int, line: str, delimiter: str, cells: list[str]) -> Header:
    if len(cells) == 1:
        return Header(number, cells, quoting.Dialect(_NO_DELIMITER, 1))
    names = list(cells)
    while not names[-1]:  # Empty cells at the end of the line are no columns.
        names.pop()
    delimiter_count = max(len(names) - 1, 1)
    is_spaced = delimiter != "\t" and line.count(f"{delimiter} ") >= delimiter_count
    return Header(number, names, quoting.Dialect(delimiter, len(names), is_spaced))


def _header_for_numbered_columns(lines: list[str], candidates: list[Header]) -> Header:
    """Returns the header of a table whose columns are requested by number.

    The candidates are the first line, split at each delimiter. The right delimiter is the one with
    which the most rows are as wide as the first. That line is a row, unless it is plainly a header.
    """

    def row_widths(header: Header) -> list[int]:
        delimiter = header.dialect.delimiter
        return [len(_split_line(line, delimiter)) for line in lines if line.strip()]

    def rank(header: Header) -> tuple[bool, int, bool]:
        widths = row_widths(header)
        return widths[0] > 1, widths.count(widths[0]), header.dialect.delimiter == "\t"

    best = max(candidates, key=rank)
    width = row_widths(best)[0]
    names = [columns.normalize_name(name) for name in best.names]
    # Pandas calls columns that have no names 0, 1 and so on.
    has_pandas_names = width > 1 and names == [str(index) for index in range(width)]
    has_default_names = names == ["source"] or names[:2] == ["source", "target"]
    if has_pandas_names or has_default_names:
        return best
    return Header(NO_LINE, numbered_names(width), best.dialect._replace(width=width))


def _split_line(line: str, delimiter: str) -> list[str]:
    """Returns the cells of a line by itself. Quotes that are not well formed count as text."""
    line = line[:_MAX_HEADER_CHARACTERS].replace("\r", " ")
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True), [])
    except csv.Error:
        return line.removesuffix("\n").split(delimiter)
