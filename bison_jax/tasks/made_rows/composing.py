"""New rules from the parts of real ones, each with a dialogue that follows from its logic.

A few hundred rules can be learnt by heart. These cannot, so the model must learn "and" and "or".
"""

import random
from collections.abc import Sequence
from typing import TypeVar

from bison_jax.tasks.made_rows.rule_parts import Condition, Frame, parts_of
from bison_jax.tasks.made_rows.statements import as_clause, capitalized, shortened
from bison_jax.tasks.sharc_dialogue import Dialogue, Turn

_T = TypeVar("_T")
_SIZES = (1, 2, 2, 2, 3, 3, 4)  # conditions in a rule
_REAL_FRAME, _REAL_SCENARIO, _LIST = 0.35, 0.35, 0.5  # shares of the rules
_DENYING, _NEGATED = 0.2, 0.06  # outcomes with "not", and conditions
_ASKS, _DECIDES = 0.22, 0.3  # at each open condition: the row ends here; the reply settles it
_LIST_OPENINGS = {
    True: ("if all of the following apply", "if you meet all of these conditions", "only if"),
    False: ("if any of the following apply", "if one of these is true", "if either"),
}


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
            conditions = list(dict.fromkeys(stated + self._some(self._clauses, size - len(facts))))
            conditions = [self._maybe_negated(x) for x in self._some(conditions, len(conditions))]
            frame = self._made_frame()
            rule = self._worded(frame, [each.text for each in conditions])
        history, answer = self._played(frame, conditions, facts)
        scenario = told.scenario if told else ""
        return Dialogue(frame.question, rule, scenario, history, answer, evidence=facts)

    def _played(
        self, frame: Frame, conditions: list[Condition], facts: Sequence[Turn]
    ) -> tuple[tuple[Turn, ...], str]:
        """A history, and the answer that it and the facts lead to."""
        draw, replies = self._draw, {turn.question: turn.label for turn in facts}
        history: list[Turn] = []
        is_met = frame.needs_all
        for each in sorted(conditions, key=lambda each: each.question not in replies):
            if each.question in replies:
                is_met = replies[each.question] == each.meeting_reply
            elif draw.random() < _ASKS:
                return tuple(history), each.question
            else:
                is_met = frame.needs_all != (draw.random() < _DECIDES)
                says_yes = is_met == (each.meeting_reply == "yes")
                history.append(Turn(each.question, "Yes" if says_yes else "No"))
            if is_met != frame.needs_all:
                break
        return tuple(history), "Yes" if is_met == frame.grants else "No"

    def _made_frame(self) -> Frame:
        question, grants = self._draw.choice(self._parts.outcomes), self._draw.random() > _DENYING
        outcome = as_clause(question, holds=grants) or ""
        return Frame(question, outcome, needs_all=self._draw.random() < 0.5, grants=grants)

    def _worded(self, frame: Frame, texts: list[str]) -> str:
        draw, joint = self._draw, "and" if frame.needs_all else "or"
        before = self._some(self._parts.asides, draw.randrange(3))
        if draw.random() < _LIST:
            opening = draw.choice(_LIST_OPENINGS[frame.needs_all])
            if draw.random() < 0.3 and len(texts) > 1:
                opening, texts = "if", [*texts[:-2], f"{texts[-2]}, {joint}", texts[-1]]
            rule = "\n* ".join([f"{frame.opening} {opening}:", *texts])
        else:
            clauses = f" {joint} ".join(filter(None, [", ".join(texts[:-1]), texts[-1]]))
            rule = draw.choice(
                [f"{frame.opening} if {clauses}.", f"if {clauses}, {frame.opening}."]
            )
        rule = shortened(rule).replace("'", "’") if draw.random() < 0.7 else rule
        return "\n\n".join([*before, capitalized(rule)])

    def _maybe_negated(self, condition: Condition) -> Condition:
        if self._draw.random() > _NEGATED:
            return condition
        return Condition(as_clause(condition.question, holds=False) or "", condition.question, "no")

    def _some(self, items: Sequence[_T], count: int) -> list[_T]:
        return self._draw.sample(items, max(0, min(count, len(items))))
