"""The default model, with all its hints and heads and with random weights, on any short texts.

One pass over the whole sequence, without a cache, is the reference for training and generation.
"""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SPECIAL

import bison_jax
from bison_jax.config import with_values
from bison_jax.data.batches import Batch, pad
from bison_jax.inference.jobs import Job
from bison_jax.method.layouts.stream import StreamLayout
from bison_jax.method.passes import Keys, Query, by_token
from bison_jax.text.codes import code_of, form_of, token_of
from bison_jax.training.running.preparing import starting_point

CLS, SEP, MASK, PAD = SPECIAL
S = 12
T = 6
HEAD = (0, 1, 2)  # The other words can only be copied.

CODES = st.builds(code_of, st.integers(0, 7), st.integers(0, 5))
SOURCES = st.lists(CODES, max_size=S - 2).map(lambda codes: [CLS, *codes, SEP])


@st.composite
def pairs(draw):
    source = draw(SOURCES)
    writable = st.sampled_from([*HEAD, *map(token_of, source[1:-1])])
    target = draw(st.lists(st.builds(code_of, writable, st.integers(0, 5)), max_size=T - 1))
    return source, [*target, SEP]


@pytest.fixture(scope="module")
def model(backbone):
    keys = {"model.name": backbone, "model.slot_layers": 1, "model.character_pointer": True}
    keys |= {"data.max_source_length": S, "data.max_target_length": T}
    start = starting_point(with_values(bison_jax.Config(), keys)).model
    model = start.with_codec(start.codec.with_vocabulary([*HEAD, SEP]))
    random = np.random.default_rng(0)

    def draw(path, leaf):
        return np.float32(random.normal(path[-1].key == "scale", 0.3, leaf.shape))

    return model.with_params(jax.tree.map_with_path(draw, model.network.shapes))


@functools.partial(jax.jit, static_argnums=0)
def whole_pass(network, params, sources, slot_ids):
    query = Query(slot_ids, np.ones((1, T), bool), np.arange(T)[None])
    prediction = network.run_pass(params, sources, query, None).prediction
    logits = by_token(prediction.logits[0], prediction.tokens[0], network.config.vocab_size)
    return jax.nn.log_softmax(logits), prediction.forms(token_of(slot_ids))[0]


def reference(model, source, output):
    """Returns each slot's log-probabilities of the tokens, and of the forms of its own token."""
    slot_ids = np.array([output + [MASK] * (T - len(output))])
    arrays = whole_pass(model.network, model.params, pad([source], 1, S), slot_ids)
    return [np.asarray(array) for array in arrays]


def log_probs_of(model, source, output):
    tokens, forms = reference(model, source, output)
    return [
        tokens[slot, token_of(code)] + forms[slot, form_of(code)]
        for slot, code in enumerate(output)
    ]


@functools.partial(jax.jit, static_argnums=0)
def summed_loss(network, params, batch):
    keys = Keys(jax.random.key(0), None)
    return network.loss(params, batch, keys, bison_jax.Config().placeholders)


def test_the_mask_and_the_positions_are_those_of_the_method():
    # The source has two tokens and one of padding, and there are three slots.
    slots = np.full((1, 3), MASK)
    tokens = StreamLayout().training_sequence(pad([[CLS, SEP]], 1, 3), slots, slots)
    picture = ["".join(".x"[int(sees)] for sees in row) for row in np.asarray(tokens.mask[0])]
    assert picture == [*3 * ["xx...."], "xx.x..", "xx.xx.", "xx.xxx"]
    assert tokens.positions[0, 3:].tolist() == [1, 2, 3]
    assert tokens.segments.tolist() == [[0, 0, 0, 1, 1, 1]]


@given(pairs(), st.data())
def test_a_token_is_seen_by_the_next_slot_and_by_none_up_to_its_own(model, pair, data):
    source, target = pair
    slot = data.draw(st.integers(0, min(len(target), T - 1) - 1))
    changed = [*target[:slot], 11, *data.draw(st.lists(CODES, max_size=T - slot - 1))]
    before, _ = reference(model, source, target)
    after, _ = reference(model, source, changed)
    np.testing.assert_array_equal(before[: slot + 1], after[: slot + 1])
    assert (before[slot + 1] != after[slot + 1]).any()


@given(st.lists(pairs(), min_size=1, max_size=3), st.integers(0, 11))
def test_the_loss_is_that_of_each_pair_alone_whatever_fills_the_batch(model, rows, filler):
    sources, targets = zip(*rows, strict=True)
    batch = Batch(pad(sources, 4, S + 4), pad(targets, 4, T + 2), np.arange(4))
    for ids, lengths in (batch.sources, batch.targets):
        ids[np.arange(ids.shape[1]) >= lengths[:, None]] = filler
    total, count = summed_loss(model.network, model.params, batch)
    assert count == sum(map(len, targets))
    wanted = -sum(sum(log_probs_of(model, *row)) for row in rows)
    assert total == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("drafts", [0, 3])
@settings(max_examples=15)
@given(st.lists(SOURCES, min_size=3, max_size=7), st.integers(0, T))
def test_the_cached_loop_writes_the_best_tokens_of_whole_passes(model, drafts, sources, least):
    decoder = model.decoder(None, 2, drafts=drafts, min_length=least)
    for source, (output,) in zip(sources, decoder.decode(list(map(Job, sources))), strict=True):
        codes = [*output.token_ids, SEP][:T]
        tokens, forms = reference(model, source, codes)
        allowed = np.array(tokens)
        allowed[:least, SEP] = -np.inf
        for slot, code in enumerate(codes):
            assert tokens[slot, token_of(code)] > allowed[slot].max() - 1e-3
            assert code == SEP or forms[slot, form_of(code)] > forms[slot].max() - 1e-3
        assert len(output.token_ids) >= least
        assert output.score == pytest.approx(sum(log_probs_of(model, source, codes)), abs=1e-3)


@settings(max_examples=10)
@given(st.lists(SOURCES, min_size=2, max_size=3))
def test_beams_differ_and_have_the_scores_of_whole_passes(model, sources):
    decoder = model.decoder(None, 1, best=3, length_penalty=0)
    for source, outputs in zip(sources, decoder.decode(list(map(Job, sources))), strict=True):
        wanted = [sum(log_probs_of(model, source, [*x.token_ids, SEP][:T])) for x in outputs]
        scores = [output.score for output in outputs]
        assert scores == pytest.approx(wanted, abs=1e-3)
        assert scores == sorted(scores, reverse=True)
        assert len({tuple(output.token_ids) for output in outputs}) == 3
