"""An outcome and its conditions as an English rule text: a list or a sentence."""

import random
import re

from bison_jax.tasks.made_rows.rule_parts import Frame
from bison_jax.tasks.made_rows.statements import capitalized, shortened

_LIST, _SAID_ONCE, _SHORT_FORMS = 0.5, 0.7, 0.7  # shares of the rules
_LONGEST_STEM = 3  # words
_LIST_OPENINGS = {
    True: ("if all of the following apply", "if you meet all of these conditions", "only if"),
    False: ("if any of the following apply", "if one of these is true", "if either"),
}


def worded(frame: Frame, clauses: list[str], draw: random.Random) -> str:
    stem, items = _factored(clauses, draw) if draw.random() < _SAID_ONCE else ("", clauses)
    rule = (_as_list if draw.random() < _LIST else _as_sentence)(frame, stem, items, draw)
    return capitalized(shortened(rule).replace("'", "’") if draw.random() < _SHORT_FORMS else rule)


def _factored(clauses: list[str], draw: random.Random) -> tuple[str, list[str]]:
    """Words that all start with, and the rest of each. A question must then join the two."""
    words, count = [clause.split() for clause in clauses], 0
    most = min(_LONGEST_STEM if len(words) > 1 else draw.randrange(3), min(map(len, words)) - 1)
    while count < most and len({each[count] for each in words}) == 1:
        count += 1
    if words[0][0] in ("your", "the") and count < _LONGEST_STEM:
        count = 0  # A stem needs its whole subject.
    return " ".join(words[0][:count]), [" ".join(each[count:]) for each in words]


def _as_list(frame: Frame, stem: str, items: list[str], draw: random.Random) -> str:
    if draw.random() < 0.3 and len(items) > 1:
        opening, items = f"if {stem}", [*items[:-2], f"{items[-2]}, {_joint(frame)}", items[-1]]
    elif stem == "you" and frame.needs_all and frame.grants:
        opening, items = "but you must", [re.sub(r"^are\b", "be", item) for item in items]
    elif stem:
        opening = f"if {stem} {'all' if frame.needs_all else 'any'} of the following"
    else:
        opening = draw.choice(_LIST_OPENINGS[frame.needs_all])
    return "\n* ".join([f"{frame.opening} {opening.strip()}:", *items])


def _as_sentence(frame: Frame, stem: str, items: list[str], draw: random.Random) -> str:
    joined = f" {_joint(frame)} ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
    clause = f"{stem} {joined}".strip()
    return draw.choice([f"{frame.opening} if {clause}.", f"if {clause}, {frame.opening}."])


def _joint(frame: Frame) -> str:
    return "and" if frame.needs_all else "or"
