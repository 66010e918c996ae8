"""A workbook of sources, references and outputs, for a person to judge the model by."""

from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from bison_jax.data import json_files, sheets
from bison_jax.formats import predictions_file
from bison_jax.runtime import storage
from bison_jax.runtime.imports import optional

FILE = "outputs.xlsx"


def is_possible() -> bool:
    return bool(optional("openpyxl", FILE))


def write(workdir: epath.Path, splits: Sequence[str]) -> None:
    def rows(split: str) -> Iterator[dict[str, Any]]:
        for _, record in json_files.read_lines(str(workdir / predictions_file(split))):
            yield {name: record[name] for name in ("source", "references", "output")}

    if is_possible():
        with storage.replacing(workdir / FILE) as partial:
            partial.write_bytes(sheets.workbook({split: rows(split) for split in splits}))
