"""More training rows for ShARC, by changes that leave a row's decision as it is."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from bison_jax.tasks.sharc_dialogue import Dialogue, Turn

# How often each change is tried.
_FOREIGN_SCENARIO, _TOLD_TURN, _SHUFFLED = 0.6, 0.35, 0.25
_RENAMED = 0.4  # of a rule's rare words
_RARE = 0.03  # the share of the rule texts that a rare word is in, at most
_WORD = re.compile(r"[A-Za-z]{4,}")
_QUESTION = re.compile(
    r"(are|is|do|does|did|have|has|was|were|will|can|would) "
    r"(you|it|this|they|he|she|there|(?:your|the) \w+) (.+?)\W*",
    re.IGNORECASE,
)
_FIRST_PERSON = {"you": "I", "your": "my", "yours": "mine", "yourself": "myself", "you're": "I'm"}


def made_from(rows: Sequence[Dialogue], count: int, seed: int) -> list[Dialogue]:
    draw = random.Random(seed)
    with_scenario = [row for row in rows if row.scenario.strip()] or rows
    relevant = [row for row in rows if not _is_irrelevant(row)] or rows
    alike = _rare_words_by_ending({row.rule for row in rows})

    def variant(row: Dialogue) -> Dialogue:
        if _is_irrelevant(row):
            return _with_foreign_question(row, draw.choice(relevant), draw.choice(rows))
        if not row.scenario.strip() and draw.random() < _FOREIGN_SCENARIO:
            other = draw.choice(with_scenario)
            row = row._replace(scenario=other.scenario * (other.rule != row.rule))
        if draw.random() < _SHUFFLED:
            row = row._replace(history=tuple(draw.sample(row.history, len(row.history))))
        if row.history and draw.random() < _TOLD_TURN:
            row = _with_turn_told(row, draw.randrange(len(row.history)))
        return row

    return [_renamed(variant(row), alike, draw) for _ in range(count) for row in rows]


def as_statement(turn: Turn) -> str | None:
    """ "Do you live here?" and No give "I do not live here." None, if the form is another."""
    if not (parts := _QUESTION.fullmatch(turn.question.strip())) or turn.label is None:
        return None
    verb, subject, rest = parts[1].lower(), parts[2].lower(), parts[3]
    if subject == "you":
        verb = {"are": "am", "were": "was"}.get(verb, verb)
    verb = f"{verb} not" if turn.label == "no" else "" if verb == "do" else verb
    words = f"{subject} {verb} {rest}.".split()
    text = " ".join(_FIRST_PERSON.get(word.lower(), word) for word in words)
    return text[0].upper() + text[1:]


def _with_turn_told(row: Dialogue, number: int) -> Dialogue:
    """The turn leaves the history, and the scenario states it."""
    if (statement := as_statement(row.history[number])) is None:
        return row
    history = row.history[:number] + row.history[number + 1 :]
    return row._replace(scenario=f"{row.scenario} {statement}".strip(), history=history)


def _with_foreign_question(row: Dialogue, asked: Dialogue, ruled: Dialogue) -> Dialogue:
    if asked.rule == ruled.rule or asked.question == ruled.question:
        return row
    return row._replace(question=asked.question, rule=ruled.rule)


def _rare_words_by_ending(rules: set[str]) -> dict[str, list[str]]:
    """For each rare word, those that end as it does, which are mostly of its part of speech."""
    counts = Counter(word for rule in rules for word in set(_WORD.findall(rule.lower())))
    rare = sorted(word for word, count in counts.items() if count <= _RARE * len(rules))
    groups = defaultdict(list)
    for word in rare:
        groups[word[-2:]].append(word)
    return {word: groups[word[-2:]] for word in rare}


def _renamed(row: Dialogue, alike: dict[str, list[str]], draw: random.Random) -> Dialogue:
    """Some words become others, in all parts alike. A model that could recite the few questions
    that there are must now find them in the rule.
    """
    words = [word for word in dict.fromkeys(_WORD.findall(row.rule.lower())) if word in alike]
    new = {word: draw.choice(alike[word]) for word in words if draw.random() < _RENAMED}

    def in_its_case(found: re.Match[str]) -> str:
        word = new.get(found[0].lower(), found[0])
        return word[0].upper() + word[1:] if found[0][0].isupper() else word

    def rename(text: str) -> str:
        return _WORD.sub(in_its_case, text)

    history = tuple(Turn(rename(turn.question), turn.reply) for turn in row.history)
    answer = rename(row.answer) if row.answer and not _is_irrelevant(row) else row.answer
    question, rule, scenario = map(rename, row[:3])
    return Dialogue(question, rule, scenario, history, answer, row.id)


def _is_irrelevant(row: Dialogue) -> bool:
    return (row.answer or "").strip().lower() == "irrelevant"
