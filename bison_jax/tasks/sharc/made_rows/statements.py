"""This module turns English questions that take yes or no into statements."""

import random
import re

from bison_jax.tasks.sharc.dialogue import FollowUp

_QUESTION = re.compile(
    r"(?P<verb>am|are|is|do|does|did|have|has|was|were|will|can|could|may|should|would) "
    r"(?P<subject>i|you|it|this|they|he|she|there|(?:my|your|the) \w+) "
    r"(?P<rest>.+?)[\s.?]*",
    re.IGNORECASE,
)
_TO_FIRST_PERSON = {
    "you": "I",
    "your": "my",
    "yours": "mine",
    "yourself": "myself",
    "you're": "I'm",
}
_TO_SECOND_PERSON = {"i": "you", "me": "you", "my": "your", "mine": "yours", "myself": "yourself"}
# By the new subject and the old verb, the verb that agrees with that subject.
_AGREEING_VERBS = {
    ("I", "are"): "am",
    ("I", "were"): "was",
    ("you", "am"): "are",
    ("you", "was"): "were",
}
_CONTRACTIONS = {
    r"\bcan not\b": "can't",
    r"\bwill not\b": "won't",
    r"\b(are|is|do|does|did|have|has|was|were) not\b": r"\1n't",
    r"\bI am\b": "I'm",
}

# These apply to a loose statement.
_DROP_WORD_CHANCE = 0.4  # for each word after the verb
_CONTRACTION_CHANCE = 0.5


def as_clause(question: str, holds: bool = True) -> str | None:
    """Returns a question as a rule would state it, or None if it is of another form.

    "Can I stay?" gives "you can stay", and "you can not stay" unless it `holds`.
    """
    halves = _declarative_halves(question, holds, _TO_SECOND_PERSON)
    return " ".join(halves) if halves else None


def as_statement(follow_up: FollowUp, rng: random.Random | None = None) -> str | None:
    """Returns a follow-up as the user would state it, or None if it is of another form.

    "Do you live here?" and No give "I do not live here." With `rng` the statement is loose: words
    are left out, since a real scenario shares only a few with the rule.
    """
    if follow_up.label is None:
        return None
    halves = _declarative_halves(follow_up.question, follow_up.label == "yes", _TO_FIRST_PERSON)
    if halves is None:
        return None
    opening, rest = halves
    if rng is not None:
        rest = _drop_words(rest, rng)
        if rng.random() < _CONTRACTION_CHANCE:
            opening = contract(opening)
    return capitalize_first(f"{opening} {rest}.")


def contract(text: str) -> str:
    """Returns the text with "can't" for "can not", and so on."""
    for pattern, contraction in _CONTRACTIONS.items():
        text = re.sub(pattern, contraction, text)
    return text


def capitalize_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def _drop_words(text: str, rng: random.Random) -> str:
    """Leaves out words at random, but never the longest."""
    words = text.split()
    longest = max(words, key=len)
    return " ".join(word for word in words if word == longest or rng.random() > _DROP_WORD_CHANCE)


def _declarative_halves(
    question: str, holds: bool, pronouns: dict[str, str]
) -> tuple[str, str] | None:
    """Returns the two halves of a question's statement: the subject with its verb, and the rest."""
    match = _QUESTION.fullmatch(question.strip())
    if match is None:
        return None
    subject = _swap_pronouns(match["subject"].lower(), pronouns)
    rest = _swap_pronouns(match["rest"], pronouns)
    verb = match["verb"].lower()
    verb = _AGREEING_VERBS.get((subject, verb), verb)
    if not holds:
        return f"{subject} {verb} not", rest
    if verb == "do":  # "I live here" needs no "do".
        return subject, rest
    return f"{subject} {verb}", rest


def _swap_pronouns(text: str, pronouns: dict[str, str]) -> str:
    return " ".join(pronouns.get(word.lower(), word) for word in text.split())
