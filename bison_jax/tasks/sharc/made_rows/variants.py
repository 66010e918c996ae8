"""This module changes a row in ways that leave its decision as it is."""

import random
from collections import defaultdict
from collections.abc import Sequence

from bison_jax.tasks.sharc.dialogue import Dialogue
from bison_jax.tasks.sharc.made_rows.statements import as_statement

_FOREIGN_SCENARIO_CHANCE = 0.55  # that a row without a scenario gets one from another rule
_STATE_FOLLOW_UP_CHANCE = 0.25  # that one more follow-up moves into the scenario
_LOOSE_STATEMENT_CHANCE = 0.7  # that it is stated with words left out


class RowVarier:
    """A varier changes rows at random, with scenarios and questions from other rows."""

    def __init__(self, rows: Sequence[Dialogue], rng: random.Random) -> None:
        self._rows = rows
        self._rng = rng
        self._relevant_rows = [row for row in rows if row.decision != "irrelevant"] or rows
        # A scenario is lent only if it bears on its own rule, so that the model cannot learn by
        # heart which ones never matter. If there is no such scenario, any is lent.
        with_scenario = [row for row in rows if row.scenario.strip()] or rows
        self._scenario_rows = [row for row in with_scenario if row.evidence] or with_scenario

    def vary(self, row: Dialogue) -> Dialogue:
        """Returns a variant of the row, which may be the row itself."""
        rng = self._rng
        if row.decision == "irrelevant":
            return self._with_foreign_question(row)
        if not row.scenario.strip() and rng.random() < _FOREIGN_SCENARIO_CHANCE:
            row = self._with_foreign_scenario(row)
        while row.history and not row.evidence and rng.random() < _STATE_FOLLOW_UP_CHANCE:
            row = self._with_follow_up_in_scenario(row)
        return row

    def _with_foreign_question(self, row: Dialogue) -> Dialogue:
        """Gives an irrelevant row a question and a rule that do not belong together."""
        question_row = self._rng.choice(self._relevant_rows)
        rule_row = self._rng.choice(self._rows)
        if question_row.rule == rule_row.rule or question_row.question == rule_row.question:
            return row
        return row._replace(question=question_row.question, rule=rule_row.rule)

    def _with_foreign_scenario(self, row: Dialogue) -> Dialogue:
        """Gives the row a scenario that says nothing about its rule."""
        lender = self._rng.choice(self._scenario_rows)
        return row._replace(scenario=lender.scenario if lender.rule != row.rule else "")

    def _with_follow_up_in_scenario(self, row: Dialogue) -> Dialogue:
        """Takes a follow-up out of the history, and states it before or after the scenario."""
        rng = self._rng
        moved = rng.choice(row.history)
        is_loose = rng.random() < _LOOSE_STATEMENT_CHANCE
        statement = as_statement(moved, rng if is_loose else None)
        if statement is None:
            return row
        sentences = rng.sample([row.scenario, statement], 2)
        history = tuple(follow_up for follow_up in row.history if follow_up != moved)
        return row._replace(scenario=" ".join(sentences).strip(), history=history)


def retell_scenarios(rows: Sequence[Dialogue]) -> list[list[Dialogue]]:
    """Returns a list for each row with evidence: its scenario in each dialogue that it fits."""
    rows_without_evidence = defaultdict(list)
    for row in rows:
        if not row.evidence:
            rows_without_evidence[row.rule, row.question].append(row)
    return [
        _retell(row, rows_without_evidence[row.rule, row.question]) for row in rows if row.evidence
    ]


def _retell(scenario_row: Dialogue, others: list[Dialogue]) -> list[Dialogue]:
    """Returns the row, and others of its rule with its scenario for the follow-ups it settles."""
    facts = set(scenario_row.evidence)
    settled_questions = {fact.question for fact in facts}
    retellings = [scenario_row]
    for other in others:
        settled = {turn for turn in other.history if turn.question in settled_questions}
        agrees_with_scenario = bool(settled) and settled <= facts
        if agrees_with_scenario and other.answer not in settled_questions:
            history = tuple(turn for turn in other.history if turn not in settled)
            retellings.append(scenario_row._replace(history=history, answer=other.answer))
    return list(dict.fromkeys(retellings))
