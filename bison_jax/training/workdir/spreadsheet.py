"""Writes a workbook of sources, references and outputs, for a person to judge the model by."""

from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from bison_jax.data import json_files, sheets
from bison_jax.formats import predictions_file
from bison_jax.runtime import storage
from bison_jax.runtime.imports import import_optional

FILE = "outputs.xlsx"
_COLUMNS = ("source", "references", "output", "error")  # Only a failed output has an error.


def is_possible() -> bool:
    """Tells whether the library that writes workbooks is installed."""
    return bool(import_optional("openpyxl", FILE))


def write(workdir: epath.Path, splits: Sequence[str]) -> None:
    """Writes a sheet for each split from its predictions in the workdir, if that is possible."""
    if not is_possible():
        return
    rows_by_split = {split: _read_rows(workdir, split) for split in splits}
    with storage.replacing(workdir / FILE) as partial:
        partial.write_bytes(sheets.to_xlsx(rows_by_split))


def _read_rows(workdir: epath.Path, split: str) -> Iterator[dict[str, Any]]:
    for _, record in json_files.read_lines(str(workdir / predictions_file(split))):
        yield {column: record[column] for column in _COLUMNS if column in record}
