"""Takes a record apart into entries, and puts those in the order in which a model writes them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from bison_jax.records.schema import (
    ANY_KEY,
    CONSTANT,
    ITEM,
    KEY,
    LIST,
    NUMBER,
    OBJECT,
    TEXT,
    Entry,
    Field,
    FieldPath,
    Schema,
)
from bison_jax.records.values import Number, json_text

# A place sorts the entries of a record. The places of copied values are positions in the source.
FIRST = -1
LAST = 10**9


class Member(NamedTuple):
    """A member of a list, or one with a spelt key, has entries that must stay together."""

    opener: Entry
    parts: list["Part"]


Part = Entry | Member


def take_apart(record: Any, schema: Schema, is_label: Callable[[Field], bool]) -> list[Part]:
    """Returns a record's parts in its own order. `is_label` says which constants have tokens."""

    def parts_of(value: Any, path: FieldPath) -> list[Part]:
        if not isinstance(value, (dict, list)):
            return [_scalar_entry(value, path, is_label)]
        if schema.shape(path).repeats and is_several_scalars(value):
            return [_scalar_entry(member, path, is_label) for member in value]

        inner: list[Part] = []
        if isinstance(value, list):
            for member in value:
                inner += parts_of(member, (*path, ITEM))
        else:
            for key, member in value.items():
                inner += parts_of_key(key, member, path)

        opener = Entry(Field(path, LIST if isinstance(value, list) else OBJECT))
        if path[-1:] == (ITEM,):
            return [Member(opener, inner)]
        goes_without_saying = not path and isinstance(value, list) == schema.is_list
        return inner if inner or goes_without_saying else [opener]

    def parts_of_key(key: str, value: Any, path: FieldPath) -> list[Part]:
        if key not in schema.shape(path).keys:
            name = Entry(Field((*path, ANY_KEY), KEY), key)
            return [Member(name, parts_of(value, name.field.path))]
        default = schema.shape((*path, key)).default
        if default is not None and json_text(value) == default:
            return []
        return parts_of(value, (*path, key))

    return parts_of(record, ())


def is_several_scalars(value: Any) -> bool:
    if not isinstance(value, list) or len(value) < 2:
        return False
    return not any(isinstance(member, (dict, list)) for member in value)


def entries_in(parts: Sequence[Part]) -> Iterator[Entry]:
    for part in parts:
        if isinstance(part, Member):
            yield part.opener
            yield from entries_in(part.parts)
        else:
            yield part


def in_order(parts: Sequence[Part], places: Iterator[int]) -> list[Entry]:
    """Sorts the entries by their places, which come in the order of `entries_in`.

    A member stays together, and the members of one list keep their order.
    """
    _, entries = _sorted_entries(parts, places, is_in_member=False)
    return entries


def _sorted_entries(
    parts: Sequence[Part], places: Iterator[int], is_in_member: bool
) -> tuple[int, list[Entry]]:
    """Returns the earliest place of the parts, and their entries."""
    placed = []
    latest_places: dict[FieldPath, int] = {}
    for part in parts:
        place = next(places)
        if isinstance(part, Member):
            inner_place, inner = _sorted_entries(part.parts, places, is_in_member=True)
            place = inner_place if place in (FIRST, LAST) else min(place, inner_place)
            entries = [part.opener, *inner]
        else:
            entries = [part]
        # A label of the record comes first, as it tells which fields to expect. One of a member
        # comes last, as it is easier to give once the member's text has been found.
        if place == FIRST and is_in_member:
            place = LAST
        path = entries[0].field.path
        latest_places[path] = max(place, latest_places.get(path, FIRST))
        placed.append((latest_places[path], entries))
    placed.sort(key=lambda pair: pair[0])
    earliest = placed[0][0] if placed else LAST
    return earliest, [entry for _, entries in placed for entry in entries]


def _scalar_entry(value: Any, path: FieldPath, is_label: Callable[[Field], bool]) -> Entry:
    constant = Field(path, CONSTANT, json_text(value))
    if not isinstance(value, str) or not value or is_label(constant):
        return Entry(constant)
    return Entry(Field(path, NUMBER if isinstance(value, Number) else TEXT), str(value))
