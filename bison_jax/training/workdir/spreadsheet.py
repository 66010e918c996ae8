"""A workbook of sources, references and outputs, for a person to judge the model by."""

import io
from collections.abc import Sequence
from typing import Any

import xlsxwriter
from etils import epath

from bison_jax.data import json_files
from bison_jax.runtime import storage

FILE = "outputs.xlsx"
_MOST_ROWS, _MOST_CHARACTERS = 100_000, 32_000  # A cell holds 32,767.


def write(workdir: epath.Path, splits: Sequence[str]) -> None:
    """A sheet for each split. Unlike a CSV file's, its cells never turn into formulas or dates."""
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True}) as book:
        text = book.add_format({"num_format": "@", "text_wrap": True, "valign": "top"})
        for split in splits:
            sheet = book.add_worksheet(split)
            sheet.set_column(0, 2, 60, text)
            sheet.freeze_panes(1, 0)
            sheet.write_row(0, 0, ("source", "references", "output"), book.add_format({"bold": 1}))
            records = json_files.read_lines(str(workdir / f"{split}_predictions.jsonl"))
            for row, (_, record) in zip(range(1, _MOST_ROWS + 1), records, strict=False):
                for column, cell in enumerate(_cells(record)):
                    sheet.write_string(row, column, cell, text)
    with storage.replacing(workdir / FILE) as partial:
        partial.write_bytes(content.getvalue())


def _cells(record: dict[str, Any]) -> list[str]:
    cells = (record["source"], "\n".join(record["references"]), record["output"])
    return [cell[:_MOST_CHARACTERS] + " […]" * (len(cell) > _MOST_CHARACTERS) for cell in cells]
