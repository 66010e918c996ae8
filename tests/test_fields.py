"""ShARC can be read by its fields. These tests cover its sources, embeddings and shortcuts."""

import json

import numpy as np
import pytest
from etils import epath
from support import VOCABULARY, network_of, write_backbone

import bison_jax
from bison_jax import UserError
from bison_jax.data.batches import Padded
from bison_jax.data.examples import Example
from bison_jax.method.hints.field_signs import FieldSigns
from bison_jax.scoring import sharc as scoring
from bison_jax.tasks.sharc.dialogue import LABELS, Dialogue, FollowUp
from bison_jax.text import fields

HISTORY = (FollowUp("Do you keep bees?", "Yes"), FollowUp("Is your hive red?", "no."))


def test_each_part_has_one_line_and_a_turn_has_its_reply_as_label():
    dialogue = Dialogue("May I?", "# Bees\n\nno: wasps", " ", HISTORY)
    assert dialogue.as_fields().splitlines() == [
        "question: May I?",
        "rule: # Bees no: wasps",
        "yes: Do you keep bees?",
        "no: Is your hive red?",
    ]
    with pytest.raises(UserError, match="Row u1 has the reply 'Perhaps'"):
        Dialogue("Q", "R", "", (FollowUp("Bees?", "Perhaps"),), id="u1").as_fields()


@pytest.mark.parametrize("kind", ["bison", "gpt2"])
def test_the_page_finds_the_tokens_of_fields_in_the_text(kind, backbone, small_gpt2):
    folder = epath.Path(small_gpt2 if kind == "gpt2" else backbone)
    tokenizer = network_of(kind, folder).tokenizer(folder)
    text = "A:  c d \n\n b :d"
    located = fields.located(tokenizer, "ab", text)
    assert [token for token, *_ in located] == fields.encode(tokenizer, "ab", [text])[0]
    assert [text[start:end].strip() for _, start, end in located] == list("A:cdb:d")


def test_a_token_is_told_its_field_and_where_else_its_runs_stand():
    first = 1  # the label of the first kind of field
    second = 2
    sep = 9
    pad = 0
    ids = np.array([8, first, sep, 4, 5, 6, second, sep, 4, 5, 7, 6, sep, pad])
    signs = np.array(FieldSigns((first, second), sep).signs(Padded(ids, np.array(13))), int).T
    assert ["".join(map(str, row)) for row in signs] == [
        "01111100000000",  # in the first field
        "00000011111100",  # in the second
        "00000011111100",  # in the last
        "00000000110100",  # stands in the first too
        "00011100000000",  # in the second too
        "00000000110000",  # likewise, as one of two tokens
        "00011000000000",
        "00000000000000",  # and of three
        "00000000000000",
    ]


def test_the_shortcuts_give_the_commonest_class_of_a_cue():
    def rows(*pairs):
        return [Example("", answer, cue=cue) for cue, answer in pairs]

    train = rows(("y", "Yes"), ("y", "Yes"), ("y", "Why?"), ("n", "No"), ("-", "Yes"))
    gold = rows(("y", "Yes"), ("y", "How?"), ("n", "No"), ("n", "Yes"), ("unseen", "Yes"))
    assert scoring.shortcuts(train, gold, ["No", "What?", "No", "No", "No"]) == {
        "micro_accuracy": 60.0,
        "macro_accuracy": 55.56,
        "model_accuracy_where_wrong": 50.0,
        "wrong_rows": 2,
    }


def sharc_entry(number, reply):
    """Returns an entry whose answer repeats the user's reply, or asks if there is none yet."""
    history = [{"follow_up_question": "g h?", "follow_up_answer": reply}] if reply else []
    return {
        "utterance_id": f"u{number}",
        "question": "i?",
        "snippet": "g h j",
        "scenario": "",
        "history": history,
        "answer": reply or "g h?",
    }


def test_sharc_best_trains_and_is_scored_on_a_sharc_file(tmp_path, command):
    words = [*LABELS, "irrelevant", *VOCABULARY[6:]]
    (write_backbone(tmp_path) / "vocab.txt").write_text("\n".join(words) + "\n")
    entries = [sharc_entry(number, reply) for number, reply in enumerate(["Yes", "No", None] * 5)]
    file = tmp_path / "rows.json"
    file.write_text(json.dumps(entries))
    config = bison_jax.get_config("sharc_best")
    config.model.name = tmp_path
    config.data.train = file
    config.data.test = file
    config.data.max_source_length = 32
    config.data.max_target_length = 6
    config.train.steps = 150
    config.train.learning_rate = 3e-3
    scores = bison_jax.train_and_evaluate(config, tmp_path / "run")["test"]
    assert (scores["micro_accuracy"], scores["bleu_4"]) == (100, 100)

    flags = ("--task", "sharc", "--gold", file, "--train", file, "--model", tmp_path / "run")
    status, shown, _ = command("evaluate", *flags)
    assert status == 0
    assert "shortcuts" in shown
    with pytest.raises(UserError, match="Start each line of a source with one of question: rule:"):
        bison_jax.load(tmp_path / "run").generate(["i? g h j"])
    assert '(["question: ...\\nrule: ...' in (tmp_path / "run/model/README.md").read_text()
