"""Reads the files that `label` writes. They say what their columns are, whatever a model's were.

A teacher's file has the columns source, target and labelled_by. A sheet for a person has these:

    checked (put an x) | source | target, or a column for each field | doubtful | others

A field's column names its types, unless it holds only text: "amount (number or null)".
"""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from bison_jax.data import columns, sheets
from bison_jax.data.examples import ReadRequest, Record, Records
from bison_jax.errors import UserError
from bison_jax.records.outline import type_of
from bison_jax.records.values import json_text, parse_record

_log = logging.getLogger(__name__)

SOURCE = "source"
TARGET = "target"
LABELLED_BY = "labelled_by"
DOUBTFUL = "doubtful"
# A sheet has this column if the model's records have their keys in the order of the source.
KEY_ORDER = "order of keys"

# These are the words for JSON Schema's types in a header. A blank cell is null or the empty text.
EMPTY = "empty"
TYPE_WORDS = {
    "string": "text",
    "number": "number",
    "boolean": "boolean",
    "array": "list",
    "object": "object",
    "null": "null",
}
_TYPE_WORD = "|".join([*TYPE_WORDS.values(), EMPTY])
_TYPED_NAME = re.compile(rf"(.*) \(((?:{_TYPE_WORD})(?: or (?:{_TYPE_WORD}))*)\)", re.DOTALL)
_CHECK_MARKS = ("x", "yes", "y", "true", "1", "ok", "✓", "✔")
_NO_CHECK_MARKS = ("", "no", "n", "false", "0")
_ABSENT = object()


def column_name(key: str, type_words: Sequence[str]) -> str:
    """Returns the header of a field's column."""
    could_mislead = columns.normalize_name(key) in (SOURCE, TARGET, DOUBTFUL, KEY_ORDER)
    if list(type_words) == ["text"] and not could_mislead and not _TYPED_NAME.fullmatch(key):
        return key
    return f"{key} ({' or '.join(type_words)})"


def cell_text(value: Any, type_words: Collection[str]) -> str:
    """Returns a value as the cell that reads back as it."""
    is_text = type_of(value) == "string"
    if is_text and _value_of(value, type_words, place="") == value == value.strip():
        return value
    return "" if value is None else json_text(value)


def are_of_a_teacher(names: Collection[str], request: ReadRequest) -> bool:
    """Tells whether these are a teacher's columns, and not the ones that were asked for."""
    has_columns = {SOURCE, TARGET, LABELLED_BY} <= set(names)
    return has_columns and (columns.are_numbers(request) or bool(columns.missing(request, names)))


def as_plain_request(request: ReadRequest) -> ReadRequest:
    target = None if request.target is None else TARGET
    return replace(request, source=SOURCE, target=target, has_fields=False)


def checked_records(records: Records, name: str) -> Records:
    """Yields a source and a target for each row of a sheet that a person has checked."""
    checked_count = 0
    unchecked_count = 0
    for place, record in records:
        cells = {columns.normalize_name(column): str(text or "") for column, text in record.items()}
        if not _is_check_mark(cells.get(columns.CHECKED, ""), f"{name}, {place}"):
            unchecked_count += 1
            continue
        checked_count += 1
        source = sheets.without_guard(cells[SOURCE])
        target = _target_of(record, source, bool(cells.get(KEY_ORDER)), f"{name}, {place}")
        yield place, {SOURCE: source, TARGET: target}

    advice = f"Put an x under {columns.CHECKED!r} in each row whose answer you have read or mended."
    if not checked_count:
        raise UserError(f"No row of {name} is checked, so it has only a model's guesses. {advice}")
    if unchecked_count:
        _log.warning(f"Left out {unchecked_count} rows of {name} that are not checked. {advice}")


def _is_check_mark(text: str, place: str) -> bool:
    mark = text.strip().casefold()
    if mark not in (*_CHECK_MARKS, *_NO_CHECK_MARKS):
        raise UserError(f"{place}: {columns.CHECKED!r} is {text:.40}. Put an x there, or nothing.")
    return mark in _CHECK_MARKS


def _target_of(record: Record, source: str, follows_source: bool, place: str) -> str:
    """Returns the answer that stands between the columns `source` and `doubtful`."""
    names = [columns.normalize_name(column) for column in record]
    if DOUBTFUL not in names or names.index(DOUBTFUL) < names.index(SOURCE) + 2:
        raise UserError(
            f"{place}: the answer must stand between the columns {SOURCE!r} and {DOUBTFUL!r}. "
            "Put the columns back as they were."
        )
    span = slice(names.index(SOURCE) + 1, names.index(DOUBTFUL))
    cells = {
        column: sheets.without_guard(text or "") for column, text in list(record.items())[span]
    }
    if TARGET in names[span]:
        return list(cells.values())[names[span].index(TARGET)]

    fields = {}
    for column, text in cells.items():
        match = _TYPED_NAME.fullmatch(column)
        key, words = (match[1], match[2].split(" or ")) if match else (column, ["text"])
        value = _value_of(text.strip(), words, f"{place}, column {column!r}")
        if value is not _ABSENT:
            fields[key] = value
    if follows_source:
        fields = dict(sorted(fields.items(), key=lambda field: _place_in(source, field[1])))
    return json_text(fields)


def _value_of(text: str, type_words: Collection[str], place: str) -> Any:
    if not text:
        if "null" in type_words:
            return None
        return "" if EMPTY in type_words else _ABSENT
    as_json = text.lower() if text in ("TRUE", "FALSE") else text  # as a spreadsheet has them
    values = parse_record(f"[{as_json}]") or []
    if len(values) == 1 and TYPE_WORDS[type_of(values[0])] in type_words:
        # Quotes are part of a text, unless it could not be told from another type without them.
        is_plain_text = type_of(values[0]) == "string" and set(type_words) <= {"text", EMPTY}
        if not is_plain_text:
            return values[0]
    is_broken_json = ("list" in type_words or "object" in type_words) and text[0] in "[{"
    if place and (is_broken_json or "text" not in type_words):
        raise UserError(
            f"{place}: {text!r:.60} is no {' or '.join(type_words)} in JSON. Write a number as "
            '1249.5, and a list as ["a", "b"].'
        )
    return _ABSENT if is_broken_json else text


def _place_in(source: str, value: Any) -> int:
    """Returns where a value begins in the source. One that is not there comes first."""
    text = str(value[0] if isinstance(value, list) and value else value)
    as_words = re.search(rf"(?<!\w){re.escape(text)}(?!\w)", source)
    return as_words.start() if as_words else source.find(text)
