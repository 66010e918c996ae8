"""Reads text files with an example on each line, and parallel files with a column in each file."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from bison_jax.data import columns, files, quoting, tables
from bison_jax.data.examples import ReadRequest, Records
from bison_jax.errors import UserError

_ADVICE_ON_TABS = (
    "Mend the line, which needs a tab between cells. Or give the columns' numbers, such as 1 and "
    "2, or the names in their header, with --source and --target."
)


def read(path: str, request: ReadRequest) -> Records:
    """Yields the records of a table with a header, of columns between tabs, or of whole lines."""
    with files.open_text(path, request.encoding) as stream:
        lines = files.read_lines(stream, path)
        head = list(itertools.islice(lines, tables.HEADER_SEARCH_LINES))
        lines = itertools.chain(head, lines)
        non_blank = [line for line in head if line.strip()]
        tabbed_count = sum("\t" in line.lstrip() for line in non_blank)
        is_mostly_tabbed = tabbed_count > len(non_blank) / 2

        if _is_table(head, request, is_mostly_tabbed):
            yield from tables.parse(lines, path, request)
        elif is_mostly_tabbed or request.target is not None:
            first_line = non_blank[0] if non_blank else ""
            yield from _parse_tabbed(lines, first_line, path, request)
        else:
            for number, line in enumerate(lines, 1):
                yield f"line {number}", {request.source: line.removesuffix("\n")}


def _is_table(head: list[str], request: ReadRequest, is_mostly_tabbed: bool) -> bool:
    """Returns whether to read the file as a table.

    Here any line may be an example, so a line counts as a header only if it plainly is one.
    """
    header = tables.find_header(head, request)
    if header is None or len(header.names) < 2 or columns.missing(request, header.names):
        return False
    if not header.is_in_file:  # The columns are requested by number.
        return not is_mostly_tabbed and request.target is not None
    if lines_above := tables.lines_above(head, header):
        return not header.dialect.is_spaced and not tables.are_rows(lines_above, header)
    return not header.is_like_prose or len(columns.requested_names(request)) > 1


def _parse_tabbed(
    lines: Iterator[str], first_line: str, path: str, request: ReadRequest
) -> Records:
    """Returns the records of a table that has tabs between its cells, and no header."""
    if columns.are_numbers(request):
        names = tables.numbered_names(first_line.count("\t") + 1)
    else:
        names = [request.source, request.target or ""]
    header = tables.Header(tables.NO_LINE, names, quoting.Dialect("\t", len(names)))
    rows = quoting.split_rows(lines, header.dialect, path, first_number=1)
    return tables.to_records(rows, header, path, _ADVICE_ON_TABS)


def parallel_files(path: str, request: ReadRequest) -> list[str] | None:
    """Returns a path for each requested column, or None if `path` names no parallel files.

    `path` is their common prefix, or one of them: for the columns "en" and "fr", both "data" and
    "data.en" give "data.en" and "data.fr". At least one of the files exists.
    """
    names = columns.requested_names(request)
    prefix = _parallel_prefix(path, names)
    if prefix is None:
        return None
    endings = (".gz", "") if path.endswith(".gz") else ("", ".gz")
    paths = [_first_existing(f"{prefix}.{name}", endings) for name in names]
    return paths if any(files.is_file(column_path) for column_path in paths) else None


def _parallel_prefix(path: str, names: list[str]) -> str | None:
    """Returns the path without a column's extension, or None for a file that is no column."""
    stem = path.removesuffix(".gz")
    if not files.is_file(path):
        return stem.removesuffix(".")
    for name in names:
        if name and stem.endswith(f".{name}"):
            return stem.removesuffix(f".{name}")
    return None


def _first_existing(path: str, endings: Sequence[str]) -> str:
    """Returns the path with the first ending that makes it a file's, or as it is if none does."""
    for ending in endings:
        if files.is_file(path + ending):
            return path + ending
    return path


def read_parallel(paths: list[str], request: ReadRequest) -> Records:
    """Yields records from a file for each column. A line is all text, and an empty one counts."""
    with contextlib.ExitStack() as open_files:
        lines_by_file = []
        for path in paths:
            stream = open_files.enter_context(files.open_text(path, request.encoding))
            lines_by_file.append(files.read_lines(stream, path))
        names = columns.requested_names(request)
        for number, lines in enumerate(itertools.zip_longest(*lines_by_file), 1):
            if None in lines:
                _check_only_blanks_remain(paths, lines, number)
            else:
                texts = [line.removesuffix("\n") for line in lines]
                yield f"line {number}", dict(zip(names, texts, strict=True))


def _check_only_blanks_remain(paths: list[str], lines: Sequence[str | None], number: int) -> None:
    """Refuses a line with text beside a file that has ended, whose line is None."""
    ended_path = paths[lines.index(None)]
    for path, line in zip(paths, lines, strict=True):
        if line is not None and line.strip():
            raise UserError(
                f"{path} has a line {number}, but {ended_path} ends before it. "
                "Parallel files must have as many lines as each other."
            )
