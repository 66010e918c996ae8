"""Text files with an example on each line, or a part of one."""

import contextlib
import itertools
import os
from collections.abc import Iterator

from bison_jax.data import columns, files, quoting, tables
from bison_jax.data.examples import Records, Request
from bison_jax.errors import UserError

_TABBED = (
    "Mend the line, which needs a tab between cells. Or give the columns' numbers, such as 1 and "
    "2, or the names in their header, with --source and --target."
)


def read(path: str, request: Request) -> Records:
    """A source on each line, or columns between tabs. With a header it is a table."""
    with files.open_text(path, request.encoding) as text:
        lines = files.lines(text, path)
        top = list(itertools.islice(lines, tables.HEADER_SEARCH))
        lines, filled = itertools.chain(top, lines), list(filter(str.strip, top))
        has_tabs = 2 * sum("\t" in line.lstrip() for line in filled) > len(filled)
        if _is_table(top, request, has_tabs):
            yield from tables.parse(lines, path, request)
        elif has_tabs or request.target is not None:
            yield from _tabbed(lines, next(iter(filled), ""), path, request)
        else:
            for number, line in enumerate(lines, 1):
                yield f"line {number}", {request.source: line.removesuffix("\n")}


def _is_table(top: list[str], request: Request, has_tabs: bool) -> bool:
    """Here any line may be an example, so a header has to be plainly one."""
    header = tables.find_header(top, request)
    if header is None or len(header.names) < 2 or columns.missing(request, header.names):
        return False
    if not header.line:
        return not has_tabs and request.target is not None
    if above := tables.lines_above(top, header):
        return not (header.dialect.is_spaced or tables.are_rows(above, header))
    return not header.is_like_prose or len(columns.wanted(request)) > 1


def _tabbed(lines: Iterator[str], first: str, path: str, request: Request) -> Records:
    """A table without a header."""
    names = [request.source, request.target or ""]
    if columns.are_numbers(request):
        names = tables.numbers(first.count("\t") + 1)
    header = tables.Header(0, names, quoting.Dialect("\t", len(names)))
    return tables.records(quoting.rows(lines, header.dialect, path, 1), header, path, _TABBED)


def parallel_files(path: str, request: Request) -> list[str] | None:
    """Those of the wanted columns, if the path is their prefix, or one of them."""
    names, packing = columns.wanted(request), ".gz" if path.endswith(".gz") else ""
    prefix = path.removesuffix(packing)
    if not os.path.isfile(os.path.expanduser(path)):
        prefix = prefix.removesuffix(".")
    elif own := next((name for name in names if prefix.endswith(f".{name}")), None):
        prefix = prefix.removesuffix(f".{own}")
    else:
        return None

    def existing(name: str) -> str | None:
        paths = (f"{prefix}.{name}{ending}" for ending in (packing, "", ".gz"))
        return next((each for each in paths if os.path.isfile(os.path.expanduser(each))), None)

    found = list(map(existing, names))
    if not any(found):
        return None
    return [each or f"{prefix}.{name}" for each, name in zip(found, names, strict=True)]


def read_parallel(paths: list[str], request: Request) -> Records:
    """A file for each column. A line is all text, and an empty one keeps its place."""
    with contextlib.ExitStack() as stack:
        streams = [
            files.lines(stack.enter_context(files.open_text(x, request.encoding)), x) for x in paths
        ]
        names = columns.wanted(request)
        for number, lines in enumerate(itertools.zip_longest(*streams), 1):
            if None not in lines:
                texts = (line.removesuffix("\n") for line in lines)
                yield f"line {number}", dict(zip(names, texts, strict=True))
            elif longer := [
                x for x, line in zip(paths, lines, strict=True) if (line or "").strip()
            ]:
                raise UserError(
                    f"{longer[0]} has a line {number}, but {paths[lines.index(None)]} ends before "
                    "it. Parallel files must have as many lines as each other."
                )
