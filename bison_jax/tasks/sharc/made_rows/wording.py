"""This module writes an outcome and its conditions as an English rule: a list or a sentence.

The stem is the words that all conditions start with, if they are said only once. In "if you are
tall and keep bees" it is "you", and the items are "are tall" and "keep bees".
"""

import random
import re

from bison_jax.tasks.sharc.made_rows.rule_parts import RuleFrame
from bison_jax.tasks.sharc.made_rows.statements import capitalize_first, contract

_STEM_CHANCE = 0.7
_LIST_CHANCE = 0.5
_CONJUNCTION_IN_LIST_CHANCE = 0.3  # that "and" or "or" ends the last item but one
_CONTRACTION_CHANCE = 0.7
_MAX_STEM_WORDS = 3

_OPENINGS_IF_ALL = (
    "if all of the following apply",
    "if you meet all of these conditions",
    "only if",
)
_OPENINGS_IF_ANY = ("if any of the following apply", "if one of these is true", "if either")


def write_rule(frame: RuleFrame, clauses: list[str], rng: random.Random) -> str:
    """Returns a rule text with these conditions, in a wording that is drawn at random."""
    stem = ""
    items = clauses
    if rng.random() < _STEM_CHANCE:
        stem, items = _split_off_stem(clauses, rng)
    if rng.random() < _LIST_CHANCE:
        rule = _as_list(frame, stem, items, rng)
    else:
        rule = _as_sentence(frame, stem, items, rng)
    if rng.random() < _CONTRACTION_CHANCE:
        rule = contract(rule).replace("'", "’")
    return capitalize_first(rule)


def _split_off_stem(clauses: list[str], rng: random.Random) -> tuple[str, list[str]]:
    """Returns the stem and the items. A follow-up question must then join the two."""
    split_clauses = [clause.split() for clause in clauses]
    # A lone clause shares all its words with itself, so its stem gets a random length.
    max_length = _MAX_STEM_WORDS if len(clauses) > 1 else rng.randrange(_MAX_STEM_WORDS)
    shortest_clause = min(len(words) for words in split_clauses)
    max_length = min(max_length, shortest_clause - 1)  # No item may be empty.

    length = 0
    while length < max_length and len({words[length] for words in split_clauses}) == 1:
        length += 1
    first_clause = split_clauses[0]
    if first_clause[0] in ("your", "the") and length < _MAX_STEM_WORDS:
        length = 0  # A stem needs its whole subject.
    stem = " ".join(first_clause[:length])
    items = [" ".join(words[length:]) for words in split_clauses]
    return stem, items


def _as_list(frame: RuleFrame, stem: str, items: list[str], rng: random.Random) -> str:
    if rng.random() < _CONJUNCTION_IN_LIST_CHANCE and len(items) > 1:
        opening = f"if {stem}".strip()
        items = list(items)
        items[-2] += f", {_conjunction(frame)}"
    elif stem == "you" and frame.needs_all and frame.grants:
        opening = "but you must"
        items = [re.sub(r"^are\b", "be", item) for item in items]
    elif stem:
        quantifier = "all" if frame.needs_all else "any"
        opening = f"if {stem} {quantifier} of the following"
    else:
        opening = rng.choice(_OPENINGS_IF_ALL if frame.needs_all else _OPENINGS_IF_ANY)
    bullets = [f"* {item}" for item in items]
    return "\n".join([f"{frame.opening} {opening}:", *bullets])


def _as_sentence(frame: RuleFrame, stem: str, items: list[str], rng: random.Random) -> str:
    *first_items, last_item = items
    if first_items:
        enumeration = f"{', '.join(first_items)} {_conjunction(frame)} {last_item}"
    else:
        enumeration = last_item
    conditions = f"{stem} {enumeration}".strip()
    return rng.choice([f"{frame.opening} if {conditions}.", f"if {conditions}, {frame.opening}."])


def _conjunction(frame: RuleFrame) -> str:
    return "and" if frame.needs_all else "or"
