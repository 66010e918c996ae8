"""More training rows are made for ShARC, and each must have the right answer."""

import itertools
import random
import re

import pytest

from bison_jax.tasks.sharc import made_rows
from bison_jax.tasks.sharc.dialogue import Dialogue, FollowUp
from bison_jax.tasks.sharc.made_rows import renaming, statements, variants
from bison_jax.tasks.sharc.made_rows.composing import RuleComposer
from bison_jax.tasks.sharc.made_rows.rule_parts import Condition, RuleFrame, collect_parts
from bison_jax.tasks.sharc.made_rows.wording import write_rule

BEES = "Do you keep bees?"
HIVE = "Is your hive red?"
HENS = "Any hens?"
GOATS = "Any goats?"
HISTORY = (FollowUp(BEES, "Yes"), FollowUp(HIVE, "no."))


def dialogues(question, rule, questions, leading_on, grants=True):
    """Yields every row of a list whose questions go on while the reply is `leading_on`."""
    other = {"Yes": "No", "No": "Yes"}
    for count, asked in enumerate(questions):
        history = tuple(FollowUp(earlier, leading_on) for earlier in questions[:count])
        yield Dialogue(question, rule, "", history, asked)
        deciding_replies = [other[leading_on]]
        if asked == questions[-1]:
            deciding_replies.append(leading_on)
        for reply in deciding_replies:
            answer = reply if grants else other[reply]
            yield Dialogue(question, rule, "", (*history, FollowUp(asked, reply)), answer)


SELLING = "You must:\n* keep bees\n* have a red hive"
BANNED = "# Pens\nStalls stay shut. It is banned for:\n* hens\n* goats"
ROWS = [
    *dialogues("Can I sell honey?", SELLING, [BEES, HIVE], "Yes"),
    *dialogues("May I enter?", BANNED, [HENS, GOATS], "No", grants=False),
]
WITH_EVIDENCE = Dialogue(
    "Can I sell honey?",
    SELLING,
    "Mine swarm.",
    answer=HIVE,
    id="told",
    evidence=(FollowUp(BEES, "Yes"),),
)


@pytest.mark.parametrize(
    ("turn", "statement"),
    [
        (HISTORY[0], "I keep bees."),
        (HISTORY[1], "My hive is not red."),
        (FollowUp("Are you on your own?", "No"), "I am not on my own."),
        (FollowUp("Do you earn (in all) 5%?", "No"), "I do not earn (in all) 5%."),
        (FollowUp("Any bees?", "Yes"), None),
    ],
)
def test_a_turn_becomes_a_statement(turn, statement):
    assert statements.as_statement(turn) == statement


def test_a_loose_statement_keeps_its_negation_and_its_longest_word():
    turn = FollowUp("Do you own an apiary here?", "No")
    rng = random.Random(0)
    made = {statements.as_statement(turn, rng) for _ in range(400)}
    assert {"I don't apiary.", "I do not own an apiary here."} <= made
    assert all(re.match(r"I (do not|don't) .*apiary", statement) for statement in made)


def test_a_users_question_becomes_a_rules_clause():
    assert statements.as_clause("Am I owed my pay?") == "you are owed your pay"
    assert statements.as_clause("Can I stay?", holds=False) == "you can not stay"


def test_variants_keep_the_answer_and_all_that_was_said():
    rows = [
        Dialogue("May I?", "Bees.", "", HISTORY, "Yes"),
        Dialogue("Must I?", "Hens.", "I have a hen.", (), "Is it brown?"),
        Dialogue("Can I?", "Bees.", "", (), "Irrelevant"),
    ]
    varier = variants.RowVarier(rows, random.Random(0))
    made = [varier.vary(row) for row in rows * 50]
    assert [row.answer for row in made] == [row.answer for row in rows] * 50
    for row in made[::3]:
        assert HISTORY[0] in row.history or re.search(r"I keep", row.scenario)
        assert HISTORY[1] in row.history or re.search(r"My hive (is not|isn't) red", row.scenario)
    assert {len(row.history) for row in made[::3]} == {0, 1, 2}
    assert any("hen" in row.scenario for row in made[::3])
    assert {row[:2] for row in made[2::3]} == {
        ("Can I?", "Bees."),
        ("May I?", "Hens."),
        ("Must I?", "Bees."),
    }


def test_a_scenario_is_retold_in_the_dialogues_that_agree_with_it():
    (retellings,) = variants.retell_scenarios([*ROWS, WITH_EVIDENCE])
    assert {row.scenario for row in retellings} == {"Mine swarm."}
    assert [(row.history, row.answer) for row in retellings] == [
        ((), HIVE),
        ((FollowUp(HIVE, "No"),), "No"),
        ((FollowUp(HIVE, "Yes"),), "Yes"),
    ]


def test_a_lists_logic_is_read_off_its_dialogues():
    parts = collect_parts(ROWS)
    assert parts.frames == [
        RuleFrame("Can I sell honey?", "You must:\n", needs_all=True, grants=True),
        RuleFrame("May I enter?", BANNED.split("*")[0], needs_all=False, grants=False),
    ]
    assert set(parts.items[False]) == {Condition("hens", HENS), Condition("goats", GOATS)}
    mixed = Dialogue("May I enter?", BANNED, "", (FollowUp(HENS, "Yes"),), GOATS)
    assert collect_parts([*ROWS, mixed]).frames == parts.frames[:1]


