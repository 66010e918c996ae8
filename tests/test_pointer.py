"""The cursor, the pointer and the cut vocabulary, against their definitions and each other."""

import functools

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    DESCRIPTION,
    ENCODER,
    SPECIAL,
    decoded,
    decoder_of,
    hiding,
    random_params,
    with_pointer,
)

from bison_jax.codec.spelled import unknown
from bison_jax.data.batches import Batch, Padded, pad
from bison_jax.inference import program
from bison_jax.method import bison
from bison_jax.method.heads import pointer
from bison_jax.method.hints import tracks
from bison_jax.method.hints.cursor_word import CursorWord
from bison_jax.method.layouts.block import BlockLayout
from bison_jax.method.layouts.full import FullLayout
from bison_jax.method.passes import Keys, Query, by_token
from bison_jax.method.placeholders import Draw
from bison_jax.models import backbone
from bison_jax.training.running.trainable import Trainable, join_params

CLS, SEP, MASK, PAD = SPECIAL
T, HEAD = 7, (1, 2, 9, SEP)
SOURCES = [[CLS, 3, 4, 5, 3, 6, SEP], [CLS, 0, 1, SEP]]
TARGETS = [[3, 4, 9, 3, 6, 2, SEP], [1, 9, 0, 0, SEP]]
BATCH = Batch(pad(SOURCES, 2, 9), pad(TARGETS, 2, T), np.arange(2))
MODERN = {"model_type": "modernbert", "num_hidden_layers": 2, "local_attention": 8}


def network_and_params(layout, vocabulary=HEAD, encoder=ENCODER):
    network = with_pointer(layout, vocabulary, encoder)
    random = np.random.default_rng(1)
    own = jax.tree.map(lambda x: np.float32(random.normal(0, 0.2, x.shape)), network.shapes)
    return network, own | random_params(0.3, encoder)


@jax.jit
def _cursors(source, written):
    return tracks.in_blocks([CursorWord(MASK)], len(written), written, written, source)["cursor"]


def cursors(source, written):
    """Before each of the written tokens, and after the last."""
    ids, lengths = pad([[CLS, *source, SEP]], 1, 14)
    found = _cursors(Padded(ids[0], lengths[0]), pad([written], 1, 10).ids[0])
    return jax.tree.map(lambda x: np.asarray(x)[: len(written) + 1].tolist(), found)


def test_the_cursor_waits_at_a_replaced_word_and_then_finds_its_place_again():
    found = cursors([1, 2, 3, 4, 1, 5], [1, 9, 9, 3, 4, 1, 5])
    assert found.position == [1, 2, 2, 2, 4, 5, 6, 7]
    assert found.idle == [0, 0, 1, 2, 0, 0, 0, 0]


def test_a_replacement_that_stands_earlier_in_the_source_does_not_send_the_cursor_back():
    assert cursors([1, 2, 3, 4], [1, 2, 1, 4]).position == [1, 2, 3, 3, 5]


def test_covered_slots_get_the_cursor_of_the_first_and_their_distance_from_it():
    found = cursors([1, 2, 3, 4], [1, MASK, MASK, 4])
    assert (found.position, found.covered) == ([1, 2, 2, 2, 5], [0, 0, 1, 2, 0])
    assert not any(found.matches[2]) and not any(found.idle)


@given(*(st.lists(st.integers(0, 3), max_size=size) for size in (12, 9)))
def test_the_cursor_is_that_of_the_method(source, written):
    def match(before, end):
        lengths = (n for n in (1, 2, 3) if n <= min(end, len(before)))
        return max((n for n in lengths if text[end - n : end] == before[-n:]), default=0)

    text, position, found = [CLS, *source], 1, cursors(source, written)
    copied = set()
    for count in range(len(written) + 1):
        matches = [match([CLS, *written[:count]], end) for end in range(len(text) + 1)]
        scores = [
            10 * length - min(max(2 * (j - position), 4 * (position - j)), 15) - 20 * (j in copied)
            for j, length in enumerate(matches[1:])
        ]
        if count and max(scores) > 0:
            position = scores.index(max(scores)) + 1
            copied.add(position - 1)
        assert found.position[count] == position
        assert found.matches[count][: len(matches)] == matches


