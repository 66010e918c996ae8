"""What every reader yields."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

_SAMPLED_CHARACTERS = 3000  # of each text


class Example(NamedTuple):
    source: str
    target: str | None = None  # None where only sources were asked for
    id: object = None  # as the file has it
    cue: str | None = None  # what gives the answer away without any reading, as in ShARC
    is_new: bool = False  # one of the rows that an update adds


@dataclass(frozen=True)
class Request:
    """What to take from a file. Each reader heeds the parts that apply to its format."""

    split: str = "test"  # picks a file out of an archive or folder: train, dev or test
    source: str = "source"  # column names; commas separate several
    target: str | None = "target"  # None reads sources only
    encoding: str | None = None  # None is the one that JSON's rules tell: UTF-8, 16 or 32
    sheet: str | None = None  # of a workbook
    every_turn: bool = False  # DailyDialog: each turn is a target, not only the last


# A file's rows by column name, each with its place in the file, as in "line 3".
Records = Iterator[tuple[str, dict[str, Any]]]

# The rows that are scored as one example: one source, and a reference in each row.
Group = list[Example]


def group_by_source(rows: Iterable[Example]) -> list[Group]:
    """Groups in the order of their first rows."""
    groups: dict[str, Group] = {}
    for row in rows:
        groups.setdefault(row.source, []).append(row)
    return list(groups.values())


def references(group: Group) -> list[str]:
    return [row.target or "" for row in group]


def sample_of(rows: Sequence[Example], most: int) -> list[Example]:
    """Rows from all over the file, without the tails of long texts."""
    return [
        Example(row.source[:_SAMPLED_CHARACTERS], (row.target or "")[:_SAMPLED_CHARACTERS])
        for row in rows[:: math.ceil(len(rows) / most)]
    ]
