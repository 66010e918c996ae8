"""What fewer than three training rows hold cannot be read from a model's files."""

import json

import numpy as np
import pytest
from support import VOCABULARY, WORDS, as_in_the_paper, write_table

import bison_jax
from bison_jax.tasks import load_splits
from bison_jax.training.running import vocabulary
from bison_jax.training.running.guide import learn_guide
from bison_jax.training.running.preparing import choose_and_prepare, starting_point

COMMON = [(f"{a} b c", f"{a} d d") for a in "abc" for _ in range(80)]
# "j" and "k" are secrets of two rows, and "l" is in none.
SECRETS = [("a j j j", "a d d"), ("a j", "a k k k"), ("b c", "k d d")]


def with_rows(config, folder, rows):
    config.data.train = write_table(folder / "train.csv", [("source", "target"), *rows])
    config.data.dev = config.data.test = None
    config.data.eval_limit, config.train.epochs = 0, 1
    return config


@pytest.mark.parametrize("kind", ["pairs", "paper", "encoder_decoder"])
def test_a_rare_token_is_like_one_that_no_row_holds(config, tmp_path, kind):
    config = with_rows(
        config if kind == "pairs" else as_in_the_paper(config), tmp_path, COMMON + SECRETS
    )
    if kind == "encoder_decoder":
        config.model.kind, config.model.layers = kind, 1
    bison_jax.train_and_evaluate(config, tmp_path / "run")
    model, before = bison_jax.load(tmp_path / "run"), starting_point(config).initial_params()
    parts = [(before, model.params)] if "words" in before else []
    parts += [(before[x], model.params[x]) for x in before if "words" in before[x]]
    for old, new in parts:
        has_moved = (old["words"]["embedding"] != np.array(new["words"]["embedding"])).any(axis=1)
        if "head" in old:
            has_moved |= old["head"]["bias"] != np.array(new["head"]["bias"])
        assert {WORDS[i] for i in np.flatnonzero(has_moved[: len(WORDS)])} == set("abcd")
    assert parts
    if kind == "pairs":
        ids = json.loads((tmp_path / "run/model/vocabulary.json").read_text())["ids"]
        assert [VOCABULARY[i] for i in ids if i < len(VOCABULARY)] == ["d", "[SEP]"]
        assert not (tmp_path / "run/model/spelling.json").exists()
        assert np.isfinite(model.score(["a"], ["k l"])[0].score)  # in bytes


def test_the_guide_counts_rows_and_not_places():
    def guesses(rows):
        return set(
            learn_guide([[15, 1, 12]] * rows, [[7] * 9] * rows, np.arange(rows))[0][:, 1].tolist()
        )

    assert (guesses(2), guesses(3)) == (set(), {7})


def test_the_head_grows_by_the_first_tokens_where_dev_needs_others(config, tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "_SMALLEST_GROWTH", 4)
    config = with_rows(config, tmp_path, COMMON)

    def head(dev_target):
        config.data.dev = write_table(
            tmp_path / "dev.csv", [("source", "target"), ("a", dev_target)]
        )
        ids = choose_and_prepare(config, load_splits(config.data)).model.codec.vocabulary
        return "".join(WORDS[i] for i in ids if i < len(WORDS))

    assert (head("a d"), head("a f")) == ("d", "abcdefgh")
