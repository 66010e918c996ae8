"""Finds a schema in the training targets. Only keys and labels that are safe to save get names."""

import collections
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from bison_jax.records.schema import (
    ANY_KEY,
    CONSTANT,
    ITEM,
    PLAIN,
    Field,
    FieldPath,
    Schema,
    Shape,
    key_checksum,
)
from bison_jax.records.taking_apart import entries_in, is_several_scalars, take_apart
from bison_jax.records.values import Style, json_text, parse_record

PLAIN_FIELD = Field((), PLAIN)

_MAX_KEYS = 500  # of one object. The rarest are spelt.
_MAX_LABELS = 1000
# A label's values are few for how often its key occurs, and mostly not in the source.
_MAX_DISTINCT_SHARE_OF_LABELS = 0.25
_MAX_COPIED_SHARE_OF_LABELS = 0.5
# Where this many rare keys mostly come from the sources, the keys are data, and any will do.
_MIN_KEYS_OF_A_MAP = 10
_MIN_SHARE_IN_KEY_ORDER = 0.9
_MAX_STRAY_PLAIN_SHARE = 0.01  # So few targets that are no records are faults of the file.
_EMPTY_VALUES: tuple[Any, ...] = (None, "", [], {})
_TARGETS_FOR_STYLE = 200
_INDENT = re.compile(r"\n([ \t]*)")


class Row(NamedTuple):
    source: str
    target: str
    source_number: int  # Rows of one source share it.


class _Found(NamedTuple):
    """This is a value at some path, with the row that has it."""

    value: Any
    row: Row


def learn_schema(rows: Sequence[Row], min_sources: int, parent: Schema) -> Schema:
    """Returns a schema that can write all these rows. The parent's fields keep their tokens."""
    parsed = [_Found(parse_record(row.target), row) for row in rows]
    records = [found for found in parsed if found.value is not None]
    plain_count = len(rows) - len(records)
    writes_plain = plain_count > _MAX_STRAY_PLAIN_SHARE * len(rows) and plain_count >= min_sources
    if not records:
        return parent._replace(fields=parent.fields or (PLAIN_FIELD,), writes_plain=True)

    survey = _Survey(min_sources, parent)
    survey.visit((), records)
    # A key that only the parent's rows had can still be written, but no longer has to be.
    shapes = {
        path: shape._replace(default=None, is_required=False)
        for path, shape in parent.shapes.items()
    }
    shapes.update(survey.shapes)
    has_key_order = len(survey.disordered_rows) <= (1 - _MIN_SHARE_IN_KEY_ORDER) * len(records)
    if not has_key_order:  # Nothing would then say where a key that is left out belongs.
        shapes = {path: shape._replace(default=None) for path, shape in shapes.items()}
    schema = Schema(
        shapes=shapes,
        style=_style_of(records),
        is_list=all(isinstance(found.value, list) for found in records),
        has_key_order=has_key_order,
        writes_plain=writes_plain,
    )

    labels = {field for field, _ in survey.label_counts.most_common(_MAX_LABELS)}
    labels.update(parent.fields)
    fields = dict.fromkeys([*parent.fields, PLAIN_FIELD])
    for found in records:
        for entry in entries_in(take_apart(found.value, schema, labels.__contains__)):
            fields[entry.field] = None
    return schema._replace(fields=tuple(fields))


class _Survey:
    """This goes down all records together, path by path."""

    def __init__(self, min_sources: int, parent: Schema) -> None:
        self._min_sources = min_sources
        self._parent = parent
        self.shapes: dict[FieldPath, Shape] = {}
        self.label_counts: collections.Counter[Field] = collections.Counter()
        self.disordered_rows: set[Row] = set()  # whose keys are not in the usual order

    def visit(self, path: FieldPath, values: list[_Found], is_always_there: bool = False) -> None:
        objects = [found for found in values if isinstance(found.value, dict)]
        lists = [found for found in values if isinstance(found.value, list)]
        scalars = [found for found in values if not isinstance(found.value, (dict, list))]
        items = [_Found(item, row) for members, row in lists for item in members]

        is_named = bool(path) and isinstance(path[-1], str)
        has_only_several = bool(lists) and all(is_several_scalars(x.value) for x in lists)
        has_one_type = len({type(found.value) for found in scalars + items}) == 1
        has_single = any(found.value for found in scalars)
        repeats = is_named and has_only_several and has_one_type and has_single
        self._count_labels(path, scalars + items if repeats else scalars)
        if items and not repeats:
            self.visit((*path, ITEM), items)

        default = _default_of(values) if is_always_there else None
        self.shapes[path] = Shape(
            keys=self._visit_keys(path, objects),
            default=default,
            is_required=is_always_there and default is None and len(scalars) == len(values),
            repeats=repeats,
        )

    def _visit_keys(self, path: FieldPath, objects: list[_Found]) -> tuple[str | int, ...]:
        """Visits the objects' members, and returns their keys in the usual order."""
        by_key: dict[str, list[_Found]] = collections.defaultdict(list)
        for members, row in objects:
            for key, value in members.items():
                by_key[key].append(_Found(value, row))

        common = [key for key in by_key if self._is_safe_to_save(by_key[key])]
        common.sort(key=lambda key: -len(by_key[key]))
        parents_keys = self._parent.shape(path).keys
        named = {*common[:_MAX_KEYS], *parents_keys}
        for key, values in by_key.items():
            if key in named:
                self.visit((*path, key), values, is_always_there=len(values) == len(objects))
        rare = {key: values for key, values in by_key.items() if key not in named}
        if rare:
            self._visit_rare_keys((*path, ANY_KEY), rare)

        def steps_of(members: Iterable[str]) -> tuple[str | int, ...]:
            return tuple(key if key in named else ANY_KEY for key in members)

        order = _usual_order(collections.Counter(steps_of(found.value) for found in objects))
        ranks = {step: rank for rank, step in enumerate(order)}
        for members, row in objects:
            steps = list(steps_of(members))
            if steps != sorted(steps, key=ranks.__getitem__):
                self.disordered_rows.add(row)
        return tuple(dict.fromkeys([*order, *parents_keys]))

    def _visit_rare_keys(self, path: FieldPath, by_key: dict[str, list[_Found]]) -> None:
        self.visit(path, [found for values in by_key.values() for found in values])
        copied_count = sum(_stands_in(key, values[0].row) for key, values in by_key.items())
        is_map = len(by_key) >= _MIN_KEYS_OF_A_MAP and copied_count > len(by_key) / 2
        if not is_map:
            checksums = {*map(key_checksum, by_key), *(self._parent.shape(path).checksums or ())}
            self.shapes[path] = self.shapes[path]._replace(checksums=tuple(sorted(checksums)))

    def _count_labels(self, path: FieldPath, scalars: list[_Found]) -> None:
        texts = [found for found in scalars if isinstance(found.value, str) and found.value]
        by_value = _grouped(texts, lambda found: json_text(found.value))
        if len(by_value) > _MAX_DISTINCT_SHARE_OF_LABELS * len(texts):
            return
        copied_count = sum(_stands_in(value, row) for value, row in texts)
        if copied_count >= _MAX_COPIED_SHARE_OF_LABELS * len(texts):
            return
        for constant, values in by_value.items():
            if self._is_safe_to_save(values):
                self.label_counts[Field(path, CONSTANT, constant)] = len(values)

    def _is_safe_to_save(self, values: list[_Found]) -> bool:
        return len({found.row.source_number for found in values}) >= self._min_sources


