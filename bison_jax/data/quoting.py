"""Splits delimited lines into cells.

A spreadsheet puts quotes around some cells, but many a script writes tab-separated files in which
a quote is just text. So in a file with tabs, the lines themselves must show what quotes mean.
"""

import csv
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bison_jax.data import files
from bison_jax.errors import UserError

_log = logging.getLogger(__name__)

# Each row's cells come after the number of the line on which the row starts.
NumberedRows = Iterator[tuple[int, list[str]]]

_LINES_THAT_DECIDE_QUOTING = 10_000  # counted from the first quote of a file with tabs
_CELL = r'(?:"(?:[^"]|"")*+"|[^"\t\n]*+)'  # in quotes, or free of them
_WELL_QUOTED_TEXT = re.compile(rf"{_CELL}(?:[\t\n]{_CELL})*+")
_CELL_WITH_DOUBLED_QUOTE = re.compile(r'(?<![^\t\n])"[^"\t\n]*+(?:""[^"\t\n]*+)++"(?![^\t\n])')
# The csv module would take a CR for the end of a row. No text holds this lone surrogate.
_CR_STAND_IN = "\ud800"


class Dialect(NamedTuple):
    """Says how the rows of a table are written."""

    delimiter: str
    width: int  # the number of columns
    is_spaced: bool = False  # whether a space follows each delimiter

    def fits(self, cells: list[str]) -> bool:
        """Returns whether there is a cell for each column, and any further cells are blank."""
        return len(cells) >= self.width and not "".join(cells[self.width :]).strip()


def split_rows(
    lines: Iterator[str], dialect: Dialect, path: str, first_number: int
) -> NumberedRows:
    """Yields the cells of each row. `first_number` is the line number of the first line."""
    if dialect.delimiter != "\t":
        yield from _split_quoted(lines, dialect, path, first_number)
        return
    for number, line in enumerate(lines, first_number):
        if '"' not in line:
            yield number, _split_at_tabs(line)
            continue
        # This is the first quote. What follows it decides how the rest of the file is split.
        sample = [line, *itertools.islice(lines, _LINES_THAT_DECIDE_QUOTING)]
        remaining_lines = itertools.chain(sample, lines)
        if _quotes_are_text(sample, dialect):
            _log.info("%s is not quoted as spreadsheets do it, so its quotes are text.", path)
            yield from enumerate(map(_split_at_tabs, remaining_lines), number)
        else:
            yield from _split_quoted(remaining_lines, dialect, path, number)
        return


def _split_at_tabs(line: str) -> list[str]:
    return line.removesuffix("\n").split("\t")


def _quotes_are_text(lines: list[str], dialect: Dialect) -> bool:
    """Returns whether the quotes are not a spreadsheet's, and the rows are whole without them."""
    text = "".join(lines)
    if _WELL_QUOTED_TEXT.fullmatch(text) or _CELL_WITH_DOUBLED_QUOTE.search(text):
        return False
    return _are_whole_rows(lines, dialect)


def _are_whole_rows(lines: Iterable[str], dialect: Dialect) -> bool:
    """Returns whether each line that is not blank is a whole row, if quotes are taken for text."""
    return all(dialect.fits(line.split(dialect.delimiter)) for line in lines if line.strip())


def _split_quoted(
    lines: Iterator[str], dialect: Dialect, path: str, first_number: int
) -> NumberedRows:
    """Yields rows as a spreadsheet quotes them, so that one row may span several lines."""
    csv.field_size_limit(max(csv.field_size_limit(), files.FIELD_LIMIT))
    row_lines: list[str] = []  # the lines that the reader has taken for the current row

    def feed_reader() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line.replace("\r", _CR_STAND_IN)

    reader = csv.reader(
        feed_reader(), delimiter=dialect.delimiter, skipinitialspace=dialect.is_spaced, strict=True
    )
    number = first_number
    try:
        for cells in reader:
            if len(row_lines) > 1 and _may_have_swallowed_rows(row_lines, cells, dialect):
                raise UserError(
                    f"{path}, line {number}: a quoted cell runs on over {len(row_lines)} lines, "
                    'each of which looks like a row. If the " is part of a text, put that cell in '
                    "quotes and double its own. If this is one cell, save the file with all cells "
                    "in quotes, or as .xlsx or .jsonl."
                )
            yield number, [cell.replace(_CR_STAND_IN, "\r") for cell in cells]
            number += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        cause = str(error).replace("unexpected end of data", "a quote is never closed")
        raise UserError(
            f'{path}, line {number}: {cause}. A cell that starts with " must end with ", any " '
            f"inside it is doubled, and it has at most {files.FIELD_LIMIT:,} characters."
        ) from error


def _may_have_swallowed_rows(lines: list[str], cells: list[str], dialect: Dialect) -> bool:
    """Returns whether a row of several lines looks like several rows between two stray quotes."""
    quotes_that_are_not_text = "".join(lines).count('"') - "".join(cells).count('"')
    if quotes_that_are_not_text != 2:
        return False
    multiline_text = "".join(cell for cell in cells if "\n" in cell)
    if dialect.delimiter not in multiline_text:
        return False
    # In prose a space follows a comma, and between cells it seldom does.
    spaces_mean_prose = dialect.delimiter != "\t" and not dialect.is_spaced
    if spaces_mean_prose and f"{dialect.delimiter} " in multiline_text:
        return False
    return _are_whole_rows(lines, dialect)
