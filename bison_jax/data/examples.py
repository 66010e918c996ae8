"""Defines what a reader of files is asked for, and what it yields."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from bison_jax.config import ChatParts, Lists
from bison_jax.formats import ROW_RULES, RowRules

_MAX_SAMPLED_CHARACTERS = 3000  # of each text


class Example(NamedTuple):
    """Holds a source with its target."""

    source: str
    target: str | None = None  # None where only sources were asked for
    id: object = None  # as the file has it
    cue: str | None = None  # what gives the answer away without any reading, as in ShARC
    is_new: bool = False  # whether it is one of the rows that an update adds
    chat: ChatParts | None = None  # if the row is a chat, the parts of it that are in the source
    cells: dict[str, Any] | None = None  # all that the row has, if that was asked for
    labelled_by: str | None = None  # the name of the model that gave the target, if one did


class Turn(NamedTuple):
    """Holds one message of a chat."""

    role: str  # "system", "user" or "assistant", or else as the file has it
    text: str
    is_call: bool = False  # If it calls tools, its text is the record of the calls.


# It makes a source of a chat's turns, for a model whose task has its own kind of conversation.
Replay = Callable[[Sequence[Turn]], str]


@dataclass(frozen=True)
class ReadRequest:
    """Says what to read from a file. Each reader uses the fields that apply to its format."""

    split: str = "test"  # picks a file out of an archive or folder: train, dev or test
    source: str = "source"  # column names; commas separate several
    target: str | None = "target"  # None reads sources only
    has_fields: bool = False  # whether the target's columns are the fields of one record
    lists: Lists | None = None  # what a list is as a target. None lets the rows decide.
    keeps_cells: bool = False
    encoding: str | None = None  # None detects UTF-8, UTF-16 or UTF-32, by JSON's rules
    sheet: str | None = None  # of a workbook
    every_turn: bool = False  # in DailyDialog, makes each turn a target, and not only the last
    chat: ChatParts | Replay | None = None  # None reads the parts that differ between the chats
    rules: RowRules = ROW_RULES

    def with_targets(self, target: str, fields: str | None, lists: Lists | None) -> "ReadRequest":
        """Returns the request for these targets. Fields take the place of the target's column."""
        return replace(self, target=fields or target, has_fields=bool(fields), lists=lists)


# A record is one row of a file, by column name.
Record = dict[str, Any]
# A reader yields each record after its place in the file, such as "line 3", which errors name.
Records = Iterator[tuple[str, Record]]

# A group's rows are scored as one example: they have one source, and a reference in each row.
Group = list[Example]


def group_by_source(rows: Iterable[Example]) -> list[Group]:
    """Returns a group for each distinct source, in the order of the groups' first rows."""
    groups: dict[str, Group] = {}
    for row in rows:
        groups.setdefault(row.source, []).append(row)
    return list(groups.values())


def references(group: Group) -> list[str]:
    """Returns the rows' targets, with an empty text where a row has none."""
    return [row.target or "" for row in group]


def chat_parts_of(rows: Iterable[Example]) -> ChatParts:
    """Returns what a model that has learnt these rows should read of a chat."""
    return next((row.chat for row in rows if row.chat), "last")


def sample_of(rows: Sequence[Example], max_rows: int) -> list[Example]:
    """Returns evenly spaced rows from all over the file, with long texts cut short."""
    stride = math.ceil(len(rows) / max_rows)
    sample = []
    for row in rows[::stride]:
        source = row.source[:_MAX_SAMPLED_CHARACTERS]
        target = (row.target or "")[:_MAX_SAMPLED_CHARACTERS]
        sample.append(Example(source, target))
    return sample
