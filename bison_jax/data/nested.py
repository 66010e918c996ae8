"""Follows a path such as "translation.en" into a record, and gives the text that it leads to.

A step into a list is a position, which counts from 0. Any other step is taken in every member.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bison_jax.data import columns, files
from bison_jax.data.examples import Record
from bison_jax.errors import UserError

ABSENT = object()  # the value at a path that a record lacks, which differs from null

_MAX_DEPTH = 12
_POSITION = re.compile(r"-?[0-9]{1,6}")
# Label Studio keeps all fields of a form in one list, and names each by this key.
_MEMBER_NAME_KEY = "from_name"


def value_at(value: object, path: str, place: str, depth: int = _MAX_DEPTH) -> object:
    """Returns what stands at the path. From the members of a list, that is one flat list."""
    if depth == 0:
        return ABSENT
    if value is None:
        return []
    if isinstance(value, list):
        return _value_in_list(value, path, place, depth - 1)
    if not isinstance(value, dict):
        return ABSENT
    # A key may itself have dots, so the longest one that fits is taken.
    for key in sorted(value, key=len, reverse=True):
        steps = path.split(".", key.count(".") + 1)
        head = ".".join(steps[: key.count(".") + 1])
        if columns.normalize_name(head) == columns.normalize_name(key):
            if head == path:
                return value[key]
            return value_at(value[key], steps[-1], place, depth - 1)
    return ABSENT


def paths_to_texts(records: Iterable[Record]) -> list[str]:
    """Returns the paths that can serve as a column, those that lead to words first."""
    has_words: dict[str, bool] = {}
    for record in records:
        for key, value in record.items():
            for path, leaf in _leaves(value, key, _MAX_DEPTH - 1):
                has_words[path] = has_words.get(path, False) or isinstance(leaf, str)
    # A null may stand where other records have an object.
    parents = {path[:index] for path in has_words for index in _dot_offsets(path)}
    paths = [path for path in has_words if has_words[path] or path not in parents]
    return sorted(paths, key=lambda path: not has_words[path])


def plain_text(value: object, place: str) -> str:
    """Returns a value that is no list or object as text."""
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


def keys_and_values(members: object, place: str) -> str:
    """Returns an object as a source, such as "name: Aromi; food: Thai, Indian; place: (...)"."""

    def as_text(value: object, depth: int) -> str:
        if depth == 0:
            raise UserError(
                f"{place}: the source is nested more than {_MAX_DEPTH} deep. Flatten it."
            )
        if isinstance(value, Mapping):
            texts = {key: as_text(member, depth - 1) for key, member in value.items()}
            joined = "; ".join(f"{key}: {text}" for key, text in texts.items() if text)
            return f"({joined})" if joined and depth < _MAX_DEPTH else joined
        if isinstance(value, (list, tuple)):
            return ", ".join(filter(None, (as_text(member, depth - 1) for member in value)))
        return plain_text(value, place)

    return files.checked_text(as_text(members, _MAX_DEPTH), place)


def join_texts(texts: Iterable[str]) -> str:
    """Joins the texts that are not empty, with a space between them."""
    return " ".join(filter(None, texts))


def _value_in_list(members: list[Any], path: str, place: str, depth: int) -> object:
    step, _, rest = path.partition(".")
    if _POSITION.fullmatch(step):
        if not -len(members) <= int(step) < len(members):
            return []
        member = members[int(step)]
        return value_at(member, rest, place, depth) if rest else member

    named = [member for member in members if _member_name(member) == step]
    if named and rest:
        members = named
        path = rest
    values: list[object] = []
    names = set()
    for member in members:
        value = value_at(member, path, place, depth)
        if value is not ABSENT and value not in (None, []):
            values += value if isinstance(value, list) else [value]
            names.add(_member_name(member))
    names.discard("")
    if len(names) > 1:
        raise UserError(
            f"{place}: the fields {columns.list_for_message(sorted(names))} each have a {path!r}. "
            f"Put the name of one before that part of the path, as in {min(names)}.{path}."
        )
    return values


def _member_name(member: object) -> str:
    return str(member.get(_MEMBER_NAME_KEY) or "") if isinstance(member, dict) else ""


def _leaves(value: object, path: str, depth: int) -> Iterator[tuple[str, object]]:
    """Yields each plain value within this one, after its path."""
    if not isinstance(value, (list, dict)):
        yield path, value
    elif depth > 0 and isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}", depth - 1)
    elif depth > 0:
        has_several_names = len({_member_name(member) for member in value}) > 1
        for member in value:
            name = _member_name(member)
            member_path = f"{path}.{name}" if has_several_names and name else path
            yield from _leaves(member, member_path, depth - 1)


def _dot_offsets(path: str) -> list[int]:
    return [offset for offset, character in enumerate(path) if character == "."]
