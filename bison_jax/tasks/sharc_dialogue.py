"""A row of ShARC, and the two ways to write it as a source."""

from collections.abc import Callable
from typing import NamedTuple

from bison_jax.data.examples import Example
from bison_jax.errors import UserError
from bison_jax.scoring.sharc import FIXED_ANSWERS
from bison_jax.text import fields

LABELS = ("question", "rule", "scenario", "yes", "no")
_REPLIES = dict.fromkeys(("yes", "y", "yeah", "yep"), "yes")
_REPLIES |= dict.fromkeys(("no", "n", "nope", "nah"), "no")


class Turn(NamedTuple):
    question: str
    reply: str

    @property
    def label(self) -> str | None:
        return _REPLIES.get(self.reply.lower().strip(" .!"))


class Dialogue(NamedTuple):
    question: str
    rule: str
    scenario: str
    history: tuple[Turn, ...] = ()
    answer: str | None = None
    id: str | None = None
    evidence: tuple[Turn, ...] = ()  # what the scenario tells: gold annotation, never in a source

    @property
    def decision(self) -> str:
        answer = (self.answer or "").strip().lower()
        return answer if answer in FIXED_ANSWERS else "ask"

    def as_text(self) -> str:
        """The paper's: all parts in a row."""
        turns = (part for turn in self.history for part in turn)
        return " ".join(filter(None, (self.question, self.rule, self.scenario, *turns)))

    def as_fields(self) -> str:
        """A line for each part. A follow-up question has its reply as its label."""
        parts = list(zip(LABELS, self[:3], strict=False))
        for turn in self.history:
            if turn.label is None:
                raise UserError(f"Row {self.id} has the reply {turn.reply!r}. Give Yes or No.")
            parts.append((turn.label, turn.question))
        return fields.as_text(parts)

    def as_example(self, write: "Write") -> Example:
        last = self.history[-1].label if self.history else "no history"
        return Example(write(self), self.answer, self.id, f"{last}, {bool(self.scenario.strip())}")


Write = Callable[[Dialogue], str]
