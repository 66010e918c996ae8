"""Picks the reader for a user's file. Each format is read as a stream of records."""

from collections.abc import Callable

from bison_jax.data import files, json_files, parquet, plain_lines, tables, workbook
from bison_jax.data.examples import ReadRequest, Records
from bison_jax.errors import UserError


def _read_json_lines(path: str, request: ReadRequest) -> Records:
    return json_files.read_lines(path, request.encoding)


READERS: dict[str, Callable[[str, ReadRequest], Records]] = {
    ".csv": tables.read,
    ".tsv": tables.read,
    ".json": json_files.read,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".parquet": parquet.read,
    ".xlsx": workbook.read,
    ".txt": plain_lines.read,
    "": plain_lines.read,  # such as /dev/stdin
}


def read(path: str, request: ReadRequest) -> Records:
    """Returns the records of a file, of parallel files, or of a folder of Parquet files."""
    if parts := parquet.parts_in_folder(path):
        return parquet.read_parts(parts, request)
    reader = READERS.get(files.extension(path))
    if reader is None or not files.is_file(path):
        parallel_paths = plain_lines.parallel_files(path, request)
        if parallel_paths:
            return plain_lines.read_parallel(parallel_paths, request)
    if reader is None:
        extensions = ", ".join(extension for extension in READERS if extension)
        raise UserError(
            f"Cannot read {path} as pairs. Save it as one of {extensions}. "
            "For parallel files, give their two extensions as the source and the target."
        )
    return reader(path, request)
