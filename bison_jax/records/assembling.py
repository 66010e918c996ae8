"""Assembles a record from the entries that a model wrote. Any entries give valid JSON.

The model's rules keep it from writing what does not fit. Where a user's limit cuts an output
short, an entry may be unusable all the same, and is then left out.

An export copies this module into its bison.py.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from bison_jax.records.schema import (
    ANY_KEY,
    CONSTANT,
    ITEM,
    KEY,
    LIST,
    NUMBER,
    OBJECT,
    PLAIN,
    Entry,
    Field,
    FieldPath,
    Schema,
    key_checksum,
)
from bison_jax.records.values import Number, json_text
from bison_jax.text.codes import token_of

# JSON allows no zeros before a number, so those of "007" are left out.
_JSON_NUMBER = re.compile(r"(-?)0*([0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)")


class _Node:
    """A node is one place in a record while that is being assembled."""

    def __init__(self) -> None:
        self.kind: str | None = None  # OBJECT or LIST, if it is one
        self.values: list[Any] = []  # if it is neither
        self.children: list[tuple[str | int, _Node]] = []  # each after its step
        self.name = ""  # of a key that is spelt


def entries_of(
    codes: Sequence[int], first_token: int, schema: Schema, decode: Callable[[list[int]], str]
) -> list[Entry]:
    """Splits an output at its fields' tokens, the first of which is `first_token`."""
    parts: list[tuple[Field, list[int]]] = []
    for code in codes:
        if token_of(code) >= first_token:
            parts.append((schema.fields[token_of(code) - first_token], []))
        elif parts:
            parts[-1][1].append(code)
    return [Entry(field, decode(text_codes)) for field, text_codes in parts]


def record_text(entries: Sequence[Entry], schema: Schema) -> str:
    """Returns the record as the training file would have it."""
    if entries and entries[0].field.kind == PLAIN:
        return entries[0].text
    root = _Node()
    for entry in entries:
        _add_entry(root, entry)
    if root.kind is None:
        root.kind = LIST if schema.is_list else OBJECT
    return json_text(_value_of(root, (), schema), schema.style)


def begins_member(field: Field) -> bool:
    """Tells whether each entry of a field begins a new member, and does not go into the last."""
    return field.kind == KEY or field.path[-1:] == (ITEM,)


def _add_entry(root: _Node, entry: Entry) -> None:
    field = entry.field
    node = root
    for depth, step in enumerate(field.path, 1):
        node.kind = node.kind or (LIST if step == ITEM else OBJECT)
        if (node.kind == LIST) != (step == ITEM):
            return
        earlier = [child for child_step, child in node.children if child_step == step]
        if earlier and not (depth == len(field.path) and begins_member(field)):
            node = earlier[-1]
        else:
            node.children.append((step, _Node()))
            _, node = node.children[-1]

    if field.kind == KEY:
        node.name = entry.text
    elif field.kind in (OBJECT, LIST):
        node.kind = node.kind or field.kind
    elif field.kind == CONSTANT:
        node.values.append(_constant_value(field.constant))
    elif field.kind != NUMBER:
        node.values.append(entry.text)
    elif number := _JSON_NUMBER.match(entry.text.replace(" ", "")):
        node.values.append(Number(number[1] + number[2]))


def _constant_value(text: str | None) -> Any:
    return json.loads(text or "null", parse_float=Number, parse_int=Number)


def _value_of(node: _Node, path: FieldPath, schema: Schema) -> Any:
    if node.kind is None:
        has_several = len(node.values) > 1 and schema.shape(path).repeats
        return node.values if has_several else node.values[0]
    children = [(step, child) for step, child in node.children if child.kind or child.values]
    if node.kind == LIST:
        return [_value_of(child, (*path, ITEM), schema) for _, child in children]

    keys = schema.shape(path).keys
    members: dict[str, Any] = {}
    for step, child in children:
        name = child.name if step == ANY_KEY else str(step)
        if step != ANY_KEY or _is_known_spelling(name, path, schema):
            members.setdefault(name, _value_of(child, (*path, step), schema))
    for key in keys:
        default = schema.shape((*path, key)).default
        if default is not None:
            members.setdefault(str(key), _constant_value(default))
    if not schema.has_key_order:
        return members
    ranks = {key: rank for rank, key in enumerate(keys)}
    in_order = sorted(members, key=lambda name: ranks.get(name, ranks.get(ANY_KEY, len(keys))))
    return {name: members[name] for name in in_order}


def _is_known_spelling(name: str, path: FieldPath, schema: Schema) -> bool:
    """Tells whether a spelt key is one that training showed, and has no token of its own."""
    checksums = schema.shape((*path, ANY_KEY)).checksums
    is_shown = checksums is None or key_checksum(name) in checksums
    return is_shown and name not in schema.shape(path).keys
