"""This module composes new rules from the parts of real ones, each with a dialogue that follows.

A few hundred rules can be learnt by heart. These cannot, so the model must learn "and" and "or".

A reply to a condition's question either settles the rule or leads on to the next condition. If all
conditions are needed, one that fails settles it. If any one will do, one that is met settles it.
"""

import random
from collections.abc import Sequence
from typing import TypeVar

from bison_jax.tasks.sharc.dialogue import Dialogue, FollowUp
from bison_jax.tasks.sharc.made_rows.rule_parts import Condition, RuleFrame, collect_parts
from bison_jax.tasks.sharc.made_rows.statements import as_clause
from bison_jax.tasks.sharc.made_rows.wording import write_rule

_T = TypeVar("_T")

# One number is drawn from each of these, so a repeated number is likelier.
_CONDITION_COUNTS = (1, 2, 2, 2, 3, 3, 3, 4)
_SHARED_WORD_COUNTS = (0, 0, 1, 2, 2, 3)  # at the start of a rule's conditions

_MAX_ASIDES = 2
_REAL_SCENARIO_CHANCE = 0.4
_REAL_FRAME_CHANCE = 0.25  # for a rule without a scenario
_NEEDS_ALL_CHANCE = 0.5
_DENYING_OUTCOME_CHANCE = 0.2  # as in "you can not stay if ..."
_NEGATED_CONDITION_CHANCE = 0.06

# Many rows ask, or else the last reply would give the answer away, as it does in real rows.
_ASK_CHANCE = 0.45
_ASK_CHANCE_WITH_SCENARIO = 0.3
_UNSETTLED_CHANCE = 0.5  # that every reply leads on, in a row that does not ask


