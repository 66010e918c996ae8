import json
import math
import re

import pytest
from support import write_table

from bison_jax.data import sharc as sharc_data
from bison_jax.data.examples import Request
from bison_jax.scoring import bleu, sharc

BLEUS = [f"bleu_{n}" for n in (1, 2, 3, 4)]
SHARC_KEYS = ["micro_accuracy", "macro_accuracy", *BLEUS]


@pytest.fixture
def evaluate(command):
    """The scores, or else the error; and standard error."""

    def run(task, gold, predictions, *more):
        status, output, errors = command(
            "evaluate",
            "--task",
            task,
            "--gold",
            gold,
            "--predictions",
            predictions,
            "--json",
            *more,
        )
        assert status == (0 if output else 2)
        return json.loads(output or "null"), errors

    return run


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sharc_noisy.json", [73.79, 71.82, 84.62, 82.05, 79.84, 78.01]),
        ("sharc_wordpieces.json", [100, 100, 98.90, 98.54, 98.13, 97.75]),
    ],
)
def test_sharc_matches_the_official_evaluator(real_data, known_scores, evaluate, name, expected):
    scores, errors = evaluate("sharc", real_data / "sharc/sharc_dev.json", known_scores / name)
    assert [scores[key] for key in SHARC_KEYS] == expected
    assert ("lacks 42 ids" in errors) == ("noisy" in name)


def test_yes_to_everything_matches_the_official_evaluator(real_data):
    gold = [[row.target] for row in sharc_data.read(str(real_data / "sharc"), Request())]
    scores = sharc.scores(["Yes"] * len(gold), gold)
    assert [scores[key] for key in SHARC_KEYS] == [35.42, 25, 0, 0, 0, 0]


def test_dailydialog_matches_sacrebleu(real_data, known_scores, evaluate):
    gold, echo = real_data / "dailydialog/test.zip", known_scores / "dailydialog_echo.txt"
    scores, _ = evaluate("dailydialog", gold, echo)
    assert [scores[f"precision_{n}"] for n in (1, 2, 3, 4)] == [18.16, 2.77, 0.89, 0.29]
    assert [scores[key] for key in BLEUS] == [18.16, 7.09, 3.55, 1.91]


def test_sharc_scores_by_hand():
    outputs = [" YES ", "Yes.", "no", "Do you sing?", "more"]
    golds = ["Yes", "Yes", "Do you swim?", "Do you swim daily?", "Do you run?"]
    scores = sharc.scores(outputs, [[gold] for gold in golds])
    assert (scores["micro_accuracy"], scores["macro_accuracy"]) == (60, 58.33)
    assert scores["bleu_pairs"] == 1
    assert scores["bleu_1"] == round(100 * math.exp(1 - 5 / 4) * (3 + 1) / (4 + 1), 2)


def test_precisions_have_no_brevity_penalty_and_the_closest_reference_sets_bleus():
    scores = bleu.pairs_scores(["The CAFÉ is"], [["the cafe is open", "a b c d e f g h"]])
    assert (scores["precision_3"], scores["precision_4"], scores["bleu_4"]) == (100, 0, 0)
    assert scores["bleu_1"] == round(100 * math.exp(1 - 4 / 3), 2)
    assert "case:mixed" in scores["sacrebleu_signature"]


def test_empty_outputs_score_zero():
    scores = bleu.pairs_scores(["", "", ""], [["a b"], ["c", "d"], [""]])
    assert {scores[key] for key in [*BLEUS, "precision_1", "sacrebleu", "chrf"]} == {0}


@pytest.fixture
def gold(tmp_path):
    rows = [("id", "source", "target"), (1, "x", "a b"), (2, "y", "c d"), (3, "x", "e f")]
    return write_table(tmp_path / "gold.csv", rows)


def as_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    ("content", "limit", "examples"),
    [
        ("e f\nc d\n", [], 2),
        ("e f\r\nc d\r\ne f", [], 2),
        ("a b\n", ["--limit", 1], 1),
        ("a b\nwrong\na b\n", ["--limit", 1], 1),
        (as_lines({"id": 1, "output": "a b"}, {"source": "y", "output": "c d"}), [], 2),
    ],
)
def test_predictions_come_per_row_or_per_example(gold, evaluate, content, limit, examples):
    (file := gold.with_name("p.txt")).write_bytes(content.encode())
    scores, _ = evaluate("pairs", gold, file, *limit)
    assert (scores["examples"], scores["bleu_2"]) == (examples, 100)


def test_first_rows_are_not_taken_for_first_examples(tmp_path, evaluate):
    rows = [("source", "target"), *((source, source) for source in "aabbc")]
    gold, file = write_table(tmp_path / "gold.csv", rows), tmp_path / "p.txt"
    file.write_text(as_lines(*({"source": source, "output": source} for source in "aab")))
    assert evaluate("pairs", gold, file, "--limit", 2)[0]["bleu_1"] == 100
    assert "--limit 2" in evaluate("pairs", gold, file, "--limit", 3)[1]
    file.write_text("a\na\n")
    assert "not the first rows" in evaluate("pairs", gold, file, "--limit", 2)[1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", "a b\n", "has 1 predictions, but the gold file calls for 2 or 3"),
        ("p.jsonl", as_lines(*[{"source": "x", "output": ""}] * 2), "line 2: the source is not"),
        ("p.jsonl", as_lines(*[{"id": 2, "output": ""}] * 2), "line 1: the id is 2"),
        ("p.txt", as_lines({"text": ""}), "no key 'output'"),
        ("p.jsonl", as_lines({"source": "x", "output": ""}), "cover 1 of the 2 .* --limit 1"),
        ("p.json", json.dumps([{"utterance_id": "9", "answer": ""}]), "not in the gold file"),
        ("p.json", json.dumps([{"utterance_id": "1", "answer": ""}] * 2), "stands twice"),
    ],
)
def test_misaligned_predictions_are_refused(gold, evaluate, name, content, message):
    (file := gold.with_name(name)).write_text(content)
    scores, errors = evaluate("pairs", gold, file)
    assert scores is None
    assert re.search(message, errors)
