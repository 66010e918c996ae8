"""A user's own pairs, from CSV, TSV or JSON Lines."""

import csv
import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from bison_jax.data import files
from bison_jax.data.examples import Example, Request
from bison_jax.errors import UserError

_log = logging.getLogger(__name__)
_FIELD_LIMIT = 10_000_000  # characters; the csv module's own limit is below a long document

EXTENSIONS = (".csv", ".tsv", ".jsonl", ".ndjson")

Records = Iterator[tuple[int, dict[str, Any]]]  # with the line that each starts on


def read(path: str, request: Request) -> Iterator[Example]:
    """Streams the rows. Cells are text as written: "NA" and "007" stay what they are."""
    extension = Path(path).suffix.lower()
    if extension not in EXTENSIONS:
        raise UserError(f"Cannot read {path} as pairs. Give a .csv, .tsv or .jsonl file.")
    delimiter = {".csv": ",", ".tsv": "\t"}.get(extension)
    records = _table(path, delimiter) if delimiter else files.json_lines(path)
    for line, record in records:
        place = f"{path}, line {line}"
        source = _cell(record, request.source, "source", place)
        target = None if request.target is None else _cell(record, request.target, "target", place)
        row_id = record.get("id")
        yield Example(source, target, None if row_id == "" else row_id)


def _table(path: str, delimiter: str) -> Records:
    header: list[str] = []
    empty_rows = 0
    for line, cells in _rows(path, delimiter):
        if not any(cell.strip() for cell in cells):
            empty_rows += 1
        elif not header:
            header = [name.strip() for name in cells]
            if repeated := [name for name in header if name and header.count(name) > 1]:
                raise UserError(
                    f"{path}, line {line}: two columns are named {repeated[0]!r}. Rename one."
                )
        elif [cell.strip() for cell in cells] == header:
            raise UserError(f"{path}, line {line}: the header is repeated. Remove that line.")
        elif len(cells) < len(header) or any(cells[len(header) :]):
            raise UserError(
                f"{path}, line {line}: {len(cells)} cells, but the header has {len(header)} "
                f"({_listed(header)}). The first line must name the columns, cells are separated "
                f"by {delimiter!r}, and a cell that holds one needs double quotes."
            )
        else:
            yield line, dict(zip(header, cells, strict=False))
    if empty_rows:
        _log.info("Skipped %d empty rows of %s.", empty_rows, path)


def _rows(path: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), _FIELD_LIMIT))
    with files.open_text(path) as text:
        reader = csv.reader(text, delimiter=delimiter, strict=True)
        line = 1
        try:
            for cells in reader:
                # Many TSV files know no quoting; there, a stray " would swallow whole rows.
                if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                    raise csv.Error("a quoted cell runs on over tabs and lines")
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{path}, line {line}: {error}. Cells are separated by {delimiter!r}; one that "
                'starts with " must end with ", and any " inside it is doubled.'
            ) from error


def _cell(record: dict[str, Any], column: str, role: str, place: str) -> str:
    if column not in record:
        raise UserError(
            f"{place}: no column {column!r}. Found: {_listed(record)}. Name the {role} column "
            f"with --{role}, or with data.{role} in training."
        )
    value = record[column]
    if isinstance(value, (list, dict)):
        raise UserError(f"{place}: {column!r} holds a list or an object. It must be text.")
    if value is None:
        return ""
    return files.checked_text(value, place) if isinstance(value, str) else json.dumps(value)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names)