def _grouped(values: list[_Found], key: Callable[[_Found], str]) -> dict[str, list[_Found]]:
    groups = collections.defaultdict(list)
    for found in values:
        groups[key(found)].append(found)
    return groups


def _stands_in(text: str, row: Row) -> bool:
    """Tells whether the source has this text. A label such as "O" is not found within a word."""
    start = row.source.find(text)
    while start >= 0:
        end = start + len(text)
        edges = (row.source[max(start - 1, 0) : start] + text[:1], text[-1:] + row.source[end:][:1])
        if not any(len(edge) == 2 and edge.isascii() and edge.isalpha() for edge in edges):
            return True
        start = row.source.find(text, start + 1)
    return False


def _default_of(values: list[_Found]) -> str | None:
    """Returns the JSON for a key that is always there, where a model writes nothing for it."""
    empty = [json_text(found.value) for found in values if found.value in _EMPTY_VALUES]
    if empty:
        return collections.Counter(empty).most_common(1)[0][0]
    for container in (list, dict):
        if all(isinstance(found.value, container) for found in values):
            return json_text(container())
    return None


def _usual_order(sequences: collections.Counter[tuple[str | int, ...]]) -> list[str | int]:
    """Orders the steps. The next is always that which the others stand before least often."""
    before: collections.Counter[tuple[str | int, str | int]] = collections.Counter()
    for steps, count in sequences.items():
        for pair in itertools.combinations(dict.fromkeys(steps), 2):
            before[pair] += count
    steps_seen = dict.fromkeys(step for steps in sequences for step in steps)
    objections = {step: sum(before[other, step] for other in steps_seen) for step in steps_seen}
    order = []
    while objections:
        first = min(objections, key=objections.__getitem__)
        order.append(first)
        del objections[first]
        for step in objections:
            objections[step] -= before[first, step]
    return order


def _style_of(records: list[_Found]) -> Style:
    """Returns the style that gives most of the targets back as they are."""
    sample = records[:: 1 + len(records) // _TARGETS_FOR_STYLE]

    def equal_count(style: Style) -> int:
        return sum(json_text(value, style) == row.target.strip() for value, row in sample)

    # Few targets may have anything to escape, so all are asked.
    targets = [row.target for _, row in records]
    beyond_ascii = [row.target for value, row in records if not _is_ascii(value, row.target)]
    with_slashes = [target for target in targets if "/" in target]
    escaping = Style(
        escapes_unicode=sum(map(str.isascii, beyond_ascii)) > len(beyond_ascii) / 2,
        escapes_slashes=sum(map(_escapes_slashes, with_slashes)) > len(with_slashes) / 2,
    )
    return max(_layouts(escaping, [row.target for _, row in sample]), key=equal_count)


def _is_ascii(record: Any, target: str) -> bool:
    return target.isascii() and ("\\u" not in target or json_text(record).isascii())


def _escapes_slashes(target: str) -> bool:
    return "/" not in target.replace("\\\\", "").replace("\\/", "")


def _layouts(style: Style, targets: list[str]) -> Iterator[Style]:
    matches = (_INDENT.search(target.strip()) for target in targets)
    indents = dict.fromkeys(match[1] for match in matches if match)
    for indent, comma, colon in itertools.product(
        [None, *indents], (", ", ","), (": ", ":", " : ")
    ):
        yield style._replace(indent=indent, comma=comma, colon=colon)