class RuleComposer:
    """A composer makes rows whose rule texts are new."""

    def __init__(self, rows: Sequence[Dialogue], rng: random.Random) -> None:
        self._rng = rng
        self._parts = collect_parts(rows)
        self._clauses = list(self._parts.clauses.values())
        self._scenario_rows = [row for row in rows if self._can_state_evidence(row)]
        self.has_parts = bool(self._clauses and self._parts.outcomes)

    def _can_state_evidence(self, row: Dialogue) -> bool:
        """Returns whether the row has evidence, all of which can become conditions of a rule."""
        has_clauses = all(fact.question in self._parts.clauses for fact in row.evidence)
        return bool(row.evidence) and has_clauses

    def compose(self) -> Dialogue:
        """Returns a new row. The composer must have parts."""
        rng = self._rng
        condition_count = rng.choice(_CONDITION_COUNTS)

        scenario = ""
        evidence: tuple[FollowUp, ...] = ()
        if self._scenario_rows and rng.random() < _REAL_SCENARIO_CHANCE:
            scenario_row = rng.choice(self._scenario_rows)
            scenario = scenario_row.scenario
            evidence = scenario_row.evidence

        if not evidence and self._parts.frames and rng.random() < _REAL_FRAME_CHANCE:
            frame = rng.choice(self._parts.frames)
            conditions = self._sample(self._parts.items[frame.needs_all], condition_count)
            rule = frame.opening + "\n".join(f"* {condition.text}" for condition in conditions)
        else:
            conditions = self._draw_conditions(condition_count, evidence)
            frame = self._draw_frame()
            asides = self._sample(self._parts.asides, rng.randrange(_MAX_ASIDES + 1))
            clauses = [condition.text for condition in conditions]
            rule = "\n\n".join([*asides, write_rule(frame, clauses, rng)])

        history, answer = self._play_dialogue(frame, conditions, evidence)
        return Dialogue(frame.question, rule, scenario, history, answer, evidence=evidence)

    def _draw_frame(self) -> RuleFrame:
        question = self._rng.choice(self._parts.outcomes)
        grants = self._rng.random() > _DENYING_OUTCOME_CHANCE
        needs_all = self._rng.random() < _NEEDS_ALL_CHANCE
        outcome = as_clause(question, holds=grants) or ""
        return RuleFrame(question, outcome, needs_all, grants)

    def _draw_conditions(self, count: int, evidence: Sequence[FollowUp]) -> list[Condition]:
        """Returns the conditions that the evidence is about, and others up to `count`, shuffled."""
        from_evidence = [self._parts.clauses[fact.question] for fact in evidence]
        others = self._draw_similar_clauses(count - len(evidence))
        distinct = list(dict.fromkeys(from_evidence + others))
        shuffled = self._sample(distinct, len(distinct))
        return [self._maybe_negate(condition) for condition in shuffled]

    def _draw_similar_clauses(self, count: int) -> list[Condition]:
        """Returns conditions that start with the same words, as those of a real rule often do."""
        words = self._rng.choice(self._clauses).text.split()
        shared_word_count = self._rng.choice(_SHARED_WORD_COUNTS)
        prefix = " ".join(words[:shared_word_count])
        similar = [clause for clause in self._clauses if clause.text.startswith(prefix)]
        return self._sample(similar if len(similar) >= count else self._clauses, count)

    def _maybe_negate(self, condition: Condition) -> Condition:
        if self._rng.random() > _NEGATED_CONDITION_CHANCE:
            return condition
        negated_text = as_clause(condition.question, holds=False) or ""
        return Condition(negated_text, condition.question, meeting_reply="no")

    def _play_dialogue(
        self, frame: RuleFrame, conditions: list[Condition], evidence: Sequence[FollowUp]
    ) -> tuple[tuple[FollowUp, ...], str]:
        """Returns a history, and the answer that it leads to together with the evidence."""
        rng = self._rng
        settling_denies = frame.needs_all == frame.grants
        answer_if_settled = "No" if settling_denies else "Yes"
        answer_if_unsettled = "Yes" if settling_denies else "No"

        # 1. The scenario may settle the rule. The replies before that condition then point to the
        # other answer, so the scenario must be read.
        scenario_replies = {fact.question: fact.label for fact in evidence}
        open_conditions = []
        for condition in conditions:
            if condition.question not in scenario_replies:
                open_conditions.append(condition)
            elif scenario_replies[condition.question] == _settling_reply(frame, condition):
                return _history_leading_on(frame, open_conditions), answer_if_settled

        # 2. The dialogue may run through all conditions without being settled.
        asks = rng.random() < (_ASK_CHANCE_WITH_SCENARIO if evidence else _ASK_CHANCE)
        if not open_conditions or (not asks and rng.random() < _UNSETTLED_CHANCE):
            return _history_leading_on(frame, open_conditions), answer_if_unsettled

        # 3. Otherwise it stops at a condition, which is the next question or settles the rule.
        # The later of two draws is taken, since real rows teach the first question well enough.
        stop = max(rng.randrange(len(open_conditions)), rng.randrange(len(open_conditions)))
        history = _history_leading_on(frame, open_conditions[:stop])
        last = open_conditions[stop]
        if asks:
            return history, last.question
        settling = FollowUp(last.question, _settling_reply(frame, last).title())
        return (*history, settling), answer_if_settled

    def _sample(self, items: Sequence[_T], count: int) -> list[_T]:
        """Draws `count` of the items in a random order, or all of them if there are fewer."""
        return self._rng.sample(items, max(0, min(count, len(items))))


def _leading_reply(frame: RuleFrame, condition: Condition) -> str:
    """Returns the reply to a condition's question that leads on to the next condition."""
    if frame.needs_all:
        return condition.meeting_reply
    return _opposite(condition.meeting_reply)


def _settling_reply(frame: RuleFrame, condition: Condition) -> str:
    return _opposite(_leading_reply(frame, condition))


def _opposite(reply: str) -> str:
    return "no" if reply == "yes" else "yes"


def _history_leading_on(frame: RuleFrame, conditions: list[Condition]) -> tuple[FollowUp, ...]:
    """Returns a follow-up for each condition, with a reply that leads on."""
    return tuple(
        FollowUp(condition.question, _leading_reply(frame, condition).title())
        for condition in conditions
    )
