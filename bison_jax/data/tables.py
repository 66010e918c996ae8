"""Delimited text as spreadsheets save it. The header is the first line that names the columns."""

import csv
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bison_jax.data import columns, files
from bison_jax.data.examples import Records, Request
from bison_jax.errors import UserError

_log = logging.getLogger(__name__)

HEADER_SEARCH = 50  # lines
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a single column, in which a comma is just a comma


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def read(path: str, request: Request) -> Records:
    with files.open_text(path) as text:
        yield from parse(files.lines(text, path), path, request)


def parse(lines: Iterator[str], path: str, request: Request) -> Records:
    top = list(itertools.islice(lines, HEADER_SEARCH))
    header = find_header(top, request)
    if header is None:
        return
    columns.require(request, header.names, f"{path}, line {header.line}")
    if above := sum(bool(line.strip(f' \n"{_DELIMITERS}')) for line in top[: header.line - 1]):
        _log.info("Skipped %d lines above the header of %s, line %d.", above, path, header.line)
    width, empty_rows = len(header.names), 0
    folded_names = list(map(columns.folded, header.names))
    for line, cells in _rows(itertools.chain(top[header.line :], lines), path, header):
        if not any(cell.strip() for cell in cells):
            empty_rows += 1
        elif len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise UserError(
                f"{path}, line {line}: {len(cells)} cells, but the header has {width} "
                f"({columns.listed(header.names)}). Cells are separated by {header.delimiter!r}; "
                "one that holds that, or a line break, needs double quotes."
            )
        elif all(a == columns.folded(b[:200]) for a, b in zip(folded_names, cells, strict=False)):
            raise UserError(f"{path}, line {line}: the header is repeated. Remove that line.")
        else:
            yield f"line {line}", dict(zip(header.names, cells, strict=False))
    if empty_rows:
        _log.info("Skipped %d empty rows of %s.", empty_rows, path)


def find_header(lines: list[str], request: Request) -> Header | None:
    """Where no line names the wanted columns, the likeliest one, so that an error can list it."""
    candidates = [
        Header(number, delimiter if len(cells) > 1 else _NO_DELIMITER, _without_empty_end(cells))
        for number, line in enumerate(lines, 1)
        for delimiter in _DELIMITERS
        if any(cells := [cell.strip() for cell in _cells(line, delimiter)])
    ]

    def likelihood(header: Header) -> tuple[int, bool]:
        is_short = all(len(name.split()) <= 3 for name in header.names)
        return -len(columns.missing(request, header.names)), is_short and len(header.names) > 1

    # The first of equals wins: of a title and a header that both name a lone column, the header
    # is the one with several cells.
    return max(candidates, key=likelihood, default=None)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])


def _without_empty_end(cells: list[str]) -> list[str]:
    return cells[: max(place for place, cell in enumerate(cells, 1) if cell)]


def _rows(lines: Iterable[str], path: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), files.FIELD_LIMIT))
    delimiter = header.delimiter
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            # Many TSV files know no quoting; there, a stray " would swallow whole rows.
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise csv.Error("a quoted cell runs on over tabs and lines")
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        cause = str(error).replace("unexpected end of data", "a quote is never closed")
        raise UserError(
            f'{path}, line {line}: {cause}. A cell that starts with " must end with ", any " '
            f"inside it is doubled, and it has at most {files.FIELD_LIMIT:,} characters."
        ) from error