def test_a_tokens_probability_is_the_sum_over_its_entries_of_one_softmax():
    head, points = np.log([[0.5, 0.2, 0.2, 0.1]]), np.log([[9.0, 2, 3, 4, 9]])
    source = Padded(np.array([0, 2, 1, 2, 3]), np.array(4))  # [CLS] first, and padding last
    probabilities = jax.nn.softmax(pointer.mixed_logits(*jax.device_put((head, points, source))))
    np.testing.assert_allclose(probabilities, [[0.05, 0.32, 0.62, 0.01]], rtol=1e-5)


def answers(network, params, hidden):
    """The log-probabilities [B, T, V] that generation gets, block by block."""
    sources, size = jax.device_put(BATCH.sources), network.slots_per_block(T)

    @jax.jit
    def first():
        cache = program.empty_memory(network, params, 9, 2, Query(np.ones(T), None, np.ones(size)))
        rows = np.arange(2)[:, None]
        return cache and program.put_into(cache, rows, network.prefill(params, sources))

    cache, found, step = first(), [], jax.jit(functools.partial(network.run_pass, params, sources))
    for start in range(0, T, size):
        slot_ids = np.where(hidden & (np.arange(T) >= start), MASK, BATCH.targets.ids)
        query = Query(slot_ids, np.ones((2, T), bool), np.tile(start + np.arange(size), (2, 1)))
        answer = step(query, cache)
        if not answer.is_ready.all():
            answer = step(query, answer.cache)
        cache = answer.cache
        logits = jax.vmap(by_token, (0, 0, None))(*answer.prediction[:2], ENCODER.vocab_size)
        found.append(jax.nn.log_softmax(logits))
    return np.hstack(found)[:, :T]


def loss_of(network, params, batch=BATCH):
    keys = Keys(jax.random.key(0), None)
    return network.loss(params, jax.device_put(batch), keys, hiding(strategy="auto"))


@pytest.mark.parametrize(
    ("layout", "vocabulary", "family"),
    [
        (BlockLayout(1), HEAD, {}),
        (BlockLayout(3), None, {}),
        (FullLayout(1), HEAD, {}),
        (BlockLayout(2), HEAD, MODERN),
    ],
)
def test_the_loss_is_that_of_the_probabilities_in_generation(
    layout, vocabulary, family, monkeypatch
):
    encoder = backbone.encoder_config(DESCRIPTION | family)
    network, params = network_and_params(layout, vocabulary, encoder)
    hidden = np.array([0, 1, 0, 1, 1, 0, 1], bool)

    def draw(key, length, **rest):
        return Draw(jax.numpy.array(hidden), np.arange(T) < length)

    monkeypatch.setattr(bison, "draw", draw)
    total, tokens = jax.jit(loss_of, static_argnums=0)(network, params)
    log_probs = answers(network, params, hidden)
    wanted = [log_probs[row, slot, x] for row in (0, 1) for slot, x in enumerate(TARGETS[row])]
    assert tokens == len(wanted)
    np.testing.assert_allclose(total, -sum(wanted), rtol=1e-4)
    if vocabulary:
        assert np.flatnonzero(log_probs[1, 0] > -1e8).tolist() == [0, *HEAD]


def test_the_gradient_is_the_slope_of_the_loss():
    network, params = network_and_params(BlockLayout(1))
    both = jax.jit(jax.value_and_grad(lambda params: loss_of(network, params).total))
    gradient = both(params)[1]
    for part in ("pointer", "cursor", "head", "words"):
        norm = optax.tree.norm(gradient[part])

        def moved(step, part=part, norm=norm):
            changed = jax.tree.map(lambda x, d: x + step * d / norm, params[part], gradient[part])
            return both(params | {part: changed})[0]

        np.testing.assert_allclose((moved(0.005) - moved(-0.005)) / 0.01, norm, rtol=0.02)


