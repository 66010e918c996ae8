"""A user's own pairs: from the records of any format to examples."""

import itertools
import json
import logging
from collections.abc import Iterator
from typing import Any

from bison_jax.data import columns, files, nested, readers
from bison_jax.data.examples import Example, Records, Request
from bison_jax.errors import UserError

_log = logging.getLogger(__name__)
_LOOK_AHEAD = 1000  # records whose keys count as the file's columns


def read(path: str, request: Request) -> Iterator[Example]:
    """Streams the rows. Cells are text as written: "NA" and "007" stay what they are."""
    return to_examples(readers.read(path, request), path, request)


def to_examples(records: Records, name: str, request: Request) -> Iterator[Example]:
    records = ((at, nested.with_paths(record)) for at, record in records)
    top = list(itertools.islice(records, _LOOK_AHEAD))
    if not top:
        return
    if columns.missing(request, _keys(top)):
        top = [(at, nested.with_chat(record, request)) for at, record in top]
        records = ((at, nested.with_chat(record, request)) for at, record in records)
    columns.require(request, _keys(top), name)
    wanted, several = columns.wanted(request, _keys(top)), 0
    count = columns.source_count(request, _keys(top))
    for at, record in itertools.chain(top, records):
        place = f"{name}, {at}"
        cells = {columns.folded(key): value for key, value in record.items()}
        if len(cells) < len(record) and not columns.missing(request, record):
            columns.require(request, record, place)
        for column in wanted:
            if columns.folded(column) not in cells:
                raise UserError(
                    f"{place}: no {column!r}. It has {columns.listed(record)}. Mend that key, or "
                    "if the cell is meant to be empty, add it with the value null."
                )
        texts = [_texts(cells.get(columns.folded(column)), column, place) for column in wanted]
        source = files.checked_text(_joined(list(map(_joined, texts[:count]))), place)
        row_id = _row_id(cells.get("id"), place)
        if request.target is None:
            yield Example(source, None, row_id)
        else:
            if len(targets := list(itertools.chain(*texts[count:]))) > 1:
                several += 1
            yield from (Example(source, target, row_id) for target in targets or [""])
    if several:
        _log.info("%d rows of %s have several targets, each a whole answer.", several, name)


def _keys(records: list[tuple[str, dict[str, Any]]]) -> list[str]:
    return list({columns.folded(key): key for _, record in records for key in record}.values())


def _joined(texts: list[str]) -> str:
    return " ".join(filter(None, texts))


def _texts(value: object, column: str, place: str) -> list[str]:
    """One for each member of a list."""
    if not isinstance(value, list):
        return [_text(value, column, place)]
    members = (x if isinstance(x, list) else [x] for x in map(nested.content, value))
    return [_joined([_text(nested.content(x), column, place) for x in parts]) for parts in members]


def _text(value: object, column: str, place: str) -> str:
    if isinstance(value, (list, dict)):
        paths = (f"{column}.{key}" for key in value) if isinstance(value, dict) else ()
        raise UserError(
            f"{place}: {column!r} must be text, a list of texts, or a field inside an object. "
            f"Its fields: {columns.listed(paths)}."
        )
    if value is None or value != value:  # NaN is how pandas spells an empty cell.
        return ""
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    return files.checked_text(json.dumps(value) if isinstance(value, bool) else str(value), place)


def _row_id(value: object, place: str) -> object:
    """Something that JSON can hold."""
    if not isinstance(value, (int, list, dict)):
        return _text(value, "id", place) or None
    text = files.checked_text(json.dumps(value, ensure_ascii=False, default=str), place)
    return json.loads(text, parse_constant=lambda constant: None)
