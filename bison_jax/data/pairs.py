"""A user's own pairs: from the records of any format to examples."""

import collections
import itertools
import json
import logging
from collections.abc import Iterator

from bison_jax.data import columns, files, formats
from bison_jax.data.examples import Example, Records, Request
from bison_jax.errors import UserError

_log = logging.getLogger(__name__)
_LOOK_AHEAD = 1000  # records whose keys count as the file's columns


def read(path: str, request: Request) -> Iterator[Example]:
    """Streams the rows. Cells are text as written: "NA" and "007" stay what they are."""
    return to_examples(formats.read(path, request), path, request)


def to_examples(records: Records, name: str, request: Request) -> Iterator[Example]:
    top = list(itertools.islice(records, _LOOK_AHEAD))
    if not top:
        return
    found = {columns.folded(key): key for _, record in top for key in record}.values()
    columns.require(request, found, name)
    sources = columns.of_source(request, found)
    wanted = sources if request.target is None else [*sources, request.target]
    absent: collections.Counter[str] = collections.Counter()
    for at, record in itertools.chain(top, records):
        place = f"{name}, {at}"
        cells = {columns.folded(key): value for key, value in record.items()}
        if len(cells) < len(record) and not columns.missing(request, record):
            columns.require(request, record, place)
        absent.update(column for column in wanted if columns.folded(column) not in cells)
        texts = [_text(cells.get(columns.folded(column)), column, place) for column in wanted]
        yield Example(
            source=" ".join(filter(None, texts[: len(sources)])),
            target=None if request.target is None else texts[-1],
            id=_row_id(cells.get("id"), place),
        )
    for column, count in absent.items():
        _log.warning("%d rows of %s have no %r, which counts as empty.", count, name, column)


def _text(value: object, column: str, place: str) -> str:
    if isinstance(value, (list, dict)):
        raise UserError(f"{place}: {column!r} holds a list or an object. It must be text.")
    if value is None or value != value:  # NaN is how pandas spells an empty cell.
        return ""
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    return files.checked_text(json.dumps(value) if isinstance(value, bool) else str(value), place)


def _row_id(value: object, place: str) -> object:
    """Something that JSON can hold."""
    return value if isinstance(value, (int, list, dict)) else _text(value, "id", place) or None
