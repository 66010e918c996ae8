"""What every reader yields."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


class Example(NamedTuple):
    source: str
    target: str | None = None  # None where only sources were asked for
    id: object = None  # as the file has it
    cue: str | None = None  # what gives the answer away without any reading, as in ShARC


@dataclass(frozen=True)
class Request:
    """What to take from a file. Each reader heeds the parts that apply to its format."""

    split: str = "test"  # picks a file out of an archive or folder: train, dev or test
    source: str = "source"  # column names; commas separate several
    target: str | None = "target"  # None reads sources only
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
