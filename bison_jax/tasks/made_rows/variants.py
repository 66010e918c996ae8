"""Changes to a row that leave its decision as it is."""

import random
from collections import defaultdict
from collections.abc import Sequence

from bison_jax.tasks.made_rows.statements import as_statement
from bison_jax.tasks.sharc_dialogue import Dialogue

# How often each change is tried.
_FOREIGN_SCENARIO, _TOLD_TURN = 0.55, 0.25
_LOOSELY = 0.7  # of the told turns


class Varier:
    def __init__(self, rows: Sequence[Dialogue], draw: random.Random):
        self._rows, self._draw = rows, draw
        # Scenarios that bear on a rule of their own, so that none can be learnt by heart as idle.
        with_scenario = [row for row in rows if row.scenario.strip()] or rows
        self._with_scenario = [row for row in with_scenario if row.evidence] or with_scenario
        self._relevant = [row for row in rows if row.decision != "irrelevant"] or rows

    def variant(self, row: Dialogue) -> Dialogue:
        draw = self._draw
        if row.decision == "irrelevant":
            return self._with_foreign_question(row)
        if not row.scenario.strip() and draw.random() < _FOREIGN_SCENARIO:
            other = draw.choice(self._with_scenario)
            row = row._replace(scenario=other.scenario if other.rule != row.rule else "")
        while row.history and not row.evidence and draw.random() < _TOLD_TURN:
            row = self._with_turn_told(row)
        return row

    def _with_turn_told(self, row: Dialogue) -> Dialogue:
        """A turn leaves the history, and the scenario states it."""
        draw = self._draw
        turn = draw.choice(row.history)
        if not (statement := as_statement(turn, draw if draw.random() < _LOOSELY else None)):
            return row
        scenario = " ".join(draw.sample([row.scenario, statement], 2)).strip()
        return row._replace(scenario=scenario, history=tuple(x for x in row.history if x != turn))

    def _with_foreign_question(self, row: Dialogue) -> Dialogue:
        asked, ruled = self._draw.choice(self._relevant), self._draw.choice(self._rows)
        if asked.rule == ruled.rule or asked.question == ruled.question:
            return row
        return row._replace(question=asked.question, rule=ruled.rule)


def retold(rows: Sequence[Dialogue]) -> list[list[Dialogue]]:
    """For each row with `evidence`: its scenario in the dialogues of its rule that it fits."""
    plain = defaultdict(list)
    for row in rows:
        if not row.evidence:
            plain[row.rule, row.question].append(row)

    def with_scenario_of(told: Dialogue) -> list[Dialogue]:
        facts, found = set(told.evidence), [told]
        known = {turn.question for turn in facts}
        for row in plain[told.rule, told.question]:
            covered = {turn for turn in row.history if turn.question in known}
            if covered and covered <= facts and row.answer not in known:
                history = tuple(turn for turn in row.history if turn not in covered)
                found.append(told._replace(history=history, answer=row.answer))
        return list(dict.fromkeys(found))

    return [with_scenario_of(row) for row in rows if row.evidence]
