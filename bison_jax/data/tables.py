"""Delimited text as spreadsheets save it. The header is the first line that names the columns."""

import contextlib
import csv
import itertools
import logging
from collections.abc import Iterator
from typing import NamedTuple

from bison_jax.data import columns, files, quoting
from bison_jax.data.examples import Records, Request
from bison_jax.errors import UserError

_log = logging.getLogger(__name__)

HEADER_SEARCH = 50  # lines
BY_NUMBER = " If the file has no header, give the columns' numbers, such as 1 and 2."
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a single column, in which a comma is just a comma


class Header(NamedTuple):
    line: int  # 0 where the file has none, and the names are numbers
    names: list[str]
    dialect: quoting.Dialect

    @property
    def is_like_prose(self) -> bool:
        """As "Source, please" is."""
        return self.dialect.is_spaced and "target" not in map(columns.folded, self.names)


def read(path: str, request: Request) -> Records:
    with files.open_text(path, request.encoding) as text:
        yield from parse(files.lines(text, path), path, request)


def parse(lines: Iterator[str], path: str, request: Request) -> Records:
    top = list(itertools.islice(lines, HEADER_SEARCH))
    header = find_header(top, request)
    if header is None:
        return
    columns.require(request, header.names, f"{path}, line {header.line or 1}", BY_NUMBER)
    if above := lines_above(top, header):
        # In a title a space follows a comma; between cells it seldom does.
        tight = above if header.dialect.is_spaced else [x.replace(", ", " ") for x in above]
        if any(are_rows([line], header) for line in tight):
            raise UserError(
                f"{path}, line {header.line}: the header stands below lines that look like rows. "
                "Move it to the top, or remove them."
            )
        _log.info(f"Skipped {len(above)} lines above the header of {path}, line {header.line}.")
    dialect = header.dialect
    if dialect.delimiter == _NO_DELIMITER and files.extension(path) == ".tsv":
        dialect = dialect._replace(delimiter="\t")
    rows = quoting.rows(itertools.chain(top[header.line :], lines), dialect, path, header.line + 1)
    advice = f"A cell that holds a {dialect.delimiter!r} or a line break needs double quotes."
    yield from records(rows, header, path, advice)


def records(rows: quoting.ParsedLines, header: Header, path: str, advice: str) -> Records:
    """The advice is for a row with too few or too many cells."""
    width, folded_names = header.dialect.width, list(map(columns.folded, header.names))
    empty_rows, is_first = 0, not header.line
    for line, cells in rows:
        if not any(cell.strip() for cell in cells):
            empty_rows += 1
        elif len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise UserError(
                f"{path}, line {line}: {len(cells)} cells, but the table has {width} "
                f"({columns.listed(filter(None, header.names))}). {advice}"
            )
        elif header.line and folded_names == [columns.folded(x[:200]) for x in cells[:width]]:
            raise UserError(f"{path}, line {line}: the header is repeated. Remove that line.")
        else:
            if is_first:
                _log.info(
                    f"{path} is read without a header, so its first example is "
                    f"{columns.listed(cells)}. If those are the columns' names, give them as the "
                    "source and the target."
                )
            is_first = False
            yield f"line {line}", dict(zip(header.names, cells, strict=False))
    if empty_rows:
        _log.info("Skipped %d empty rows of %s.", empty_rows, path)


def numbers(width: int) -> list[str]:
    """The names of columns that have none."""
    return [str(number) for number in range(1, width + 1)]


def find_header(lines: list[str], request: Request) -> Header | None:
    """Where no line names the wanted columns, the likeliest one, so that an error can list it."""
    candidates = [
        _header(number, line, delimiter, cells)
        for number, line in enumerate(lines, 1)
        for delimiter in _DELIMITERS
        if any(cells := [cell.strip() for cell in _cells(line, delimiter)])
    ]
    if candidates and columns.are_numbers(request):
        return _for_numbers(lines, [x for x in candidates if x.line == candidates[0].line])

    def likelihood(header: Header) -> tuple[int, bool]:
        is_short = all(len(name.split()) <= 3 for name in header.names)
        is_several = len(header.names) > 1 and not header.is_like_prose
        return -len(columns.missing(request, header.names)), is_short and is_several

    # The first of equals wins: of a title and a header that both name a lone column, the header
    # is the one with several cells.
    return max(candidates, key=likelihood, default=None)


def lines_above(lines: list[str], header: Header) -> list[str]:
    return [line for line in lines[: max(header.line - 1, 0)] if line.strip(f' \n"{_DELIMITERS}')]


def are_rows(lines: list[str], header: Header) -> bool:
    """Whether each of the lines fills all of the header's columns, as no title does."""
    delimiter, width, _ = header.dialect
    return all(sum(map(bool, _cells(line, delimiter))) == width > 1 for line in lines)


def _header(number: int, line: str, delimiter: str, cells: list[str]) -> Header:
    names = cells[: max(place for place, cell in enumerate(cells, 1) if cell)]
    if len(cells) == 1:
        return Header(number, names, quoting.Dialect(_NO_DELIMITER, 1))
    is_spaced = delimiter != "\t" and line.count(f"{delimiter} ") >= max(len(names) - 1, 1)
    return Header(number, names, quoting.Dialect(delimiter, len(names), is_spaced))


def _for_numbers(lines: list[str], readings: list[Header]) -> Header:
    """Of the first line, split at each delimiter. The rows are most alike at the right one."""

    def widths(header: Header) -> list[int]:
        return [len(_cells(line, header.dialect.delimiter)) for line in lines if line.strip()]

    def likelihood(header: Header) -> tuple[bool, int, bool]:
        found = widths(header)
        return found[0] > 1, found.count(found[0]), header.dialect.delimiter == "\t"

    first = max(readings, key=likelihood)
    names, width = list(map(columns.folded, first.names)), widths(first)[0]
    # As pandas names the columns that have no names.
    is_counted = width > 1 and names == list(map(str, range(width)))
    if is_counted or names[:2] in (["source"], ["source", "target"]):
        return first
    return Header(0, numbers(width), first.dialect._replace(width=width))


def _cells(line: str, delimiter: str) -> list[str]:
    line = line[:100_000].replace("\r", " ")
    with contextlib.suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True), [])
    return line.removesuffix("\n").split(delimiter)
