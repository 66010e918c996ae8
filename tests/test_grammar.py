"""Under a grammar, no search writes a token that may not follow the one before it."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import SPECIAL, VOCABULARY

from bison_jax.data.batches import pad
from bison_jax.decoding import guessing, scheduler
from bison_jax.decoding.rules import Grammar, Rules, Sampling
from bison_jax.decoding.searches.beam import BeamSearch
from bison_jax.decoding.searches.uncover import Uncover
from bison_jax.decoding.searches.verify import DraftAndVerify
from bison_jax.decoding.strategies import STRATEGIES
from bison_jax.method.passes import Pass, Prediction
from bison_jax.text.codes import CAPITAL, code_of

CLS, SEP, MASK, PAD = SPECIAL
EXAMPLE_COUNT = 12
SLOT_COUNT = 9

# An output is a list of pairs: a key, a value, a key, a value and so on.
KEY, VALUE, END, OTHER = range(4)
CLASSES = np.full(len(VOCABULARY), OTHER, np.int32)
CLASSES[[0, 1, 2]] = KEY
CLASSES[[3, 4, 5]] = VALUE
CLASSES[SEP] = END
MAY_FOLLOW = np.array(
    [
        [0, 1, 0, 0],  # after a key
        [1, 0, 1, 0],  # after a value
        [0, 0, 0, 0],  # after the end
        [0, 0, 0, 0],  # after any other token
        [1, 0, 0, 0],  # at the start
    ],
    bool,
)
START = len(MAY_FOLLOW) - 1
GRAMMAR = Grammar(CLASSES, MAY_FOLLOW)

LOGITS = np.random.default_rng(0).normal(size=(EXAMPLE_COUNT, SLOT_COUNT, len(VOCABULARY)))
LOGITS = LOGITS.astype(np.float32)


def uncover(grammar=GRAMMAR, sampling=None):
    rules = Rules(SPECIAL, banned=(MASK, CLS, PAD), sampling=sampling, grammar=grammar)
    return Uncover(rules, SLOT_COUNT, STRATEGIES["left_to_right"], SLOT_COUNT, 1, len(VOCABULARY))


def scripted_model(examples, query, cache):
    """Gives each slot its fixed logits, in columns that run against the order of the tokens."""
    logits = jnp.asarray(LOGITS)[examples[:, None], query.read]
    tokens = jnp.tile(jnp.arange(len(VOCABULARY)), (len(logits), 1))
    prediction = Prediction(logits[..., ::-1], tokens[:, ::-1])
    return Pass(prediction, jnp.ones(len(logits), bool), cache)


def decode(search, sources=()):
    run = functools.partial(
        scheduler.decode,
        model=scripted_model,
        sources=jax.device_put(pad(sources, EXAMPLE_COUNT, SLOT_COUNT + 2)),
        keys=jax.random.split(jax.random.key(0), EXAMPLE_COUNT),
        count=EXAMPLE_COUNT,
        row_count=4,
    )
    return jax.device_get(jax.jit(run)(search))


def outputs_of(canvases):
    """Returns the tokens of every hypothesis, with the closing [SEP] where there is one."""
    slot_ids = canvases.slot_ids.reshape(-1, SLOT_COUNT).tolist()
    lengths = canvases.length.ravel()
    return [ids[: length + 1] for ids, length in zip(slot_ids, lengths, strict=True)]


def is_grammatical(tokens):
    classes = [START, *CLASSES[tokens]]
    return all(MAY_FOLLOW[before, after] for before, after in itertools.pairwise(classes))


def best_grammatical_tokens(logits):
    """Does a greedy search under the grammar, in plain Python."""
    tokens = []
    class_before = START
    for slot_logits in logits:
        is_allowed = MAY_FOLLOW[class_before, CLASSES]
        token = int(np.where(is_allowed, slot_logits, -np.inf).argmax())
        tokens.append(token)
        class_before = CLASSES[token]
        if token == SEP:
            break
    return tokens


GREEDY_OUTPUTS = [best_grammatical_tokens(logits) for logits in LOGITS]


def test_the_scripted_model_breaks_the_grammar_unless_it_is_held_to_it():
    outputs = outputs_of(decode(uncover(grammar=None)))
    assert not any(map(is_grammatical, outputs))


def test_greedy_search_takes_the_best_token_that_may_follow():
    assert outputs_of(decode(uncover())) == GREEDY_OUTPUTS


def test_samples_follow_the_grammar():
    outputs = outputs_of(decode(uncover(sampling=Sampling(temperature=3.0, top_k=3))))
    assert all(map(is_grammatical, outputs))
    assert outputs != GREEDY_OUTPUTS


def test_every_beam_follows_the_grammar():
    outputs = outputs_of(decode(BeamSearch(uncover(), length_penalty=1.0, beams=3)))
    assert len(outputs) == 3 * EXAMPLE_COUNT
    assert all(len(tokens) > 2 for tokens in outputs)
    assert all(map(is_grammatical, outputs))


@pytest.mark.parametrize("guesses_are_grammatical", [True, False])
def test_drafts_change_no_output(guesses_are_grammatical):
    # Without a guide the guesses copy the source. They are either the right output, or what the
    # model would write if it were free.
    guesses = GREEDY_OUTPUTS if guesses_are_grammatical else LOGITS.argmax(axis=2).tolist()
    sources = [[CLS, *tokens, SEP] for tokens in guesses]
    search = DraftAndVerify(uncover(), guessing.as_table(guessing.NO_ENTRIES), drafts=3)
    canvases = decode(search, sources)
    assert outputs_of(canvases) == GREEDY_OUTPUTS
    if guesses_are_grammatical:
        assert canvases.steps.sum() < sum(map(len, GREEDY_OUTPUTS)) / 2


def test_the_form_of_the_token_before_does_not_change_its_class():
    slot_ids = jnp.array([code_of(0, CAPITAL), MASK])
    is_banned = GRAMMAR.bans(jnp.array([0, 3, SEP]), jnp.array([1]), slot_ids)
    assert is_banned.tolist() == [[True, False, True]]


def test_an_output_ends_where_no_token_may_follow():
    dead_end = MAY_FOLLOW.copy()
    dead_end[KEY] = False
    outputs = outputs_of(decode(uncover(Grammar(CLASSES, dead_end))))
    assert outputs == [[tokens[0], SEP] for tokens in GREEDY_OUTPUTS]
