"""A schema lists the fields that a model has a token for, and says how records are written.

A path leads from the top of a record to a value. Each step is a key, or one of two wildcards:

    {"stops": [{"city": "Oslo"}]}    has a text at ("stops", ITEM, "city")
    {"rare key": 7}                  has a number at (ANY_KEY,), since its key is not stored

An export copies this module into its bison.py.
"""

from typing import Any, NamedTuple

from bison_jax.records.values import Style

FieldPath = tuple[str | int, ...]
ITEM = 0  # a step into any member of a list
ANY_KEY = 1  # a step by a key that the model spells

# The kinds of field. The model writes a text after the first four.
TEXT = "text"
NUMBER = "number"
KEY = "key"  # the name of an ANY_KEY
PLAIN = "plain"  # a whole target that is no record
CONSTANT = "constant"  # a label, true, false, null or the empty text
OBJECT = "object"  # begins an object in a list, or stands for an empty one
LIST = "list"  # does so for a list
KINDS_WITH_TEXT = (TEXT, NUMBER, KEY, PLAIN)

_CHECKSUM_FACTOR = 257
_CHECKSUM_MODULUS = 1_048_573  # So few bits can confirm a guess at a key, but not give one away.


class Field(NamedTuple):
    path: FieldPath
    kind: str
    constant: str | None = None  # as JSON


class Entry(NamedTuple):
    """An entry is a field of one record, with the text that follows its token."""

    field: Field
    text: str = ""


class Shape(NamedTuple):
    """A shape holds what training showed of the values at one path."""

    keys: tuple[str | int, ...] = ()  # of an object, in the file's order. ANY_KEY may be one.
    default: str | None = None  # as JSON. It is what a key has that the model does not write.
    is_required: bool = False  # whether the model must write this key
    repeats: bool = False  # whether one value stands alone, and only several in a list
    # For an ANY_KEY, the `key_checksum` of each name that it had. None allows any name.
    checksums: tuple[int, ...] | None = None


class Schema(NamedTuple):
    fields: tuple[Field, ...] = ()  # in the order of their tokens
    shapes: dict[FieldPath, Shape] = {}  # noqa: RUF012
    style: Style = Style()
    is_list: bool = False  # whether a record without entries is [], and not {}
    # If the file has no fixed order of keys, they stay in the order in which they are written.
    has_key_order: bool = True
    writes_plain: bool = False  # whether an output may be text that is no record

    def shape(self, path: FieldPath) -> Shape:
        return self.shapes.get(path, Shape())

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {
            "fields": [field._asdict() for field in self.fields],
            "shapes": [{"path": path, **shape._asdict()} for path, shape in self.shapes.items()],
            "style": self.style._asdict(),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Schema":
        shapes = {}
        for members in map(_with_tuples, saved["shapes"]):
            path = members.pop("path")
            shapes[path] = Shape(**members)
        fields = tuple(Field(**_with_tuples(members)) for members in saved["fields"])
        return cls(**saved)._replace(fields=fields, shapes=shapes, style=Style(**saved["style"]))


def key_checksum(key: str) -> int:
    checksum = 0
    for byte in key.encode():
        checksum = (checksum * _CHECKSUM_FACTOR + byte + 1) % _CHECKSUM_MODULUS
    return checksum


def _with_tuples(members: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(x) if isinstance(x, list) else x for name, x in members.items()}
