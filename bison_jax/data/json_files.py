"""Reads JSON and JSON Lines, with errors that name the file and the line."""

import collections
import json
from collections.abc import Iterable, Iterator
from typing import Any

from bison_jax.data import chats, columns, files
from bison_jax.data.examples import ReadRequest, Record, Records
from bison_jax.errors import UserError
from bison_jax.records.values import Number

_MAX_LISTED_KEYS = 10
_MAX_QUOTED_LENGTH = 60  # characters of a wrong value, in an error


def _dict_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a repeated key. Left alone, json would keep its last value and drop the others."""
    record = dict(pairs)
    if len(record) < len(pairs):
        key_counts = collections.Counter(key for key, _ in pairs)
        key, _ = key_counts.most_common(1)[0]
        raise ValueError(f"the key {key!r} stands twice in one object")
    return record


_DECODER = json.JSONDecoder(
    object_pairs_hook=_dict_with_unique_keys,
    parse_float=Number,
    parse_constant=lambda constant: None,
)


def parse(text: str, name: str, first_line: int = 1) -> Any:
    """Returns the value of a JSON text that starts on `first_line` of the file `name`.

    A fraction stays text as written, so that 1.50 keeps its zero. NaN counts as null.
    """
    files.check_entry_count(text.count("{") + text.count("["), "objects and lists", name)
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{name}, line {first_line + error.lineno - 1}: not valid JSON "
            f"({error.msg}, column {error.colno}). Mend that line."
        ) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name}, from line {first_line}: {error}. Mend the file.") from error


def is_object(line: str) -> bool:
    """Returns whether the line is one whole JSON object."""
    return isinstance(_value_or_none(line), dict)


def _value_or_none(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def read(path: str, request: ReadRequest) -> Records:
    """Yields the records of a .json file. An entry's key becomes its id, unless it has one."""
    text = files.read_text(path, request.encoding)
    for place, entry, key in entries(text, path, request):
        if isinstance(entry, (dict, list)):
            record = _as_record(entry)
        elif isinstance(entry, str) and request.target is None:
            record = {request.source: entry}
        else:
            raise UserError(f"{path}, {place}: expected a JSON object with named fields.")
        if key is not None and "id" not in map(columns.normalize_name, record):
            record = {**record, "id": key}
        yield place, record


def read_lines(path: str, encoding: str | None = None) -> Records:
    """Yields the records of a file of JSON Lines."""
    with files.open_text(path, encoding) as stream:
        yield from parse_lines(files.read_lines(stream, path), path)


def parse_lines(lines: Iterable[str], name: str) -> Records:
    """Yields the JSON object, or the chat, on each line that is not blank."""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        record = parse(line.rstrip(), name, number)
        if not (isinstance(record, dict) or chats.is_chat(record)):
            raise UserError(f"{name}, line {number}: each line must hold one JSON object.")
        yield f"line {number}", _as_record(record)


def _as_record(entry: dict[str, Any] | list[Any]) -> Record:
    """Names what a list holds: it is a chat, or else its members are columns with numbers."""
    if isinstance(entry, dict):
        return entry
    if chats.is_chat(entry):
        return {"messages": entry}
    return {str(number): cell for number, cell in enumerate(entry, 1)}


def entries(
    text: str, name: str, request: ReadRequest | None = None
) -> Iterator[tuple[str, Any, str | None]]:
    """Yields the place, value and key of each entry of a list, an object by id, or JSON Lines.

    Only an object's entries have keys. An object is taken for a table by columns if it has the
    columns that `request` names, or if its shape says so.
    """
    first_line, _, other_lines = text.lstrip().partition("\n")
    if other_lines.strip() and isinstance(_value_or_none(first_line), (dict, list)):
        for place, record in parse_lines(text.split("\n"), name):
            yield place, record, None
        return

    content = parse(text, name)
    if isinstance(content, dict) and content:
        rows = _table_rows(content, name, _keys_are_columns(content, request))
        if rows is not None:
            content = rows

    if isinstance(content, list):
        for number, entry in enumerate(content, 1):
            yield f"entry {number}", entry, None
    elif isinstance(content, dict) and _are_all(content.values(), dict):
        for key, entry in content.items():
            yield f"entry {key!r}", entry, key
    else:
        message = f"{name} must hold a JSON list, or an object of objects by id."
        if isinstance(content, dict):
            message += f" Its keys: {', '.join(list(content)[:_MAX_LISTED_KEYS])}."
        raise UserError(message)


def text_field(record: object, key: str, place: str) -> str:
    """Returns the string under `key` in a JSON object, and refuses anything else."""
    if not isinstance(record, dict):
        raise UserError(f"{place}: expected a JSON object with the key {key!r}.")
    if key not in record:
        raise UserError(f"{place}: no key {key!r}. It has: {', '.join(record) or 'none'}.")
    value = record[key]
    if not isinstance(value, str):
        quoted = json.dumps(value)[:_MAX_QUOTED_LENGTH]
        raise UserError(f"{place}: {key!r} must be text, not {quoted}.")
    return files.checked_text(value, place)


def _keys_are_columns(content: dict[str, Any], request: ReadRequest | None) -> bool:
    """Returns whether the request gives columns by name, and the object has a key for each."""
    if request is None or columns.are_numbers(request):
        return False
    return not columns.missing(request, list(content))


def _table_rows(content: dict[str, Any], name: str, keys_are_columns: bool) -> list[Any] | None:
    """Returns the rows of a table in any of the layouts that pandas and others save, or None."""
    values = list(content.values())
    lists = [value for value in values if isinstance(value, list)]

    # {"columns": ["source", "target"], "data": [["a", "b"], ...]}
    if isinstance(content.get("columns"), list) and isinstance(content.get("data"), list):
        names = [str(column) for column in content["columns"]]
        return _name_cells(names, content["data"], name)

    # {"source": ["a", ...], "target": ["b", ...]}
    if len(lists) == len(values) and (keys_are_columns or len(lists) > 1):
        if not keys_are_columns and all(_are_all(cells, dict) for cells in lists):
            return None  # These are several tables, such as a train set and a test set.
        return _name_cells(list(content), zip(*lists, strict=True), name)

    # {"source": {"0": "a", ...}, "target": {"0": "b", ...}}
    if _are_all(values, dict) and (keys_are_columns or _is_keyed_by_row_number(values[0])):
        return _rows_of_keyed_columns(content)

    # {"data": [...]}, with or without a "schema" beside it
    is_wrapper = len(values) == 1 or "schema" in content
    if is_wrapper and len(lists) == 1:
        return lists[0]
    return None


def _name_cells(names: list[str], rows: Iterable[Any], file_name: str) -> list[Record]:
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise UserError(f"{file_name}: two columns are named {name!r}. Rename one.")
    try:
        return [dict(zip(names, row, strict=True)) for row in rows]
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{file_name}: its rows or columns differ in length. Mend the file."
        ) from error


def _rows_of_keyed_columns(table: dict[str, dict[str, Any]]) -> list[Record]:
    """Returns a record for each key that any column has. A column that lacks the key gives None."""
    row_keys = dict.fromkeys(key for cells in table.values() for key in cells)
    rows = []
    for key in row_keys:
        rows.append({column: cells.get(key) for column, cells in table.items()})
    return rows


def _is_keyed_by_row_number(cells: dict[str, Any]) -> bool:
    return bool(cells) and all(key.isdecimal() for key in cells)


def _are_all(values: Iterable[object], kind: type) -> bool:
    return all(isinstance(value, kind) for value in values)
