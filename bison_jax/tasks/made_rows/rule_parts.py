"""The parts of real rule texts, with the logic that their dialogues show."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from bison_jax.tasks.made_rows.statements import as_clause
from bison_jax.tasks.sharc_dialogue import Dialogue

_ITEM = re.compile(r"^\* +(.+)", re.MULTILINE)
_WORD = re.compile(r"\w{4,}")
_NEGATION = re.compile(r"\b(no|not|never)\b|n['’]t\b", re.IGNORECASE)


class Condition(NamedTuple):
    text: str  # as the rule states it
    question: str
    meeting_reply: str = "yes"


class Frame(NamedTuple):
    """A rule without its conditions."""

    question: str
    opening: str
    needs_all: bool  # or else any one
    grants: bool  # whether the answer is Yes when they are met


class Parts(NamedTuple):
    frames: list[Frame]
    items: dict[bool, list[Condition]]  # of lists, by `needs_all`
    clauses: dict[str, Condition]  # made from the follow-up questions, by question
    outcomes: list[str]  # the users' questions that have a clause
    asides: list[str]  # headings and sentences that no question is about


def parts_of(rows: Sequence[Dialogue]) -> Parts:
    trees = defaultdict(list)
    for row in rows:
        if row.decision != "irrelevant":
            trees[row.rule, row.question].append(row)
    parts = Parts([], {False: [], True: []}, {}, [], [])
    for (rule, question), tree in trees.items():
        asked = _follow_up_questions(tree)
        parts.clauses.update({x: Condition(text, x) for x in asked if (text := as_clause(x))})
        parts.outcomes.extend([question] if as_clause(question) else [])
        parts.asides.extend(_asides(rule, asked))
        items = _items(rule, asked)
        if len(items) == len(asked) and (logic := _logic(tree)):
            parts.frames.append(Frame(question, _ITEM.split(rule)[0], *logic))
            parts.items[logic[0]].extend(items)
    return parts


def _follow_up_questions(tree: list[Dialogue]) -> list[str]:
    asked = [turn.question for row in tree for turn in (*row.history, *row.evidence)]
    return sorted({*asked, *(row.answer for row in tree if row.answer and row.decision == "ask")})


def _items(rule: str, asked: list[str]) -> list[Condition]:
    """The items of a list that a question is about, and has not turned into their opposite."""
    items, found = _ITEM.findall(rule), {}
    for question in asked if items else ():
        share, item = max((_share(question, item), item) for item in items)
        if share >= 0.5 and bool(_NEGATION.search(item)) == bool(_NEGATION.search(question)):
            found[item] = Condition(item, question)
    return list(found.values())


def _logic(tree: list[Dialogue]) -> tuple[bool, bool] | None:
    """`needs_all` and `grants`, if one reply always leads on and the last one decides."""
    leading_on, grants = set(), set()
    for row in tree:
        if row.history and not row.evidence:
            replies = [turn.label for turn in row.history]
            if row.decision != "ask":
                grants.add(replies.pop() == row.decision)
            leading_on.update(replies)
    return (leading_on == {"yes"}, grants.pop()) if len(leading_on) == len(grants) == 1 else None


def _asides(rule: str, asked: list[str]) -> list[str]:
    sentences = re.findall(r"^#.+|[A-Z][^.\n*:]{20,150}\.", _ITEM.sub("", rule), re.MULTILINE)
    is_plain = [x for x in sentences if not re.search(r"\b(if|must|unless)\b", x, re.IGNORECASE)]
    return [x for x in is_plain if all(_share(question, x) < 0.3 for question in asked)]


def _share(question: str, text: str) -> float:
    """Of the question's longer words, how many the text has."""
    words = set(_WORD.findall(question.lower())) - {"your", "does", "have", "this", "will"}
    return len(words & set(_WORD.findall(text.lower()))) / max(len(words), 1)
