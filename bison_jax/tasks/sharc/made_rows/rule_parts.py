"""This module takes real rule texts apart, and reads their logic off their dialogues.

A tree is all rows that share a rule text and a user's question.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from bison_jax.tasks.sharc.dialogue import Dialogue
from bison_jax.tasks.sharc.made_rows.statements import as_clause

_LIST_ITEM = re.compile(r"^\* +(.+)", re.MULTILINE)
_HEADING_OR_SENTENCE = re.compile(r"^#.+|[A-Z][^.\n*:]{20,150}\.", re.MULTILINE)
_CONDITIONAL_WORD = re.compile(r"\b(if|must|unless)\b", re.IGNORECASE)
_NEGATION = re.compile(r"\b(no|not|never)\b|n['’]t\b", re.IGNORECASE)
_LONG_WORD = re.compile(r"\w{4,}")
_STOP_WORDS = {"your", "does", "have", "this", "will"}

# These bound the share of a question's words that a text has.
_MIN_OVERLAP_WITH_ITEM = 0.5
_OVERLAP_LIMIT_FOR_ASIDE = 0.3


class Condition(NamedTuple):
    text: str  # as the rule states it
    question: str  # the follow-up question that asks about it
    meeting_reply: str = "yes"  # the reply with which the condition is met


class RuleFrame(NamedTuple):
    """A frame is a rule without its conditions."""

    question: str  # the user's
    opening: str  # the text before the conditions
    needs_all: bool  # whether all conditions must be met, or else any one
    grants: bool  # whether the answer is Yes when they are met


class RuleParts(NamedTuple):
    frames: list[RuleFrame]  # of the rules that are lists
    items: dict[bool, list[Condition]]  # the items of those lists, by `needs_all`
    clauses: dict[str, Condition]  # made from the follow-up questions, by question
    outcomes: list[str]  # the users' questions that can be written as a clause
    asides: list[str]  # headings and sentences that no question is about


def collect_parts(rows: Sequence[Dialogue]) -> RuleParts:
    trees = defaultdict(list)
    for row in rows:
        if row.decision != "irrelevant":
            trees[row.rule, row.question].append(row)

    parts = RuleParts(frames=[], items={False: [], True: []}, clauses={}, outcomes=[], asides=[])
    for (rule, user_question), tree in trees.items():
        questions = _follow_up_questions(tree)
        for question in questions:
            if clause := as_clause(question):
                parts.clauses[question] = Condition(clause, question)
        if as_clause(user_question):
            parts.outcomes.append(user_question)
        parts.asides.extend(_asides(rule, questions))

        # A list is taken only if each question has an item of its own, and its logic is clear.
        items = _asked_items(rule, questions)
        logic = _infer_logic(tree)
        if len(items) == len(questions) and logic is not None:
            needs_all, grants = logic
            opening = _LIST_ITEM.split(rule)[0]
            parts.frames.append(RuleFrame(user_question, opening, needs_all, grants))
            parts.items[needs_all].extend(items)
    return parts


def _follow_up_questions(tree: list[Dialogue]) -> list[str]:
    """Returns the distinct follow-up questions in a tree's histories, evidence and answers."""
    questions: set[str] = set()
    for row in tree:
        questions.update(follow_up.question for follow_up in row.history + row.evidence)
        if row.answer and row.decision == "ask":
            questions.add(row.answer)
    return sorted(questions)


def _asked_items(rule: str, questions: list[str]) -> list[Condition]:
    """Returns the list items that a question is about, and has not turned into their opposite."""
    items = _LIST_ITEM.findall(rule)
    if not items:
        return []
    condition_by_item = {}
    for question in questions:
        overlap, item = max((_overlap(question, item), item) for item in items)
        if overlap >= _MIN_OVERLAP_WITH_ITEM and _is_negated(item) == _is_negated(question):
            condition_by_item[item] = Condition(item, question)
    return list(condition_by_item.values())


def _is_negated(text: str) -> bool:
    return _NEGATION.search(text) is not None


def _infer_logic(tree: list[Dialogue]) -> tuple[bool, bool] | None:
    """Returns a rule's `needs_all` and `grants`, or None if its dialogues leave them unclear.

    If "yes" is the one reply after which the questions go on, all conditions are needed. If the
    final answer always repeats the last reply, the rule grants.
    """
    leading_replies: set[str | None] = set()
    repeats_last_reply: set[bool] = set()
    for row in tree:
        if not row.history or row.evidence:
            continue
        replies = [follow_up.label for follow_up in row.history]
        if row.decision == "ask":
            leading_replies.update(replies)
        else:
            leading_replies.update(replies[:-1])
            repeats_last_reply.add(replies[-1] == row.decision)
    if len(leading_replies) != 1 or len(repeats_last_reply) != 1:
        return None
    needs_all = leading_replies == {"yes"}
    (grants,) = repeats_last_reply
    return needs_all, grants


def _asides(rule: str, questions: list[str]) -> list[str]:
    """Returns the headings and sentences that set no condition, and that no question is about."""
    rule_without_items = _LIST_ITEM.sub("", rule)
    asides = []
    for text in _HEADING_OR_SENTENCE.findall(rule_without_items):
        if _CONDITIONAL_WORD.search(text):
            continue
        if all(_overlap(question, text) < _OVERLAP_LIMIT_FOR_ASIDE for question in questions):
            asides.append(text)
    return asides


def _overlap(question: str, text: str) -> float:
    """Returns the share of the question's long words that the text has too."""
    question_words = set(_LONG_WORD.findall(question.lower())) - _STOP_WORDS
    text_words = set(_LONG_WORD.findall(text.lower()))
    return len(question_words & text_words) / max(len(question_words), 1)
