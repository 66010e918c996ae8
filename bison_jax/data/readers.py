"""The formats of a user's files, each read as a stream of records."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bison_jax.data import columns, files, json_files, plain_lines, tables, workbook
from bison_jax.data.examples import Records, Request
from bison_jax.errors import UserError, first_line
from bison_jax.runtime.imports import needed


def read(path: str, request: Request) -> Records:
    if parts := sorted(Path(path).expanduser().glob("[!._]*.parquet")):  # as Spark saves a table
        return ((f"{x.name}, {at}", row) for x in parts for at, row in _parquet(str(x), request))
    reader, is_there = READERS.get(files.extension(path)), os.path.isfile(os.path.expanduser(path))
    if not (reader and is_there) and (paths := plain_lines.parallel_files(path, request)):
        return plain_lines.read_parallel(paths, request)
    if reader is None:
        raise UserError(
            f"Cannot read {path} as pairs. Save it as one of {', '.join(filter(None, READERS))}. "
            "For parallel files, give their two extensions as the source and the target."
        )
    return reader(path, request)


def _json(path: str, request: Request) -> Records:
    def are_columns(names: list[str]) -> bool:
        return not (columns.are_numbers(request) or columns.missing(request, names))

    for place, entry, key in json_files.entries(
        files.read_text(path, request.encoding), path, are_columns
    ):
        if isinstance(entry, str) and request.target is None:
            entry = {request.source: entry}
        if isinstance(entry, list):
            entry = json_files.numbered(entry)
        if not isinstance(entry, dict):
            raise UserError(f"{path}, {place}: expected a JSON object with named fields.")
        has_id = "id" in map(columns.folded, entry)
        yield place, entry if key is None or has_id else {**entry, "id": key}


def _parquet(path: str, request: Request) -> Records:
    pyarrow, parquet = (needed(name, path) for name in ("pyarrow", "pyarrow.parquet"))
    is_packed = path.lower().endswith(".gz")  # Parquet is read back to front, which gzip cannot do.
    with files.open_binary(path, files.WHOLE_FILE_LIMIT if is_packed else files.FILE_LIMIT) as file:
        try:
            table = parquet.ParquetFile(io.BytesIO(file.read()) if is_packed else file)
            names = table.schema_arrow.names
            wanted = {"id", *map(columns.folded, columns.wanted(request))}
            used = [name for name in names if columns.folded(name) in wanted]
            is_by_name = wanted - {"id"} <= set(map(columns.folded, used))
            if is_by_name:
                columns.require(request, names, path)
            batches = table.iter_batches(1024, columns=used if is_by_name else None)
            rows = (row for batch in batches for row in _with_times_as_text(batch).to_pylist())
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise UserError(
                f"{path} is not a whole Parquet file ({first_line(error)}). Save it again."
            ) from error


def _with_times_as_text(batch: Any) -> Any:
    """Python's own times have no nanoseconds."""
    for number, field in enumerate(batch.schema):
        if getattr(field.type, "unit", None) == "ns":
            texts = batch.column(number).cast("string")
            batch = batch.set_column(number, field.name, texts)
    return batch


READERS: dict[str, Callable[[str, Request], Records]] = {
    ".csv": tables.read,
    ".tsv": tables.read,
    ".json": _json,
    ".jsonl": lambda path, request: json_files.read_lines(path, request.encoding),
    ".ndjson": lambda path, request: json_files.read_lines(path, request.encoding),
    ".parquet": _parquet,
    ".xlsx": workbook.read,
    ".txt": plain_lines.read,
    "": plain_lines.read,  # such as /dev/stdin
}
