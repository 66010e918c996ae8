"""Tells whether a row's target is one answer or several references, or else asks the user."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from bison_jax.data import chats, columns, nested
from bison_jax.errors import UserError
from bison_jax.records.values import json_text

_MIN_ROWS_TO_COMPARE = 3
_MIN_LENGTHS_OF_TAGGED_TEXTS = 3  # A few rows may have as many references as words by chance.
# Alternatives share their words. A column is of another kind if few of its words are in the others.
_MAX_SHARED_WORDS_OF_A_FIELD = 0.2
_WORD = re.compile(r"[\u0e00-\u109f\u2e80-\u9fff]|\w+")
_NUMBER_AT_THE_END = re.compile(r"[\W_]*(?:[0-9]+|(?<=[\W_])[a-z])$")


def is_text(member: object) -> bool:
    """Tells whether a list's member is a plain value, a part of a message, or a list of those."""
    parts = member if isinstance(member, list) else [member]
    return all(chats.is_text_part(part) or not isinstance(part, (list, dict)) for part in parts)


def is_list_of_objects(cell: object) -> bool:
    return isinstance(cell, list) and not chats.is_chat(cell) and not all(map(is_text, cell))


def record_of_fields(cells: Mapping[str, Any], place: str) -> str:
    """Returns the cells as one record, without the empty ones. If all are, it returns no text."""
    record: dict[str, Any] = {}
    for name, cell in cells.items():
        if isinstance(cell, (list, dict)):
            record[name] = cell
        elif text := nested.plain_text(cell, place).strip():
            # A number keeps its type, and a text loses the spaces that a table may have around it.
            record[name] = text if type(cell) in (str, bytes) else cell
    return json_text(record) if record else ""


def refuse_tags(sources: Sequence[Any], cells: Sequence[Any], column: str, name: str) -> None:
    """Raises if every target is a list that is as long as its source, as tags are."""
    pairs = [(source, cell) for source, cell in zip(sources, cells, strict=True) if cell]
    if not all(
        isinstance(cell, list) and isinstance(source, (str, list)) for source, cell in pairs
    ):
        return
    if any(len(cell) != len(x.split() if isinstance(x, str) else x) for x, cell in pairs):
        return
    lengths = {len(cell) for _, cell in pairs}
    are_lists = all(isinstance(source, list) for source, _ in pairs)
    if max(lengths, default=0) > 1 and (are_lists or len(lengths) >= _MIN_LENGTHS_OF_TAGGED_TEXTS):
        raise UserError(
            f"{name}: each list under {column!r} is as long as its source, as tags are. If a list "
            "is one answer, add --lists answer. If each of its members is, add --lists references."
        )


def refuse_unlike_columns(cells_by_column: Mapping[str, Sequence[Any]], name: str) -> None:
    """Raises if the columns of a target are plainly not alternatives of each other."""
    stems = {_NUMBER_AT_THE_END.sub("", columns.normalize_name(x)) for x in cells_by_column}
    if len(stems) == 1:  # such as ref0 and ref1
        return
    words_by_column = {}
    for column, cells in cells_by_column.items():
        texts = [str(cell) for cell in cells if cell not in (None, "", nested.ABSENT)]
        if len(texts) >= _MIN_ROWS_TO_COMPARE:
            words_by_column[column] = _WORD.findall(" ".join(texts).casefold())

    for column, words in words_by_column.items():
        others = [set(each) for other, each in words_by_column.items() if other != column]
        shared_count = sum(any(word in other for other in others) for word in words)
        if others and shared_count < _MAX_SHARED_WORDS_OF_A_FIELD * len(words):
            raise UserError(
                f"{name}: the columns of a target are alternatives, each a whole answer, but "
                f"{column!r} is unlike the others. For the fields of one record, give --fields "
                f"{','.join(cells_by_column)} instead. If they are alternatives, add --lists "
                "references."
            )
