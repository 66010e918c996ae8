"""New rules from the parts of real ones, each with a dialogue that follows from its logic.

A few hundred rules can be learnt by heart. These cannot, so the model must learn "and" and "or".
"""

import random
from collections.abc import Sequence
from typing import TypeVar

from bison_jax.tasks.made_rows.rule_parts import Condition, Frame, parts_of
from bison_jax.tasks.made_rows.statements import as_clause
from bison_jax.tasks.made_rows.wording import worded
from bison_jax.tasks.sharc_dialogue import Dialogue, Turn

_T = TypeVar("_T")
_SIZES = (1, 2, 2, 2, 3, 3, 3, 4)  # conditions in a rule
_SHARED_WORDS = (0, 0, 1, 2, 2, 3)
_REAL_FRAME, _REAL_SCENARIO = 0.25, 0.4  # shares of the rules
_DENYING, _NEGATED = 0.2, 0.06  # outcomes with "not", and conditions
# Many rows ask, or else the last reply would give the answer away, as it does in real rows.
_ASKS, _ASKS_AFTER_SCENARIO = 0.45, 0.3


class Composer:
    def __init__(self, rows: Sequence[Dialogue], draw: random.Random):
        self._draw, self._parts = draw, parts_of(rows)
        clauses = self._parts.clauses
        self._clauses = list(clauses.values())
        self._told = [
            row for row in rows if row.evidence and all(x.question in clauses for x in row.evidence)
        ]
        self.has_parts = bool(self._clauses and self._parts.outcomes)

    def row(self) -> Dialogue:
        draw, size = self._draw, self._draw.choice(_SIZES)
        told = draw.choice(self._told) if self._told and draw.random() < _REAL_SCENARIO else None
        facts = told.evidence if told else ()
        if not told and self._parts.frames and draw.random() < _REAL_FRAME:
            frame = draw.choice(self._parts.frames)
            conditions = self._some(self._parts.items[frame.needs_all], size)
            rule = frame.opening + "\n".join(f"* {each.text}" for each in conditions)
        else:
            stated = [self._parts.clauses[turn.question] for turn in facts]
            conditions = list(dict.fromkeys(stated + self._alike(size - len(facts))))
            conditions = [self._maybe_negated(x) for x in self._some(conditions, len(conditions))]
            frame = self._made_frame()
            asides = self._some(self._parts.asides, draw.randrange(3))
            rule = "\n\n".join([*asides, worded(frame, [each.text for each in conditions], draw)])
        history, answer = self._played(frame, conditions, facts)
        scenario = told.scenario if told else ""
        return Dialogue(frame.question, rule, scenario, history, answer, evidence=facts)

    def _played(
        self, frame: Frame, conditions: list[Condition], facts: Sequence[Turn]
    ) -> tuple[tuple[Turn, ...], str]:
        """A history, and the answer that it and the facts lead to."""
        draw, replies = self._draw, {turn.question: turn.label for turn in facts}
        if_settled, if_not = ("No", "Yes") if frame.needs_all == frame.grants else ("Yes", "No")

        def leading_on(condition: Condition) -> str:
            return "yes" if frame.needs_all == (condition.meeting_reply == "yes") else "no"

        def history(asked: list[Condition]) -> tuple[Turn, ...]:
            return tuple(Turn(each.question, leading_on(each).title()) for each in asked)

        untold = [each for each in conditions if each.question not in replies]
        for place, each in enumerate(conditions):
            if replies.get(each.question) not in (None, leading_on(each)):
                # The replies before it point to the other answer, so the scenario must be read.
                return history([x for x in conditions[:place] if x in untold]), if_settled
        asks = draw.random() < (_ASKS_AFTER_SCENARIO if facts else _ASKS)
        if not untold or (not asks and draw.random() < 0.5):
            return history(untold), if_not
        # The later of two places, since real rows teach the first question well enough.
        place = max(draw.randrange(len(untold)) for _ in range(2))
        before, last = history(untold[:place]), untold[place]
        if asks:
            return before, last.question
        settling = Turn(last.question, "No" if leading_on(last) == "yes" else "Yes")
        return (*before, settling), if_settled

    def _made_frame(self) -> Frame:
        question, grants = self._draw.choice(self._parts.outcomes), self._draw.random() > _DENYING
        outcome = as_clause(question, holds=grants) or ""
        return Frame(question, outcome, needs_all=self._draw.random() < 0.5, grants=grants)

    def _alike(self, count: int) -> list[Condition]:
        """Conditions that start with the same words, as those of a real rule often do."""
        words = self._draw.choice(self._clauses).text.split()
        start = " ".join(words[: self._draw.choice(_SHARED_WORDS)])
        alike = [each for each in self._clauses if each.text.startswith(start)]
        return self._some(alike if len(alike) >= count else self._clauses, count)

    def _maybe_negated(self, condition: Condition) -> Condition:
        if self._draw.random() > _NEGATED:
            return condition
        return Condition(as_clause(condition.question, holds=False) or "", condition.question, "no")

    def _some(self, items: Sequence[_T], count: int) -> list[_T]:
        return self._draw.sample(items, max(0, min(count, len(items))))
