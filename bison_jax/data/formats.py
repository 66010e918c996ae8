"""The formats of a user's files, each read as a stream of records."""

import io
import itertools
import logging
from collections.abc import Callable

from bison_jax.data import columns, files, json_files, tables
from bison_jax.data.examples import Records, Request
from bison_jax.errors import UserError, first_line

_log = logging.getLogger(__name__)


def read(path: str, request: Request) -> Records:
    reader = READERS.get(files.extension(path))
    if reader is None:
        raise UserError(
            f"Cannot read {path} as pairs. Save it as one of {', '.join(filter(None, READERS))}."
        )
    return reader(path, request)


def _json(path: str, request: Request) -> Records:
    for place, entry, key in json_files.entries(files.read_text(path), path):
        if isinstance(entry, str) and request.target is None:
            entry = {request.source: entry}
        if not isinstance(entry, dict):
            raise UserError(f"{path}, {place}: expected a JSON object with named fields.")
        has_id = "id" in map(columns.folded, entry)
        yield place, entry if key is None or has_id else {**entry, "id": key}


def _parquet(path: str, request: Request) -> Records:
    import pyarrow.parquet

    is_packed = path.lower().endswith(".gz")  # Parquet is read back to front, which gzip cannot do.
    with files.open_binary(path, files.WHOLE_FILE_LIMIT if is_packed else files.FILE_LIMIT) as file:
        try:
            table = pyarrow.parquet.ParquetFile(io.BytesIO(file.read()) if is_packed else file)
            names = table.schema_arrow.names
            columns.require(request, names, path)
            wanted = [*columns.of_source(request, names), request.target or "id", "id"]
            used = [name for name in names if columns.folded(name) in map(columns.folded, wanted)]
            batches = table.iter_batches(1024, columns=used)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise UserError(
                f"{path} is not a whole Parquet file ({first_line(error)}). Save it again."
            ) from error


def _plain_lines(path: str, request: Request) -> Records:
    """A source on each line, or a source, a tab and a target. With a header it is a table."""
    with files.open_text(path) as text:
        lines = files.lines(text, path)
        top = list(itertools.islice(lines, tables.HEADER_SEARCH))
        lines, header = itertools.chain(top, lines), tables.find_header(top, request)
        if header and len(header.names) > 1 and not columns.missing(request, header.names):
            yield from tables.parse(lines, path, request)
            return
        has_targets = {line.count("\t") for line in top if line.strip()} == {1}
        if has_targets:
            _log.info("%s names no columns; each line is a source, a tab and a target.", path)
        if not has_targets and request.target is None:
            for number, line in enumerate(lines, 1):
                yield f"line {number}", {request.source: line.removesuffix("\n")}
            return
        empty_lines = 0
        for number, line in enumerate(lines, 1):
            if not line.strip():
                empty_lines += 1
            elif line.count("\t") == 1:
                source, target = line.removesuffix("\n").split("\t")
                yield f"line {number}", {request.target or "": target, request.source: source}
            else:
                raise UserError(
                    f"{path}, line {number}: expected a source, one tab and a target. "
                    "Mend the line, or give a table whose header names the columns."
                )
        if empty_lines:
            _log.info("Skipped %d empty rows of %s.", empty_lines, path)


READERS: dict[str, Callable[[str, Request], Records]] = {
    ".csv": tables.read,
    ".tsv": tables.read,
    ".json": _json,
    ".jsonl": lambda path, request: json_files.read_lines(path),
    ".ndjson": lambda path, request: json_files.read_lines(path),
    ".parquet": _parquet,
    ".txt": _plain_lines,
    "": _plain_lines,  # such as /dev/stdin
}
