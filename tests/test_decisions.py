"""The decision head is tried on pairs whose targets are mostly Yes or No."""

import itertools
import math
import shutil

import pytest
from support import make_config, write_table

import bison_jax
from bison_jax import UserError
from bison_jax.codec import answers

SOURCES = [" ".join(words) for words in itertools.product("abc", "defg", "hijk")]


def target_of(source):
    """Returns a fixed answer for "a" and "b", and otherwise the source's other words."""
    if source.startswith("a"):
        return "Yes"
    if source.startswith("b"):
        return "no "  # Its case and its space must not matter.
    return source[2:]


@pytest.fixture(scope="module")
def deciding(backbone, pairs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deciding")
    config = make_config(backbone, pairs)
    rows = [("source", "target"), *((source, target_of(source)) for source in SOURCES)]
    config.data.train = write_table(folder / "train.csv", rows)
    config.data.dev = None
    config.data.test = None
    config.model.decisions = ["Yes", "No"]
    config.model.dropout = 0.0
    config.train.steps = 250
    config.train.learning_rate = 3e-3
    config.train.checkpoint_every = 250
    config.train.log_every = 250
    config.train.eval_every = 250
    bison_jax.train_and_evaluate(config, folder / "run")
    return folder / "run"


def test_it_answers_as_the_setting_spells_it_and_writes_the_rest(deciding):
    outputs = bison_jax.load(deciding).generate(["c d h", "a e i", "c g k", "b f j"])
    assert [output.text for output in outputs] == ["d h", "Yes", "g k", "No"]


def test_a_score_is_that_of_generation_and_the_choices_share_one_probability(deciding):
    model = bison_jax.load(deciding)
    for output in model.generate(["a e i", "c d h"]):
        (score,) = model.score([output.source], [output.text])
        assert sum(score.log_probs[: len(output.log_probs)]) == pytest.approx(
            sum(output.log_probs), abs=1e-4
        )
    scores = model.score(["l"] * 3, ["Yes", "No", "d h"])
    assert sum(math.exp(sum(score.log_probs)) for score in scores) <= 1 + 1e-5


def test_beams_give_a_fixed_answer_once_and_rank_what_is_written(deciding):
    outputs = bison_jax.load(deciding).generate(["a e i", "c d h"], best=2)
    assert [(output.source, output.sample) for output in outputs] == [
        ("a e i", 0),
        ("c d h", 0),
        ("c d h", 1),
    ]
    assert [output.text for output in outputs[:2]] == ["Yes", "d h"]


def test_a_template_or_a_least_length_makes_it_write(deciding):
    model = bison_jax.load(deciding)
    assert model.generate(["a e i"], template="e _")[0].text.startswith("e")
    assert len(model.generate(["a e i"], min_length=2)[0].token_ids) >= 2


def test_samples_of_a_decision_vary_with_the_temperature_and_repeat_with_the_seed(deciding):
    model = bison_jax.load(deciding)

    def drawn(temperature):
        outputs = model.generate(["a e i"], samples=30, temperature=temperature, seed=3)
        return [output.text for output in outputs]

    assert set(drawn(0.1)) == {"Yes"}
    assert {"Yes", "No"} < set(drawn(100.0))
    assert drawn(100.0) == drawn(100.0)


def test_a_folder_without_the_head_is_refused(deciding, tmp_path):
    shutil.copytree(deciding / "model", tmp_path / "model")
    (file,) = tmp_path.glob("model/decisions-*")
    file.unlink()
    with pytest.raises(UserError, match=r"needs \S+decisions-step-250\.safetensors"):
        bison_jax.load(tmp_path / "model")


def test_the_full_layout_is_refused(config, tmp_path):
    config.model.decisions = "Yes,No"
    config.model.layout = "full"
    with pytest.raises(UserError, match="would see the answer"):
        bison_jax.train_and_evaluate(config, tmp_path)


def test_the_answers_are_a_row_of_csv():
    assert answers.parse('Yes, "No, thanks" ,N/A') == ("Yes", "No, thanks", "N/A")
    assert answers.choices(["Yes", "No, thanks"], ["no,  THANKS", "Yes?"]) == [2, 0]
    for setting in ("Yes,,No", "Yes,yes", " "):
        with pytest.raises(UserError, match="different answers"):
            answers.parse(setting)
