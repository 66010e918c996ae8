"""Reads a Parquet file, or a folder of them."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bison_jax.data import columns, files, side_columns
from bison_jax.data.examples import ReadRequest, Record, Records
from bison_jax.errors import UserError, first_line
from bison_jax.runtime.imports import import_required

_ROWS_PER_BATCH = 1024


def parts_in_folder(path: str) -> list[Path]:
    """Returns the Parquet files in a folder, which is how Spark saves a table. A file has none."""
    return sorted(Path(path).expanduser().glob("[!._]*.parquet"))


def read_parts(parts: list[Path], request: ReadRequest) -> Records:
    for part in parts:
        for place, record in read(str(part), request):
            yield f"{part.name}, {place}", record


def read(path: str, request: ReadRequest) -> Records:
    pyarrow = import_required("pyarrow", path)
    pyarrow_parquet = import_required("pyarrow.parquet", path)
    # Parquet is read back to front, which gzip cannot do, so a gzipped file is held in memory.
    is_gzipped = path.lower().endswith(".gz")
    limit = files.WHOLE_FILE_LIMIT if is_gzipped else files.FILE_LIMIT
    with files.open_binary(path, limit) as file:
        try:
            table = pyarrow_parquet.ParquetFile(io.BytesIO(file.read()) if is_gzipped else file)
            names = _columns_to_load(table.schema_arrow.names, request, path)
            for number, record in enumerate(_load_rows(table, names), 1):
                yield f"row {number}", record
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise UserError(
                f"{path} is not a whole Parquet file ({first_line(error)}). Save it again."
            ) from error


def _columns_to_load(available: list[str], request: ReadRequest, path: str) -> list[str] | None:
    """Returns the requested columns and those that bear on them, or None if all must be loaded.

    All are needed where the request does not name them plainly: it may give numbers or inner
    fields, or the file may hold chats.
    """
    requested = {columns.normalize_name(name) for name in columns.requested_names(request)} - {"id"}
    if request.keeps_cells or not requested.issubset(map(columns.normalize_name, available)):
        return None
    columns.require(request, available, path)
    return [
        name
        for name in available
        if columns.normalize_name(name) in requested or side_columns.is_read(name)
    ]


def _load_rows(table: Any, names: list[str] | None) -> Iterator[Record]:
    for batch in table.iter_batches(_ROWS_PER_BATCH, columns=names):
        yield from _nanosecond_times_as_text(batch).to_pylist()


def _nanosecond_times_as_text(batch: Any) -> Any:
    """Casts the columns of times in nanoseconds to text, since Python's times cannot hold them."""
    for index, field in enumerate(batch.schema):
        if getattr(field.type, "unit", None) == "ns":
            texts = batch.column(index).cast("string")
            batch = batch.set_column(index, field.name, texts)
    return batch
