"""JSON and JSON Lines, with errors that name the file and the line."""

import collections
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from bison_jax.data import files
from bison_jax.data.examples import Records
from bison_jax.errors import UserError


def parse(text: str, name: str, first_line: int = 1) -> Any:
    """A fraction stays text as written, so that 1.50 keeps its zero. NaN counts as null."""
    files.check_entries(text.count("{") + text.count("["), "objects and lists", name)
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
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def read_lines(path: str, encoding: str | None = None) -> Records:
    with files.open_text(path, encoding) as text:
        yield from parse_lines(files.lines(text, path), path)


def parse_lines(lines: Iterable[str], name: str) -> Records:
    for number, line in enumerate(lines, 1):
        if line.strip():
            record = parse(line.rstrip(), name, number)
            if not isinstance(record, dict):
                raise UserError(f"{name}, line {number}: each line must hold one JSON object.")
            yield f"line {number}", record


def entries(
    text: str, name: str, are_columns: Callable[[list[str]], bool] = lambda keys: False
) -> Iterator[tuple[str, Any, str | None]]:
    """The place, value and key of each entry of a list, an object keyed by id, or JSON Lines."""
    first, _, rest = text.lstrip().partition("\n")
    if rest.strip() and is_object(first):
        yield from ((place, entry, None) for place, entry in parse_lines(text.split("\n"), name))
        return
    content = parse(text, name)
    if isinstance(content, dict) and content:
        content = _as_rows(content, name, are_columns(list(content)))
    if isinstance(content, list):
        yield from ((f"entry {number}", entry, None) for number, entry in enumerate(content, 1))
    elif isinstance(content, dict) and all(isinstance(x, dict) for x in content.values()):
        yield from ((f"entry {key!r}", entry, key) for key, entry in content.items())
    else:
        found = f" Its keys: {', '.join(list(content)[:10])}." if isinstance(content, dict) else ""
        raise UserError(f"{name} must hold a JSON list, or an object of objects by id.{found}")


def _as_rows(content: dict[str, Any], name: str, has_columns: bool) -> object:
    """A list, for each of the ways in which pandas and others save a table."""
    values = list(content.values())
    lists, objects = ([x for x in values if isinstance(x, kind)] for kind in (list, dict))
    try:
        if isinstance(content.get("columns"), list) and isinstance(content.get("data"), list):
            names = list(map(str, content["columns"]))
            return [_object(list(zip(names, row, strict=True))) for row in content["data"]]
        if lists == values and (has_columns or len(lists) > 1):
            if not has_columns and all(isinstance(x, dict) for each in lists for x in each):
                return content  # such as a train and a test set
            return [dict(zip(content, row, strict=True)) for row in zip(*lists, strict=True)]
    except (TypeError, ValueError) as error:
        raise UserError(f"{name}: its rows or columns differ in length. Mend the file.") from error
    if objects == values and (has_columns or all(map(str.isdecimal, objects[0] or "-"))):
        keys = {key: None for column in objects for key in column}
        return [{column: cells.get(key) for column, cells in content.items()} for key in keys]
    is_wrapped = len(values) == 1 or "schema" in content  # as in {"data": [...]}
    return lists[0] if is_wrapped and len(lists) == 1 else content


def numbered(cells: list[Any]) -> dict[str, Any]:
    return {str(number): cell for number, cell in enumerate(cells, 1)}


def text_field(record: object, key: str, place: str) -> str:
    """The string under `key` in a JSON object."""
    if not isinstance(record, dict):
        raise UserError(f"{place}: expected a JSON object with the key {key!r}.")
    if key not in record:
        raise UserError(f"{place}: no key {key!r}. It has: {', '.join(record) or 'none'}.")
    if not isinstance(record[key], str):
        raise UserError(f"{place}: {key!r} must be text, not {json.dumps(record[key])[:60]}.")
    return files.checked_text(record[key], place)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Left alone, json keeps the last of two equal keys and drops the other in silence."""
    record = dict(pairs)
    if len(record) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} stands twice in one object")
    return record


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=str, parse_constant=lambda constant: None
)