def test_tables_of_the_used_rows_change_no_loss_and_unwritable_tokens_carry_none():
    network, params = network_and_params(BlockLayout(1))
    batch = BATCH._replace(targets=pad([TARGETS[0], [1, 4, 4, SEP]], 2, T))
    trainable = Trainable(tokens=np.array([0, 1, 2, 3, 4, 5, 6, 9, *sorted(SPECIAL)]))
    shares, loss = trainable.split(params, seed=0), jax.jit(loss_of, static_argnums=0)
    assert len(shares.trained["words"]["embedding"]) == 12
    jax.tree.map(np.testing.assert_array_equal, trainable.merge(shares), params)
    whole = loss(network, params, batch)
    np.testing.assert_allclose(loss(network, join_params(*shares[:2]), batch), whole, rtol=1e-5)
    assert whole.tokens == len(TARGETS[0]) + 2 and whole.total < 1000


@pytest.mark.parametrize(
    ("layout", "strategy", "controls"),
    [
        (BlockLayout(3), "lowest_entropy", {"no_repeat_ngram": 2}),
        (FullLayout(1), "right_to_left", {"temperature": 1.0}),
    ],
)
def test_every_row_writes_only_from_the_head_and_its_own_source(layout, strategy, controls):
    network, params = network_and_params(layout)
    sources = [[CLS, *[token] * (token - 2), SEP] for token in (3, 4, 5, 6, 7, 8)]
    decoder = decoder_of(network, strategy, T, min_length=T, batch_size=2, **controls)
    outputs = decoded(decoder, params, sources)
    for source, output in zip(sources, outputs, strict=True):
        assert set(output.token_ids) <= {source[1], *HEAD}
    assert any(source[1] in each.token_ids for source, each in zip(sources, outputs, strict=True))
    # A row that took its example from another has nothing left of that one's cursor.
    assert decoded(decoder, params, sources[::-1])[0].token_ids == outputs[-1].token_ids


def leftmost_if_given_all_tokens(log_probs, covered):
    assert log_probs.shape[1] == ENCODER.vocab_size
    return jax.numpy.arange(len(covered)) == covered.argmax()


def test_a_users_strategy_sees_all_tokens_and_gets_what_the_few_writable_ones_give():
    network, params = network_and_params(BlockLayout(3))
    ours, own = (
        decoded(decoder_of(network, strategy, T, min_length=5, no_repeat_ngram=1), params, SOURCES)
        for strategy in ("left_to_right", leftmost_if_given_all_tokens)
    )
    assert [each.token_ids for each in ours] == [each.token_ids for each in own]
    np.testing.assert_allclose(ours[0].log_probs, own[0].log_probs, atol=1e-4)
    assert set(ours[0].token_ids) - set(HEAD)
    assert sorted(ours[1].token_ids) == [0, 1, 2, 9]  # All that it can write, and then it ends.


def test_a_copied_unknown_token_is_traced_by_its_neighbours_and_else_by_its_order():
    assert unknown.trace_to_source([2, 0, 9, 1, 0], [1, 0, 5, 5, 2, 0], unknown=0) == {1: 5, 4: 1}
    assert unknown.trace_to_source([0, 9, 9, 0], [1, 0, 2, 2, 0], unknown=0) == {0: 1, 3: 4}
    assert unknown.trace_to_source([0], [1], unknown=0) == {}


@pytest.mark.parametrize(("vocabulary", "controls"), [(None, {}), (HEAD, {}), (HEAD, {"beams": 2})])
def test_further_widths_in_a_bucket_change_no_output(vocabulary, controls, monkeypatch):
    network, params = network_and_params(FullLayout(1), vocabulary)
    random = np.random.default_rng(0)
    sources = [[CLS, *random.integers(0, 9, n).tolist(), SEP] for n in [*range(15)] * 2]
    decoder = decoder_of(network, "left_to_right", T, batch_size=4, **controls)
    expected = decoded(decoder, params, sources)
    monkeypatch.setattr("bison_jax.inference.planning._WIDE_ENCODER", 1)
    assert decoder.plan.narrower_widths(4, 16)
    found = decoded(decoder, params, sources)
    assert len({tuple(x.token_ids) for x in expected}) > 1
    assert [x.token_ids for x in found] == [x.token_ids for x in expected]
    assert [x.score for x in found] == pytest.approx([x.score for x in expected], abs=1e-4)
