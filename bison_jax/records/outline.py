"""An outline is the JSON Schema that some records share: their keys, and the types of those."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from bison_jax.records.schema import ANY_KEY, CONSTANT, ITEM, LIST, NUMBER, OBJECT, TEXT, Schema
from bison_jax.records.values import Number, parse_record

Outline = dict[str, Any]

_MIN_OBJECTS_TO_REQUIRE_A_KEY = 50  # Fewer may all have it by chance.
_MAX_LISTED_VALUES = 40
_MIN_OCCURRENCES_PER_VALUE = 4  # on average, for a key's values to be listed
_VALUE_OF_A_KIND: dict[str, Any] = {TEXT: "text", NUMBER: Number("0"), OBJECT: {}, LIST: []}


def type_of(value: Any) -> str:
    """Returns JSON Schema's name for the type of a value."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, (Number, int, float)):
        return "number"
    if isinstance(value, str):
        return "string"
    return "array" if isinstance(value, list) else "object"


def outline_of(values: Sequence[Any], has_details: bool = True) -> Outline:
    """Returns an outline that all these values fit. The details are required keys and labels."""
    outline: Outline = {"type": list(dict.fromkeys(map(type_of, values)))}
    objects = [value for value in values if isinstance(value, dict)]
    key_counts = Counter(key for value in objects for key in value)
    if objects:
        outline["properties"] = {
            key: outline_of([value[key] for value in objects if key in value], has_details)
            for key in key_counts
        }
    if has_details and len(objects) >= _MIN_OBJECTS_TO_REQUIRE_A_KEY:
        outline["required"] = [key for key, count in key_counts.items() if count == len(objects)]

    members = [member for value in values if isinstance(value, list) for member in value]
    if members:
        outline["items"] = outline_of(members, has_details)

    texts = [value for value in values if type_of(value) == "string"]
    distinct = sorted(set(texts))
    max_distinct = min(len(texts) / _MIN_OCCURRENCES_PER_VALUE, _MAX_LISTED_VALUES)
    if has_details and 0 < len(distinct) <= max_distinct:
        outline["examples"] = distinct
    return outline


def outline_of_targets(targets: Sequence[str]) -> Outline | None:
    """Returns the outline of the targets, if they all are records."""
    records = [parse_record(target) for target in targets]
    if not records or None in records:
        return None
    return outline_of(records)


def outline_of_schema(schema: Schema) -> Outline | None:
    """Returns the outline of what a model of records can write, but for the keys that it spells."""
    if schema.writes_plain:
        return None
    values = []  # each with the path that it stands at
    for field in schema.fields:
        if field.kind == CONSTANT:
            values.append((field.path, parse_record(f"[{field.constant}]")[0]))
        elif field.kind in _VALUE_OF_A_KIND:
            values.append((field.path, _VALUE_OF_A_KIND[field.kind]))
    values += [(path, [value]) for path, value in values if schema.shape(path).repeats]
    for path, shape in schema.shapes.items():
        if shape.default is not None:
            values.append((path, parse_record(f"[{shape.default}]")[0]))

    records = []
    for path, value in values:
        if ANY_KEY not in path:
            for step in reversed(path):
                value = [value] if step == ITEM else {step: value}
            records.append(value)
    return outline_of(records, has_details=False) if records else None


def misfit(value: Any, outline: Outline, name: str = "the answer") -> str | None:
    """Says where a value first departs from the outline, or returns None if it fits."""
    if type_of(value) not in outline["type"]:
        return f"{name} must be of the type {' or '.join(outline['type'])}"
    parts = []
    if isinstance(value, list) and "items" in outline:
        parts = [(member, outline["items"], f"a member of {name}") for member in value]
    if isinstance(value, dict):
        for key in outline.get("required", ()):
            if key not in value:
                return f"{name} lacks the key {key!r}"
        for key, member in value.items():
            if key not in outline["properties"]:
                return f"{name} has the unknown key {key!r}"
            parts.append((member, outline["properties"][key], repr(key)))
    return next(filter(None, (misfit(*part) for part in parts)), None)
