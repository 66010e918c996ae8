"""Scores records by their values. Key order, spacing and escapes do not count, and 2 is 2.0."""

import collections
import unicodedata
from collections.abc import Hashable, Iterator, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

from bison_jax.records.values import Number, json_text, parse_record
from bison_jax.scoring.tally import References, Scores

_MAX_MISTAKES = 20
_MAX_NAME_CHARACTERS = 30
_MIN_COUNT_OF_A_MIX_UP = 2  # A pair of values is named only if it recurs.
_ABSENT = object()  # stands for the value of a missing key, which differs from null


class _Leaf(NamedTuple):
    path: str  # the keys on the way to it, with dots between them
    value: Hashable


def is_equal(output: str, golds: Sequence[str]) -> bool:
    """Tells whether the output is a record, and one of the references is the same."""
    record = parse_record(output)
    return record is not None and _comparable(record) in [*map(_comparable, _records_in(golds))]


def right_keys(output: str, golds: Sequence[str]) -> set[str]:
    """Returns the output's top-level keys that have the value of its closest reference."""
    keys = set()
    for record, gold in _with_closest_reference([output], [golds]):
        wanted = _members(gold)
        keys = {key for key, value in _members(record).items() if wanted.get(key, _ABSENT) == value}
    return keys


def scores(outputs: Sequence[str], references: References) -> Scores:
    """Returns `valid_json` and `field_f1`, or nothing unless most references are records."""
    pairs = _with_closest_reference(outputs, references)
    if not pairs:
        return {}
    right_count = 0
    leaf_count = 0
    for record, gold in pairs:
        written = _leaves(record)
        wanted = _leaves(gold)
        right_count += (written & wanted).total()
        leaf_count += written.total() + wanted.total()
    valid_count = sum(record is not None for record, _ in pairs)
    return {
        "valid_json": _percentage(valid_count, len(pairs)),
        "field_f1": _percentage(2 * right_count, leaf_count),
    }


def details(outputs: Sequence[str], references: References) -> Scores:
    """Returns how often each top-level key is right, and the commonest mistakes.

    A key counts where the output or its reference has it.
    """
    pairs = _with_closest_reference(outputs, references)
    if not pairs:
        return {}
    judged: dict[str, list[bool]] = collections.defaultdict(list)
    mistakes: collections.Counter[tuple[str, str, str]] = collections.Counter()
    for record, gold in pairs:
        written = _members(record)
        wanted = _members(gold)
        for key in written.keys() | wanted.keys():
            judged[key].append(written.get(key, _ABSENT) == wanted.get(key, _ABSENT))
        mistakes.update(_mistakes(record, gold))
    return {
        "fields": {key: _percentage(sum(judged[key]), len(judged[key])) for key in sorted(judged)},
        "mistakes": _commonest(mistakes),
    }


def as_words(mistake: dict[str, Any]) -> str:
    """Returns one of the `mistakes` as a sentence."""
    name = repr(mistake["field"][:_MAX_NAME_CHARACTERS] or "a value")
    other = mistake.get("taken_for", "")
    what = {
        "missing": "is missing",
        "extra": "is written where there is none",
        "other_value": f"has another value, most often {other}" if other else "has another value",
        "other_field": f"is taken for {other[:_MAX_NAME_CHARACTERS]!r}",
    }[mistake["kind"]]
    times = "once" if mistake["count"] == 1 else f"{mistake['count']:,} times"
    return f"{times}, {name} {what}."


def _with_closest_reference(
    outputs: Sequence[str], references: References
) -> list[tuple[Any, Any]]:
    """Pairs each output with a reference, both parsed, for the examples that call for a record."""
    pairs = []
    for output, texts in zip(outputs, references, strict=True):
        golds = _records_in(texts)
        if golds:
            record = parse_record(output)
            pairs.append((record, min(golds, key=lambda gold: _distance(record, gold))))
    answered_count = sum(any(texts) for texts in references)
    return pairs if len(pairs) > answered_count / 2 else []


def _distance(record: Any, gold: Any) -> int:
    written = _leaves(record)
    wanted = _leaves(gold)
    return (written - wanted).total() + (wanted - written).total()


def _records_in(texts: Sequence[str]) -> list[Any]:
    return [record for record in map(parse_record, texts) if record is not None]


def _comparable(value: Any) -> Any:
    """Returns a value in a form that is equal only for equal JSON. In Python, true would be 1."""
    if isinstance(value, dict):
        return {key: _comparable(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_comparable(member) for member in value]
    if isinstance(value, Number):
        try:
            return Decimal(value)
        except InvalidOperation:  # Its exponent is beyond all bounds.
            return value
    return unicodedata.normalize("NFC", json_text(value))


def _members(record: Any) -> dict[str, Any]:
    return _comparable(record) if isinstance(record, dict) else {}


def _leaves(record: Any) -> collections.Counter[_Leaf]:
    """Counts the values within a record. A null or an empty text says that there is none."""

    def leaves_in(value: Any, keys: tuple[str, ...]) -> Iterator[_Leaf]:
        if isinstance(value, dict):
            for key, member in value.items():
                yield from leaves_in(member, (*keys, key))
        elif isinstance(value, list):
            for member in value:
                yield from leaves_in(member, keys)
        elif value not in (None, ""):
            yield _Leaf(".".join(keys), _comparable(value))

    return collections.Counter(leaves_in(record, ()))


def _mistakes(record: Any, gold: Any) -> Iterator[tuple[str, str, str]]:
    """Yields the field, the kind and the particulars of each mistake in one record."""
    written = _leaves(record)
    wanted = _leaves(gold)
    extra = list((written - wanted).elements())
    for leaf in (wanted - written).elements():
        moved = next((other for other in extra if other.value == leaf.value), None)
        changed = next((other for other in extra if other.path == leaf.path), None)
        if moved:
            extra.remove(moved)
            yield leaf.path, "other_field", moved.path
        elif changed:
            extra.remove(changed)
            yield leaf.path, "other_value", f"{changed.value} for {leaf.value}"
        else:
            yield leaf.path, "missing", ""
    for leaf in extra:
        yield leaf.path, "extra", ""


def _commonest(mistakes: collections.Counter[tuple[str, str, str]]) -> list[dict[str, Any]]:
    """Lists the mistakes by their counts. A field's wrong values count together."""
    entries: dict[tuple[str, ...], dict[str, Any]] = {}
    for (field, kind, particulars), count in mistakes.most_common():
        entry = {"field": field, "kind": kind, "count": 0}
        if kind == "other_field" or (particulars and count >= _MIN_COUNT_OF_A_MIX_UP):
            entry["taken_for"] = particulars
        key = (field, kind) if kind == "other_value" else (field, kind, particulars)
        entries.setdefault(key, entry)["count"] += count
    return sorted(entries.values(), key=lambda entry: -entry["count"])[:_MAX_MISTAKES]


def _percentage(count: int, total: int) -> float:
    return round(100 * count / total, 2) if total else 100.0
