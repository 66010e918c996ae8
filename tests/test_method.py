"""Placeholder draws, the loss and the optimiser, against their definitions."""

import dataclasses
import functools
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import ENCODER, SPECIAL, bison, hiding, plain_logits, random_params

from bison_jax.config import TrainConfig
from bison_jax.data.batches import Batch, pad
from bison_jax.method import cross_entropy
from bison_jax.method.heads import vocabulary
from bison_jax.method.layouts.block import BlockLayout
from bison_jax.method.layouts.full import FullLayout
from bison_jax.method.passes import Keys
from bison_jax.method.placeholders import draw, draw_hidden
from bison_jax.models import masked_lm
from bison_jax.training.running.optimizer import make_optimizer, rate_at
from bison_jax.training.running.step import choose_passes

CLS, SEP, MASK, PAD = SPECIAL
T = 8
FULL = FullLayout(T)
KEY = jax.random.key(0)
SOURCES = [[CLS, 1, 2, 3, SEP], [CLS, 4, SEP], [CLS, 5, 6, 7, 8, 9, SEP]]
TARGETS = [[3, 2, 1, SEP], [SEP], [1, 2, 3, 4, 5, 6, 7, 8]]  # the last is cut, and has no [SEP]


def draws(tokens=10, **settings):
    """20,000 draws for a target of `tokens` tokens in 14 slots."""
    one = functools.partial(
        draw_hidden, is_token=jnp.arange(14) < tokens, settings=hiding(**settings)
    )
    hidden = np.asarray(jax.jit(jax.vmap(one))(jax.random.split(KEY, 20_000)))
    assert hidden[:, tokens:].all()  # the closing [SEP], and all that follows it
    return hidden[:, :tokens]


def test_gaussian_hides_a_clipped_normal_share_at_uniform_places():
    hidden = draws(strategy="gaussian", mean=0.4, std=0.6)
    edges = [0, *(NormalDist(0.4, 0.6).cdf((k + 0.5) / 10) for k in range(10)), 1]
    np.testing.assert_allclose(np.bincount(hidden.sum(1)) / len(hidden), np.diff(edges), atol=0.01)
    np.testing.assert_allclose(hidden.mean(0), hidden.mean(), atol=0.012)
    three = hidden[hidden.sum(1) == 3]
    assert len(np.unique(three, axis=0)) > 110  # of the 120 ways to choose three


def test_bernoulli_hides_each_token_independently():
    hidden = draws(strategy="bernoulli", mean=0.7)
    np.testing.assert_allclose(hidden.mean(0), 0.7, atol=0.012)
    np.testing.assert_allclose(np.cov(hidden.T), 0.21 * np.eye(10), atol=0.008)


def test_all_hides_everything():
    assert draws(strategy="all").all()


def suffix_draws(share, block_size, tokens=10):
    settings = hiding(suffix=share, loss_on="hidden")
    layout = BlockLayout(block_size) if block_size else FULL

    def one(key):
        return draw(
            key,
            is_token=jnp.arange(14) < tokens,
            length=tokens + 1,
            settings=settings,
            layout=layout,
        )

    hidden, carries_loss, _ = jax.device_get(jax.jit(jax.vmap(one))(jax.random.split(KEY, 20_000)))
    assert hidden[:, tokens:].all()
    assert not carries_loss[:, tokens + 1 :].any()
    np.testing.assert_array_equal(carries_loss[:, :tokens], hidden[:, :tokens])
    return hidden, carries_loss


def test_a_suffix_begins_anywhere_in_the_target_with_the_same_chance():
    hidden, carries_loss = suffix_draws(1.0, None)
    assert (np.diff(np.int32(hidden)) >= 0).all()
    np.testing.assert_allclose(np.bincount(hidden.argmax(1)) / len(hidden), 1 / 11, atol=0.01)
    assert carries_loss[:, 10].all()


def test_each_block_has_a_suffix_of_its_own_that_tells_nothing_of_the_length():
    long, short = (suffix_draws(1.0, 4, tokens)[0] for tokens in (13, 6))
    assert (np.diff(np.int32(long[:, :12]).reshape(-1, 3, 4)) >= 0).all()
    np.testing.assert_allclose(long.mean(0), [*3 * [0.25, 0.5, 0.75, 1], 0.5, 1], atol=0.012)
    assert abs(np.corrcoef(long[:, 1], long[:, 5])[0, 1]) < 0.03
    np.testing.assert_array_equal(long[:, :6], short[:, :6])


def test_only_the_share_that_hides_a_suffix_teaches_where_to_stop():
    hidden, carries_loss = suffix_draws(0.3, None)
    is_suffix, teaches = (np.diff(np.int32(hidden)) >= 0).all(1), carries_loss[:, 10]
    assert teaches.mean() == pytest.approx(0.3, abs=0.012)
    assert is_suffix[teaches].all()
    assert not is_suffix[~teaches].all()


def make_batch(targets=TARGETS, width=8, rows=4):
    return Batch(pad(SOURCES, rows, width), pad(targets, rows, T), np.arange(rows))


