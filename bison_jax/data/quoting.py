"""From delimited lines to cells. A spreadsheet quotes cells, and many a script does not."""

import csv
import itertools
import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

from bison_jax.data import files
from bison_jax.errors import UserError

_log = logging.getLogger(__name__)

ParsedLines = Iterator[tuple[int, list[str]]]  # each with the line that it starts on

_LOOK_AHEAD = 10_000  # lines from the first quote, which tell what quotes mean in a TSV file
_CELL = r'(?:"(?:[^"]|"")*+"|[^"\t\n]*+)'
_WELL_QUOTED = re.compile(rf"{_CELL}(?:[\t\n]{_CELL})*+")
_DOUBLED_QUOTE = re.compile(r'(?<![^\t\n])"[^"\t\n]*+(?:""[^"\t\n]*+)++"(?![^\t\n])')
_CR = "\ud800"  # stands in for a CR, which csv would take for a row's end; no text holds it


class Dialect(NamedTuple):
    delimiter: str
    width: int
    is_spaced: bool = False  # a space follows each delimiter

    def fits(self, line: str) -> bool:
        """Whether the line is a whole row, if its quotes are taken for text."""
        cells = line.split(self.delimiter)
        return len(cells) >= self.width and not "".join(cells[self.width :]).strip()


def rows(lines: Iterator[str], dialect: Dialect, path: str, first: int) -> ParsedLines:
    """`first` is the number of the first of the lines."""
    if dialect.delimiter != "\t":
        yield from _quoted(lines, dialect, path, first)
        return
    for number, line in enumerate(lines, first):
        if '"' not in line:
            yield from _bare([line], number)
            continue
        ahead = [line, *itertools.islice(lines, _LOOK_AHEAD)]
        text, rest = "".join(ahead), itertools.chain(ahead, lines)
        is_quoted = _WELL_QUOTED.fullmatch(text) or _DOUBLED_QUOTE.search(text)
        if is_quoted or not all(map(dialect.fits, filter(str.strip, ahead))):
            yield from _quoted(rest, dialect, path, number)
        else:
            _log.info("%s is not quoted as spreadsheets do it, so its quotes are text.", path)
            yield from _bare(rest, number)


def _bare(lines: Iterator[str] | list[str], first: int) -> ParsedLines:
    return enumerate((line.removesuffix("\n").split("\t") for line in lines), first)


def _quoted(lines: Iterator[str], dialect: Dialect, path: str, first: int) -> ParsedLines:
    csv.field_size_limit(max(csv.field_size_limit(), files.FIELD_LIMIT))
    taken: list[str] = []  # the lines of the row that is being read

    def noted(line: str) -> str:
        taken.append(line)
        return line.replace("\r", _CR)

    delimiter, _, is_spaced = dialect
    reader = csv.reader(
        map(noted, lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    number = first
    try:
        for cells in reader:
            quotes = "".join(taken).count('"') - "".join(cells).count('"')  # that are no text
            if len(taken) > 1 and quotes == 2 and _look_like_rows(taken, cells, dialect):
                raise UserError(
                    f"{path}, line {number}: a quoted cell runs on over {len(taken)} lines, each "
                    'of which looks like a row. If the " is part of a text, put that cell in '
                    "quotes and double its own. If this is one cell, save the file with all cells "
                    "in quotes, or as .xlsx or .jsonl."
                )
            yield number, [cell.replace(_CR, "\r") for cell in cells]
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        cause = str(error).replace("unexpected end of data", "a quote is never closed")
        raise UserError(
            f'{path}, line {number}: {cause}. A cell that starts with " must end with ", any " '
            f"inside it is doubled, and it has at most {files.FIELD_LIMIT:,} characters."
        ) from error


def _look_like_rows(lines: list[str], cells: list[str], dialect: Dialect) -> bool:
    """In prose, a space follows a comma; between cells it seldom does."""
    long_cells = "".join(cell for cell in cells if "\n" in cell)
    is_tight = dialect.delimiter in long_cells and (
        dialect.delimiter == "\t" or dialect.is_spaced or f"{dialect.delimiter} " not in long_cells
    )
    return is_tight and all(map(dialect.fits, filter(str.strip, lines)))
