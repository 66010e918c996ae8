import json
import math
import re
import string

import numpy as np
import pytest
from support import CASES, write_table

from bison_jax import get_config
from bison_jax.data.examples import Example, ReadRequest
from bison_jax.scoring import bleu, lookup, sharc, tally
from bison_jax.tasks import sharc as sharc_data
from bison_jax.training.judging import selection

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
    gold = [[row.target] for row in sharc_data.read(str(real_data / "sharc"), ReadRequest())]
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
    assert "may cover the first 2 rows or" in evaluate("pairs", gold, file, "--limit", 2)[1]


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


def test_the_lookup_has_its_known_scores_on_dailydialog(real_data, known_scores, evaluate):
    folder, echo = real_data / "dailydialog", known_scores / "dailydialog_echo.txt"
    scores, _ = evaluate("dailydialog", folder / "test.zip", echo, "--train", folder / "train.zip")
    found = [scores["lookup"][f"precision_{n}"] for n in (1, 2, 3, 4)] + [
        scores["lookup"]["bleu_4"]
    ]
    assert found == pytest.approx([44.1, 31.6, 29.8, 28.9, 31.0], abs=0.06)
    assert scores["novel"]["examples"] == 729
    assert scores["lookup"]["novel"]["bleu_4"] == pytest.approx(4.0, abs=0.06)


def test_the_lookup_equals_a_dense_one_however_it_is_chunked(monkeypatch):
    monkeypatch.setattr(lookup, "_CHUNK_SIZE", 7)
    random = np.random.default_rng(0)
    train, asked = (random.poisson(0.5, (size, 26)) for size in (40, 20))
    train[:, 0] = 0  # a token that only the queries have

    def texts(counts):
        return [" ".join(np.repeat(list(string.ascii_lowercase), row)) for row in counts]

    rows = [Example(text, str(number)) for number, text in enumerate(2 * texts(train))]
    found = lookup.nearest(lambda: rows, texts(asked))
    train, asked = (x * np.log(80 / (1 + 2 * (train > 0).sum(axis=0))) for x in (train, asked))
    cosines = asked @ train.T / np.outer(*(np.linalg.norm(x, axis=1) for x in (asked, train)))
    assert found.replies == list(map(str, cosines.argmax(axis=1)))
    np.testing.assert_allclose(found.cosines, cosines.max(axis=1))


def test_an_interval_has_the_binomial_width_and_pairing_narrows_it():
    golds = [["Yes"]] * 400
    first, second = (sharc.tally(["Yes"] * n + ["No"] * (400 - n), golds) for n in (200, 192))
    assert tally.intervals(first)["micro_accuracy"] == pytest.approx([45.1, 54.9], abs=0.6)
    difference = tally.difference(first, second)
    assert difference["micro_accuracy"] == 2
    assert difference["intervals"]["micro_accuracy"] == pytest.approx([0.75, 3.5], abs=0.3)
    assert sharc.confusion(second)["confusion"]["yes"] == {
        "yes": 192,
        "no": 208,
        "irrelevant": 0,
        "more": 0,
    }


def test_evaluate_gives_variety_the_novel_part_and_a_comparison(tmp_path, evaluate, command):
    gold = write_table(tmp_path / "gold.csv", [("source", "target"), ("a b", "x y"), ("q", "z")])
    rows = [("source", "target"), ("A b", "x y"), ("c", "w"), ("d", "w")]
    (tmp_path / "ours.txt").write_text("x x x\n\n")
    (tmp_path / "other.txt").write_text("x y\nz\n")
    more = [
        "--train",
        write_table(tmp_path / "train.csv", rows),
        "--compare",
        tmp_path / "other.txt",
    ]
    scores, _ = evaluate("pairs", gold, tmp_path / "ours.txt", *more)
    assert [scores[key] for key in ("empty", "distinct_1", "distinct_2")] == [50, 33.33, 50]
    assert (scores["novel"]["examples"], scores["lookup"]["precision_1"]) == (1, 50)
    assert scores["difference"]["bleu_1"] == -66.67
    words = ["evaluate", "--task", "pairs", "--gold", gold, "--predictions", tmp_path / "ours.txt"]
    shown = command(*words, *more)[1]
    assert re.search(r"precision_1 +33.33 .* 0.00 +50.00 +0.00 +0.00 +-66.67", shown), shown


def scores_of_case(command, name, *more):
    gold, outputs = (CASES / f"scores/{name}.{ending}" for ending in ("jsonl", "predictions.txt"))
    words = ["evaluate", "--task", "pairs", "--gold", gold, "--predictions", outputs, "--json"]
    return json.loads(command(*words, *more)[1])


def test_sacrebleu_splits_words_as_suits_the_script(command):
    scores = scores_of_case(command, "chinese")
    assert scores["sacrebleu"] > 85 and "tok:zh" in scores["sacrebleu_signature"]
    assert scores_of_case(command, "chinese", "--tokenize", "13a")["sacrebleu"] == 0
    texts = {
        "今日は天気がいい": "char",
        "น้ำเย็น": "char",
        "날씨가 좋다": "13a",
        "It is written 好 in the north": "13a",
    }
    assert {text: bleu.tokenizer_for([[text]]) for text in texts} == texts


def test_pairs_selects_by_a_score_that_sees_marks_and_shows_it_first(command):
    scores, config = scores_of_case(command, "vietnamese"), get_config("pairs")
    assert list(scores)[1] == selection.score_name(config) == "chrf"
    assert scores["chrf"] < 50 and scores["bleu_4"] == 100
    config.data.task = "dailydialog"
    assert selection.score_name(config) == "precision_4"
