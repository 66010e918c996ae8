"""This module swaps the rare words of a row for others.

A model that could recite the few follow-up questions must then find them in the rule.
"""

import random
import re
from collections import Counter, defaultdict

from bison_jax.tasks.sharc.dialogue import Dialogue, FollowUp

_RENAME_CHANCE = 0.3  # for each rare word of a rule
_MAX_RARE_SHARE = 0.03  # A rare word is in at most this share of the rule texts.
_ENDING_LENGTH = 2  # letters
_LONG_WORD = re.compile(r"[A-Za-z]{4,}")


def rare_word_substitutes(rules: set[str]) -> dict[str, list[str]]:
    """Maps each rare word to those that end as it does, which are mostly of its part of speech."""
    rule_counts: Counter[str] = Counter()
    for rule in rules:
        rule_counts.update(_distinct_words(rule))
    max_count = _MAX_RARE_SHARE * len(rules)
    rare_words = sorted(word for word, count in rule_counts.items() if count <= max_count)

    words_by_ending = defaultdict(list)
    for word in rare_words:
        words_by_ending[word[-_ENDING_LENGTH:]].append(word)
    return {word: words_by_ending[word[-_ENDING_LENGTH:]] for word in rare_words}


def rename_words(row: Dialogue, substitutes: dict[str, list[str]], rng: random.Random) -> Dialogue:
    """Returns the row with some of its rule's words replaced, in all its parts alike.

    A word that the scenario paraphrases stays, or the scenario would no longer be about it.
    """
    evidence_text = " ".join(fact.question for fact in row.evidence)
    paraphrased = set(_distinct_words(evidence_text)) - set(_distinct_words(row.scenario))
    replacements = {}
    for word in _distinct_words(row.rule):
        if word in substitutes and word not in paraphrased and rng.random() < _RENAME_CHANCE:
            replacements[word] = rng.choice(substitutes[word])

    def replace_word(match: re.Match[str]) -> str:
        old_word = match[0]
        new_word = replacements.get(old_word.lower(), old_word)
        if old_word[0].isupper():
            return new_word[0].upper() + new_word[1:]
        return new_word

    def rename(text: str) -> str:
        return _LONG_WORD.sub(replace_word, text)

    return Dialogue(
        question=rename(row.question),
        rule=rename(row.rule),
        scenario=rename(row.scenario),
        history=tuple(FollowUp(rename(question), reply) for question, reply in row.history),
        answer=rename(row.answer) if row.answer and row.decision == "ask" else row.answer,
        id=row.id,
    )


def _distinct_words(text: str) -> list[str]:
    """Returns the text's long words in lower case, in the order in which they first occur."""
    return list(dict.fromkeys(_LONG_WORD.findall(text.lower())))
