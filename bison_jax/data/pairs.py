"""Turns the records of a user's file, in any format, into examples."""

import itertools
import json
import logging
from collections.abc import Iterator

from bison_jax.data import columns, files, nested, readers
from bison_jax.data.examples import Example, ReadRequest, Record, Records
from bison_jax.errors import UserError

_log = logging.getLogger(__name__)

_RECORDS_THAT_NAME_COLUMNS = 1000  # The keys of these first records count as the file's columns.


def read(path: str, request: ReadRequest) -> Iterator[Example]:
    """Streams a file's examples. Cells are text as written: "NA" and "007" stay what they are."""
    return to_examples(readers.read(path, request), path, request)


def to_examples(records: Records, name: str, request: ReadRequest) -> Iterator[Example]:
    """Yields an example for each record, or one for each target where a record has several.

    `name` is what errors call the file.
    """
    # 1. Find the requested columns among the keys of the first records, or else in their chats.
    records = ((place, nested.add_inner_fields(record)) for place, record in records)
    head = list(itertools.islice(records, _RECORDS_THAT_NAME_COLUMNS))
    if not head:
        return
    if columns.missing(request, _column_names(head)):
        head = [(place, nested.add_chat_columns(record, request)) for place, record in head]
        records = ((place, nested.add_chat_columns(record, request)) for place, record in records)
    available = _column_names(head)
    columns.require(request, available, name)
    requested = columns.requested_names(request, available)
    source_count = columns.source_count(request, available)
    source_columns = requested[:source_count]
    target_columns = requested[source_count:]

    # 2. Make examples from those columns of each record.
    rows_with_several_targets = 0
    for place_in_file, record in itertools.chain(head, records):
        place = f"{name}, {place_in_file}"
        cells = _checked_cells(record, requested, request, place)
        source_parts = _texts_in_columns(cells, source_columns, place)
        targets = _texts_in_columns(cells, target_columns, place)
        source = files.checked_text(_join_texts(source_parts), place)
        row_id = _row_id(cells.get("id"), place)
        if request.target is None:
            yield Example(source, None, row_id)
            continue
        if len(targets) > 1:
            rows_with_several_targets += 1
        for target in targets or [""]:
            yield Example(source, target, row_id)

    if rows_with_several_targets:
        _log.info(
            "%d rows of %s have several targets, each a whole answer.",
            rows_with_several_targets,
            name,
        )


def _column_names(records: list[tuple[str, Record]]) -> list[str]:
    """Returns the keys of all the records, with one spelling for each."""
    spellings = {}
    for _, record in records:
        for key in record:
            spellings[columns.normalize_name(key)] = key
    return list(spellings.values())


def _checked_cells(
    record: Record, requested: list[str], request: ReadRequest, place: str
) -> Record:
    """Returns the record by normalised names, once it is sure to have each requested one once."""
    cells = {columns.normalize_name(key): value for key, value in record.items()}
    has_equal_names = len(cells) < len(record)
    if has_equal_names and not columns.missing(request, record):
        columns.require(request, record, place)  # It refuses them if they are among those needed.
    for column in requested:
        if columns.normalize_name(column) not in cells:
            raise UserError(
                f"{place}: no {column!r}. It has {columns.list_for_message(record)}. Mend that "
                "key, or if the cell is meant to be empty, add it with the value null."
            )
    return cells


def _texts_in_columns(cells: Record, names: list[str], place: str) -> list[str]:
    """Returns a text for each of these columns, or one for each member where a cell is a list."""
    texts: list[str] = []
    for column in names:
        value = cells[columns.normalize_name(column)]
        if isinstance(value, list):
            texts.extend(_member_text(member, column, place) for member in value)
        else:
            texts.append(_scalar_text(value, column, place))
    return texts


def _member_text(member: object, column: str, place: str) -> str:
    """Returns the text of a list's member: a plain value, a chat's turn, or a list of parts."""
    content = nested.turn_content(member)
    parts = content if isinstance(content, list) else [content]
    return _join_texts([_scalar_text(nested.turn_content(part), column, place) for part in parts])


def _scalar_text(value: object, column: str, place: str) -> str:
    """Returns a plain value as text, and refuses a list or an object."""
    if isinstance(value, (list, dict)):
        paths = [f"{column}.{key}" for key in value] if isinstance(value, dict) else []
        raise UserError(
            f"{place}: {column!r} must be text, a list of texts, or a field inside an object. "
            f"Its fields: {columns.list_for_message(paths)}."
        )
    # Only NaN differs from itself, and it is how pandas spells an empty cell.
    if value is None or value != value:
        return ""
    if isinstance(value, bytes):
        text = value.decode(errors="surrogateescape")
    elif isinstance(value, bool):
        text = json.dumps(value)
    else:
        text = str(value)
    return files.checked_text(text, place)


def _join_texts(texts: list[str]) -> str:
    """Joins the texts that are not empty, with a space between them."""
    return " ".join(filter(None, texts))


def _row_id(value: object, place: str) -> object:
    """Returns a row's id as a value that JSON can hold, or None if the cell is empty."""
    if not isinstance(value, (int, list, dict)):
        return _scalar_text(value, "id", place) or None
    text = files.checked_text(json.dumps(value, ensure_ascii=False, default=str), place)
    return json.loads(text, parse_constant=lambda constant: None)