def answers_by_reading(row):
    """Returns the answers that a composed rule's own words allow."""
    rule = row.rule.lower().replace("n’t", " not")
    replies = {turn.question: turn.label for turn in (*row.history, *row.evidence)}
    stated = {BEES: "keep bees", HIVE: "hive", HENS: "* hens", GOATS: "* goats"}
    plain = re.sub(r"( (any|all) of the following)?:\n\*", "", rule)
    negated = {BEES: "not keep" in plain, HIVE: "not red" in plain}
    questions = [question for question, words in stated.items() if words in rule + plain]
    met = []  # for each condition that has a reply
    for question in questions:
        if question in replies:
            meeting_reply = "no" if negated.get(question) else "yes"
            met.append(replies[question] == meeting_reply)

    needs_all = not re.search(r"\b(or|any|one|either|banned)\b", rule)
    is_settled = not all(met) if needs_all else any(met)
    if not is_settled and len(met) < len(questions):
        return set(questions) - set(replies)
    applies = all(met) if needs_all else any(met)
    is_denying = bool(re.search(r"banned|you (can?|may) not", rule))
    return {"Yes" if applies != is_denying else "No"}


def test_a_composed_row_has_the_answer_that_its_rule_gives():
    composer = RuleComposer([*ROWS, WITH_EVIDENCE], random.Random(0))
    made = [composer.compose() for _ in range(600)]
    for row in made:
        assert row.answer in answers_by_reading(row), row
    assert {row.answer for row in made} == {"Yes", "No", BEES, HIVE, HENS, GOATS}
    assert {row.scenario for row in made} == {"", "Mine swarm."}


def test_words_that_all_conditions_start_with_may_be_said_once():
    frame = RuleFrame("Can I stay?", "you can stay", needs_all=True, grants=True)
    rng = random.Random(0)
    rules = {write_rule(frame, ["you are tall", "you keep bees"], rng) for _ in range(300)}
    assert "You can stay but you must:\n* be tall\n* keep bees" in rules
    assert "If you are tall and keep bees, you can stay." in rules
    assert "You can stay if you are tall and you keep bees." in rules
    rules = {write_rule(frame, ["your hive is red", "your hen is old"], rng) for _ in range(100)}
    assert all("your hen is old" in rule for rule in rules)


def test_a_reply_that_leads_on_does_not_give_the_answer_away():
    composer = RuleComposer(ROWS, random.Random(0))
    composed = [composer.compose() for _ in range(600)]
    made = [row for row in composed if row.history]
    assert 0.2 < sum(row.decision == "ask" for row in made) / len(made) < 0.6


def test_a_scenario_can_overturn_the_replies_before_it():
    composer = RuleComposer([*ROWS, WITH_EVIDENCE], random.Random(0))
    composed = [composer.compose() for _ in range(600)]
    made = [row for row in composed if row.scenario and row.history]
    any_of = [row for row in made if re.search(r"\b(or|any|one|either)\b", row.rule)]
    assert any(row.history[-1].reply == "No" and row.answer == "Yes" for row in any_of)
    for row in made:
        assert BEES not in [turn.question for turn in row.history]


def test_a_foreign_scenario_is_one_that_bears_on_its_own_rule():
    idle = Dialogue("Can I sell honey?", SELLING, "I like tea.", (), BEES)
    varier = variants.RowVarier([*ROWS, WITH_EVIDENCE, idle], random.Random(0))
    assert {varier.vary(ROWS[-1]).scenario for _ in range(50)} == {"", WITH_EVIDENCE.scenario}


def test_a_word_that_the_scenario_paraphrases_is_not_renamed():
    substitutes = {"bees": ["fees"], "hive": ["five"]}
    rng = random.Random(0)
    rules = {renaming.rename_words(WITH_EVIDENCE, substitutes, rng).rule for _ in range(50)}
    assert rules == {SELLING, SELLING.replace("hive", "five")}
    quoting = WITH_EVIDENCE._replace(scenario="My bees swarm.")
    assert any(
        "fees" in renaming.rename_words(quoting, substitutes, rng).scenario for _ in range(50)
    )


def test_a_rare_word_is_renamed_in_all_parts_alike():
    animals = ["".join(letters) + "ing" for letters in itertools.product("bcdfgh", "aeiouy")]
    rows = [
        Dialogue(
            f"Is {name} legal?", f"{name.title()} needs papers.", "", (), f"Any {name} papers?"
        )
        for name in animals
    ]
    substitutes = renaming.rare_word_substitutes({row.rule for row in rows})
    rng = random.Random(0)
    made = [renaming.rename_words(row, substitutes, rng) for row in rows]
    names = [row.question.split()[1] for row in made]
    assert names != animals
    assert set(names) <= set(animals)
    assert made == [rows[animals.index(name)] for name in names]


@pytest.mark.parametrize(
    "rows", [[*ROWS, WITH_EVIDENCE], [Dialogue("Wie?", "So.", "", (), "Irrelevant")]]
)
def test_as_many_are_made_as_asked_and_the_same_for_a_seed(rows):
    made = made_rows.make_rows(rows, 3, seed=0)
    assert len(made) == 3 * len(rows)
    assert made == made_rows.make_rows(rows, 3, seed=0)
