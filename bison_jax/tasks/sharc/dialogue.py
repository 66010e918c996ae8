"""A dialogue is a row of ShARC. There are two ways to write it as a source."""

from collections.abc import Callable
from typing import NamedTuple

from bison_jax.data.examples import Example
from bison_jax.errors import UserError
from bison_jax.scoring.sharc import FIXED_ANSWERS
from bison_jax.text import fields

LABELS = ("question", "rule", "scenario", "yes", "no")  # of the fields

_YES_REPLIES = ("yes", "y", "yeah", "yep")
_NO_REPLIES = ("no", "n", "nope", "nah")


class FollowUp(NamedTuple):
    """A follow-up is a question that the user was asked, with the user's reply."""

    question: str
    reply: str

    @property
    def label(self) -> str | None:
        """This is "yes" or "no", or None if the reply is neither."""
        reply = self.reply.lower().strip(" .!")
        if reply in _YES_REPLIES:
            return "yes"
        if reply in _NO_REPLIES:
            return "no"
        return None


class Dialogue(NamedTuple):
    question: str  # the user's
    rule: str
    scenario: str  # the user's situation, which may be empty
    history: tuple[FollowUp, ...] = ()
    answer: str | None = None  # Yes, No, Irrelevant, or the next follow-up question
    id: str | None = None
    # The follow-ups that the scenario settles. This is gold annotation, and never in a source.
    evidence: tuple[FollowUp, ...] = ()

    @property
    def decision(self) -> str:
        """This is "yes", "no", "irrelevant", or "ask" if the answer is a follow-up question."""
        answer = (self.answer or "").strip().lower()
        return answer if answer in FIXED_ANSWERS else "ask"

    def as_text(self) -> str:
        """Writes all parts one after another, as the paper does."""
        parts = [self.question, self.rule, self.scenario]
        for follow_up in self.history:
            parts += [follow_up.question, follow_up.reply]
        return " ".join(part for part in parts if part)

    def as_fields(self) -> str:
        """Writes a line for each part. A follow-up question has its reply as its label."""
        parts = [("question", self.question), ("rule", self.rule), ("scenario", self.scenario)]
        for follow_up in self.history:
            if follow_up.label is None:
                raise UserError(f"Row {self.id} has the reply {follow_up.reply!r}. Give Yes or No.")
            parts.append((follow_up.label, follow_up.question))
        return fields.as_text(parts)

    def as_example(self, write: "SourceWriter") -> Example:
        """Returns the example, whose cue is the last reply and whether there is a scenario."""
        last_reply = self.history[-1].label if self.history else "no history"
        has_scenario = bool(self.scenario.strip())
        return Example(write(self), self.answer, self.id, cue=f"{last_reply}, {has_scenario}")


SourceWriter = Callable[[Dialogue], str]  # `Dialogue.as_text` or `Dialogue.as_fields`
