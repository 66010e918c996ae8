"""A model of few edits sees the characters within a token, and can write words like its rows'."""

import jax
import numpy as np
import pytest
from support import TINY

import bison_jax
from bison_jax.codec.characters import NO_CHARACTER, PLACES
from bison_jax.config import with_values
from bison_jax.data.batches import pad
from bison_jax.method.passes import Query, by_token
from bison_jax.training.running import vocabulary
from bison_jax.training.running.preparing import starting_point


@pytest.fixture(scope="module")
def start():
    keys = {"model.name": TINY, "model.character_pointer": True}
    keys |= {"data.max_source_length": 8, "data.max_target_length": 8}
    return starting_point(with_values(bison_jax.Config(), keys))


def tokens_of(start, text):
    return start.model.codec.tokenizer.encode_word(text)


def test_a_token_has_its_first_and_its_last_characters(start):
    codec = start.model.codec
    pdf, year = tokens_of(start, "pdf 1986")
    assert codec.character_tokens[year].tolist() == tokens_of(start, "1 9 8 6 6 8 9 1")
    assert codec.character_tokens[pdf].tolist() == [
        *tokens_of(start, "p d f"),
        NO_CHARACTER,
        *tokens_of(start, "f d p"),
        NO_CHARACTER,
    ]
    assert (codec.character_tokens[list(codec.special)] == NO_CHARACTER).all()


def test_pointing_at_a_character_favours_each_token_by_its_likeness_to_it(start):
    network = start.model.network
    special = start.model.codec.special
    params = start.initial_params()
    sources = pad([[special.cls, *tokens_of(start, "1986"), special.sep]], 1, 8)

    @jax.jit
    def first_logits(params):
        query = Query(np.array([[special.mask]]), np.ones((1, 1), bool), np.zeros((1, 1), int))
        prediction = network.run_pass(params, sources, query, None).prediction
        return by_token(prediction.logits[0], prediction.tokens[0], network.config.vocab_size)[0]

    words = np.array(tokens_of(start, "one two six nine sixty river the 6 8"))

    def logits_at(place):
        params["characters"]["place"]["bias"] = 20.0 * (np.arange(PLACES + 1) == place)
        return first_logits(params)[words]

    embeddings = start.pretrained_embeddings()
    for place, character in [(0, "1"), (PLACES // 2, "6")]:
        gains = logits_at(place) - logits_at(PLACES)  # The last place is that of no character.
        likeness = embeddings[words] @ embeddings[tokens_of(start, character)[0]]
        assert np.corrcoef(gains, likeness)[0, 1] > 0.999


def test_the_words_of_a_head_bring_their_like(start):
    words = tokens_of(start, "fourth ninth")
    found = vocabulary._neighbours(start.model.codec, words, start.pretrained_embeddings())
    assert set(tokens_of(start, "sixth eighth")) <= found
    assert not found & set(tokens_of(start, "river [SEP]"))
