"""Other words in a row. A model that could recite the few questions must now find them."""

import random
import re
from collections import Counter, defaultdict

from bison_jax.tasks.sharc_dialogue import Dialogue, Turn

_RENAMED = 0.3  # of a rule's rare words
_RARE = 0.03  # the share of the rule texts that a rare word is in, at most
_WORD = re.compile(r"[A-Za-z]{4,}")


def rare_words_by_ending(rules: set[str]) -> dict[str, list[str]]:
    """For each rare word, those that end as it does, which are mostly of its part of speech."""
    counts = Counter(word for rule in rules for word in _words(rule))
    rare = sorted(word for word, count in counts.items() if count <= _RARE * len(rules))
    groups = defaultdict(list)
    for word in rare:
        groups[word[-2:]].append(word)
    return {word: groups[word[-2:]] for word in rare}


def renamed(row: Dialogue, alike: dict[str, list[str]], draw: random.Random) -> Dialogue:
    """Some words become others, in all parts alike, but none that the scenario paraphrases."""
    told = " ".join(turn.question for turn in row.evidence)
    paraphrased = set(_words(told)) - set(_words(row.scenario))
    words = [word for word in _words(row.rule) if word in alike and word not in paraphrased]
    new = {word: draw.choice(alike[word]) for word in words if draw.random() < _RENAMED}

    def in_its_case(found: re.Match[str]) -> str:
        word = new.get(found[0].lower(), found[0])
        return word[0].upper() + word[1:] if found[0][0].isupper() else word

    def rename(text: str) -> str:
        return _WORD.sub(in_its_case, text)

    history = tuple(Turn(rename(turn.question), turn.reply) for turn in row.history)
    answer = rename(row.answer) if row.answer and row.decision == "ask" else row.answer
    question, rule, scenario = map(rename, row[:3])
    return Dialogue(question, rule, scenario, history, answer, row.id)


def _words(text: str) -> list[str]:
    """Each once."""
    return list(dict.fromkeys(_WORD.findall(text.lower())))
