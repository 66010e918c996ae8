"""The rule of three counts distinct sources, in every table that is saved with a model."""

import dataclasses
import json

import numpy as np
import pytest
from support import WORDS

from bison_jax.codec.spelled.spelling import Spelling, learn_spelling
from bison_jax.data.examples import Example
from bison_jax.text import json_keys, privacy
from bison_jax.text.codes import token_of
from bison_jax.text.words import Word
from bison_jax.training.running.preparing import choose_and_prepare, prepare

USUAL = [Example(f"{a} {b}", '{"d": "e f"}') for a in "abc" for b in "abc"]
SECRET = '{"j": "k l"}'
SECRET_TOKENS = {WORDS.index(word) for word in "jkl"}
ONE_SOURCE = ["g h", "g h", "G H", " g  h\r\n", "gh", "g\u00a0h"]
THREE_SOURCES = ["g h", "h g", "g g"] * 2


def prepared(config, sources):
    data = {"train": [*USUAL, *(Example(source, SECRET) for source in sources)]}
    return choose_and_prepare(config, data), data


def tables_with_the_secret(run):
    codec = run.model.codec
    guesses = run.model.guide[:, 1]
    tokens_by_table = {
        "head": codec.vocabulary,
        "trained embeddings": run.trainable.tokens[~run.trainable.is_held],
        "phrases": [token_of(code) for phrase in codec.phrases for code in phrase],
        "guide": token_of(guesses[guesses >= 0]),
    }
    return {name for name, tokens in tokens_by_table.items() if SECRET_TOKENS & set(tokens)}


@pytest.mark.parametrize(
    ("phrases", "tables"),
    [(True, {"phrases"}), (False, {"head", "trained embeddings", "guide"})],
)
def test_no_table_holds_what_one_source_repeats(config, phrases, tables):
    config.data.phrases = phrases
    config.data.records = False
    run, data = prepared(config, ONE_SOURCE)
    assert tables_with_the_secret(run) == set()
    assert "j" not in run.model.codec.json_keys
    # The checkpoints of a run that began in format 4 have the shapes of its own tables.
    older = prepare(dataclasses.replace(run.recipe, began_in_format=4), data)
    assert tables_with_the_secret(older) >= tables


def test_a_key_gets_a_token_from_three_sources_and_not_from_one_that_is_repeated(config):
    config.data.records = True
    for sources, is_saved in ((ONE_SOURCE, False), (THREE_SOURCES, True)):
        codec = prepared(config, sources)[0].model.codec
        assert ('"j"' in json.dumps(codec.schema.as_json())) == is_saved
        assert any(WORDS.index("j") in map(token_of, x) for x in codec.phrases) == is_saved


def test_the_spelling_holds_what_three_sources_have_and_not_what_one_repeats(config):
    config.data.exact_text = False
    for sources, is_saved in ((ONE_SOURCE, False), (THREE_SOURCES, True)):
        run, _ = prepared(config, sources)
        assert ("= k" in run.model.codec.spelling.forms) == is_saved


def test_a_key_counts_once_for_all_references_of_a_source():
    targets = ['{"a": 1}'] * 900 + [json.dumps({key: 1}) for key in ("secret", "b")] * 3
    sources = [*map(str, range(900)), "x", "1", "X", "2", "x ", "3"]
    assert json_keys.keys_of(targets, privacy.source_numbers(sources)) == ["a", "b"]


def test_a_pair_of_rows_is_not_counted_again_under_another_table():
    def spelling_of(*texts):
        targets = [[Word(word.lower(), word, True) for word in text.split()] for text in texts]
        return learn_spelling([([], target) for target in targets], Spelling())

    # "= ." is the full stop's own context for its form, and a context of the capital after it.
    assert "= ." not in spelling_of("a = . B", "c = . D").forms
    assert "= ." not in spelling_of("a = . B", "c .", "d .").capitals
    assert "= ." in spelling_of("a = . B", "c = . D", "e = . F").capitals


def test_sources_are_numbered_without_regard_to_case_white_space_or_normal_form():
    numbers = privacy.source_numbers(["Straße é", "b", "STRASSE\te\u0301 ", "strasse e"])
    np.testing.assert_array_equal(numbers, [0, 1, 0, 2])
