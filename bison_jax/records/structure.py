"""Says which fields may still be written, given those before. That keeps a record's shape.

A field is *blocked* or free. Writing one blocks those that it contradicts, such as another value
for the same key. Beginning a member of a list frees the fields in it again.
"""

from typing import NamedTuple

import numpy as np

from bison_jax.records.assembling import begins_member
from bison_jax.records.schema import ANY_KEY, ITEM, KEY, LIST, OBJECT, PLAIN, Field, Schema


class Structure(NamedTuple):
    """In each table, row w says what writing the field w does. There are F fields."""

    blocked_at_first: np.ndarray  # [F]
    blocks: np.ndarray  # [F, F]
    frees: np.ndarray  # [F, F]
    is_required: np.ndarray  # [F]. It must be written before its object ends.


def structure_of(schema: Schema) -> Structure:
    # All labels of a key behave alike, so each pair of kinds is worked out once.
    places = {Field(field.path, field.kind): None for field in schema.fields}
    index_of = {place: index for index, place in enumerate(places)}
    indices = [index_of[Field(field.path, field.kind)] for field in schema.fields]
    blocks = np.array([[_blocks(w, field, schema) for field in places] for w in places], bool)
    frees = np.array([[_frees(w, field) for field in places] for w in places], bool)
    blocked_at_first = [
        _is_inside_a_member(field, 0) or (field.kind == PLAIN and not schema.writes_plain)
        for field in schema.fields
    ]
    return Structure(
        blocked_at_first=np.array(blocked_at_first),
        blocks=blocks[np.ix_(indices, indices)],
        frees=frees[np.ix_(indices, indices)],
        is_required=np.array([_is_required(field, schema) for field in schema.fields]),
    )


def is_within(field: Field, opener: Field) -> bool:
    """Tells whether a field belongs to the member that `opener` begins."""
    depth = len(opener.path)
    if not begins_member(opener) or field.path[:depth] != opener.path:
        return False
    return len(field.path) > depth or not begins_member(field)


def _is_inside_a_member(field: Field, depth: int) -> bool:
    """Tells whether a member must be begun for this field, past the first steps of its path."""
    steps = field.path[depth:-1] if begins_member(field) else field.path[depth:]
    return ITEM in steps or ANY_KEY in steps


def _frees(written: Field, field: Field) -> bool:
    depth = len(written.path)
    if not is_within(field, written) or _is_inside_a_member(field, depth):
        return False
    if written.kind == KEY:
        return True
    return written.kind == (LIST if field.path[depth] == ITEM else OBJECT)


def _blocks(written: Field, field: Field, schema: Schema) -> bool:
    if is_within(field, written):
        return not _frees(written, field)
    if is_within(written, field):  # The next member may begin.
        return False
    for written_step, step in zip(written.path, field.path, strict=False):
        if written_step != step:  # A value is either a list or an object.
            return ITEM in (written_step, step)
    if written.path != field.path:  # One would be inside the other, which is whole already.
        return True
    are_scalars = {written.kind, field.kind}.isdisjoint((OBJECT, LIST))
    return not (begins_member(field) or (are_scalars and schema.shape(field.path).repeats))


def _is_required(field: Field, schema: Schema) -> bool:
    """Tells whether every record, or every member, has this key. An inner object may be absent."""
    path = field.path
    is_outermost = len(path) == 1 or path[-2:-1] == (ITEM,)
    return is_outermost and schema.shape(path).is_required
