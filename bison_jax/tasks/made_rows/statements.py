"""English questions that take yes or no, as statements."""

import random
import re

from bison_jax.tasks.sharc_dialogue import Turn

_QUESTION = re.compile(
    r"(am|are|is|do|does|did|have|has|was|were|will|can|could|may|should|would) "
    r"(i|you|it|this|they|he|she|there|(?:my|your|the) \w+) (.+?)[\s.?]*",
    re.IGNORECASE,
)
_AS_USER = {"you": "I", "your": "my", "yours": "mine", "yourself": "myself", "you're": "I'm"}
_TO_USER = {"i": "you", "me": "you", "my": "your", "mine": "yours", "myself": "yourself"}
_VERBS = {("I", "are"): "am", ("I", "were"): "was", ("you", "am"): "are", ("you", "was"): "were"}
_SHORT_FORMS = {
    r"\bcan not\b": "can't",
    r"\bwill not\b": "won't",
    r"\b(are|is|do|does|did|have|has|was|were) not\b": r"\1n't",
    r"\bI am\b": "I'm",
}
_LEFT_OUT = 0.4  # of the words after the verb, in a loose statement


def as_clause(question: str, holds: bool = True) -> str | None:
    """As a rule would say it: "Can I stay?" gives "you can stay". None, if the form is another."""
    parts = _declared(question, holds, _TO_USER)
    return " ".join(parts) if parts else None


def as_statement(turn: Turn, draw: random.Random | None = None) -> str | None:
    """As a user would: "Do you live here?" and No give "I do not live here."

    With `draw` words are left out, since a real scenario shares only a few with the rule.
    """
    if turn.label is None or not (parts := _declared(turn.question, turn.label == "yes", _AS_USER)):
        return None
    opening, rest = parts
    if draw:
        words = rest.split()
        longest = max(words, key=len)
        rest = " ".join(word for word in words if word == longest or draw.random() > _LEFT_OUT)
        opening = shortened(opening) if draw.random() < 0.5 else opening
    return capitalized(f"{opening} {rest}.")


def shortened(text: str) -> str:
    for long, short in _SHORT_FORMS.items():
        text = re.sub(long, short, text)
    return text


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def _declared(question: str, holds: bool, persons: dict[str, str]) -> tuple[str, str] | None:
    """The subject with its verb, and the rest."""
    if not (parts := _QUESTION.fullmatch(question.strip())):
        return None

    def turned(text: str) -> str:
        return " ".join(persons.get(word.lower(), word) for word in text.split())

    verb, subject = parts[1].lower(), turned(parts[2].lower())
    verb = _VERBS.get((subject, verb), verb)
    verb = f"{verb} not" if not holds else "" if verb == "do" else verb
    return f"{subject} {verb}".strip(), turned(parts[3])
