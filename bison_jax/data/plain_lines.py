"""Text files with an example on each line, or a part of one."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator

from bison_jax.data import columns, files, tables
from bison_jax.data.examples import Records, Request
from bison_jax.errors import UserError

_log = logging.getLogger(__name__)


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
            yield from _tabbed(lines, path, request)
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


def _tabbed(lines: Iterator[str], path: str, request: Request) -> Records:
    by_number, empty_lines, width = columns.are_numbers(request), 0, 0
    for number, line in enumerate(lines, 1):
        cells = line.removesuffix("\n").split("\t")
        if not line.strip():
            empty_lines += 1
            continue
        expected = (width or len(cells)) if by_number else 2
        if len(cells) < expected or "".join(cells[expected:]).strip():
            wanted = f"{expected} columns" if by_number else "a source, one tab and a target"
            raise UserError(
                f"{path}, line {number}: expected {wanted}, but found {len(cells) - 1} tabs. Mend "
                "the line, or give the columns' numbers, such as 1 and 2, or the names in their "
                "header, with --source and --target; in training, with --config.data.source and "
                "--config.data.target."
            )
        if not width:
            tables.show_first_row(path, cells)
            width = expected
        if by_number:
            yield f"line {number}", {str(i): cell for i, cell in enumerate(cells[:width], 1)}
        else:
            yield f"line {number}", {request.target or "": cells[1], request.source: cells[0]}
    if empty_lines:
        _log.info("Skipped %d empty rows of %s.", empty_lines, path)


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