def summed_loss(params, batch, encoder=ENCODER, **settings):
    network, batch = bison(FULL, encoder), jax.device_put(batch)
    return network.loss(params, batch, Keys(KEY, None), hiding(**settings))


def plain_loss(params, loss_on):
    """One unpadded sequence at a time, with logits everywhere."""
    total, count = 0.0, 0
    for row, (source, target) in enumerate(zip(SOURCES, TARGETS, strict=True)):
        is_token = np.array([i < len(target) and target[i] != SEP for i in range(T)])
        hidden = draw_hidden(jax.random.fold_in(KEY, row), is_token, hiding())
        slots = jnp.where(hidden, MASK, np.array(target + [MASK] * (T - len(target))))
        ids = jnp.concatenate([jnp.array(source), slots])[None]
        positions = jnp.arange(ids.size)[None]
        segments = jnp.int32(positions >= len(source))
        everything = jnp.ones((1, ids.size, ids.size), bool)
        log_probs = jax.nn.log_softmax(plain_logits(params, ids, segments, everything))[
            0, len(source) :
        ]
        weights = (hidden | (loss_on == "all"))[: len(target)]
        total -= (weights * log_probs[np.arange(len(target)), np.array(target)]).sum()
        count += weights.sum()
    return total, count


@pytest.mark.parametrize("loss_on", ["all", "hidden"])
def test_loss_and_gradients_equal_the_plain_computation(loss_on, monkeypatch):
    monkeypatch.setattr(cross_entropy, "HEAD_CHUNK", 5)  # several chunks, the last not full

    def mean(function):
        return jax.jit(jax.value_and_grad(lambda params: jnp.divide(*function(params))))

    params = random_params(0.3)
    ours = mean(lambda params: summed_loss(params, make_batch(), loss_on=loss_on))(params)
    plain = mean(lambda params: plain_loss(params, loss_on))(params)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5, rtol=1e-4), ours, plain)


def encoder_inputs(batch, monkeypatch):
    seen = []

    def spy(config, params, tokens, read, past, dropout_key):
        seen.append(tokens)
        return jnp.zeros((*read.shape, config.width)), ()

    monkeypatch.setattr(masked_lm, "encode", spy)
    monkeypatch.setattr(vocabulary, "cross_entropy", lambda *arguments: 0.0)
    summed_loss(random_params(0.3), batch, strategy="all")
    return seen[0]


def test_a_hidden_target_leaks_neither_its_tokens_nor_its_length(monkeypatch):
    one = encoder_inputs(make_batch(), monkeypatch)
    other = encoder_inputs(make_batch([[SEP], [9] * T, [4, 4, SEP]]), monkeypatch)
    jax.tree.map(np.testing.assert_array_equal, one, other)
    assert one.mask[:, 0, -T:].all()


def test_padding_and_filler_rows_do_not_reach_the_loss():
    params, batch = random_params(0.3), make_batch(width=16, rows=6)
    for ids, lengths in (batch.sources, batch.targets):
        ids[np.arange(ids.shape[1]) >= lengths[:, None]] = 7
    loss = jax.jit(summed_loss)
    np.testing.assert_allclose(loss(params, batch), loss(params, make_batch()), rtol=1e-5)


def test_bfloat16_stays_near_float32_and_gives_float32_gradients():
    half = dataclasses.replace(ENCODER, dtype="bfloat16")
    params = random_params(0.1)
    rounded, gradients = jax.jit(
        jax.value_and_grad(lambda params: summed_loss(params, make_batch(), half)[0])
    )(params)
    exact = jax.jit(summed_loss)(params, make_batch())[0]
    assert 0 < abs(rounded - exact) < 0.01 * exact
    assert {leaf.dtype for leaf in jax.tree.leaves(gradients)} == {np.dtype("float32")}


def test_the_rate_warms_up_over_a_tenth_and_falls_to_zero():
    rates = [rate_at(x, 100, TrainConfig(learning_rate=2.0), ENCODER) for x in (0, 5, 10, 55, 100)]
    np.testing.assert_allclose(rates, [0, 1, 2, 1, 0], atol=1e-6)


def test_weight_decay_spares_biases_and_layer_norm():
    params, optimizer = random_params(0.3), make_optimizer()

    @jax.jit
    def decay(params):
        updates, _ = optimizer.update(optax.tree.zeros_like(params), optimizer.init(params), params)
        return optax.tree.scale(-1, updates)

    for (path, update), value in zip(
        jax.tree.leaves_with_path(decay(params)), jax.tree.leaves(params), strict=True
    ):
        rate = 0 if path[-1].key in ("bias", "scale") else 0.01
        np.testing.assert_allclose(update, -rate * value, rtol=1e-5)


def test_long_batches_are_split_into_passes_without_filler():
    base = dataclasses.replace(ENCODER, width=768, layers=12)
    assert choose_passes(15, 64, base, "cpu") == 1
    assert choose_passes(15, 510, base, "cpu") in (3, 5)
    small = dataclasses.replace(ENCODER, width=128, layers=2)
    assert choose_passes(32, 88, small, "cpu") == choose_passes(32, 88, small, "gpu", True) == 1
    assert choose_passes(32, 88, small, "cpu", is_vocabulary_cut=True) == 2
