"""The block layout's one training pass, against the cached passes that generation makes."""

import functools

import jax
import numpy as np
import pytest
from support import DESCRIPTION, ENCODER, SPECIAL, bison, hiding, random_params

from bison_jax.data.batches import Batches, pad
from bison_jax.method.layouts import block
from bison_jax.method.layouts.block import BlockLayout
from bison_jax.method.layouts.full import FullLayout
from bison_jax.method.passes import Keys, Memory, Query
from bison_jax.models import backbone, masked_lm
from bison_jax.models.layers import empty_cache

CLS, SEP, MASK, PAD = SPECIAL
T, K = 8, 3  # The last block is short.
PARAMS = random_params(0.3)
# The longer source and the slots fill the table of positions; a whole last block would not fit.
SOURCES = pad([[CLS, 1, 2, SEP], [CLS, *[3, 4] * 27, SEP]], 2, ENCODER.positions - T)
TARGET = np.array([[1, 2, 3, 4, 5, 6, 7, 8], [9, 8, 7, 6, 5, 4, 3, 2]])
HIDDEN = np.array([[1, 0, 1, 1, 1, 0, 0, 1], [0, 1, 0, 1, 0, 1, 1, 1]], bool)


# Its window is narrower than a source, than the padding, and than the slots.
MODERN = {"model_type": "modernbert", "num_hidden_layers": 3, "local_attention": 8}
MODERN = backbone.encoder_config(DESCRIPTION | MODERN)


@functools.partial(jax.jit, static_argnums=1)
def training_logits(target, encoder=ENCODER):
    params = random_params(0.3, encoder)
    slots = jax.numpy.where(HIDDEN, MASK, target)
    tokens = BlockLayout(K).training_sequence(SOURCES, slots, target)
    return masked_lm.logits(encoder, params, masked_lm.encode(encoder, params, tokens)[0][:, -T:])


def picture(mask):
    return ["".join(".x"[int(sees)] for sees in row) for row in np.asarray(mask[0])]


def test_the_masks_are_those_of_the_method():
    # Two tokens of source and one of padding; then slots 0 to 2, in blocks of two.
    sources, slot_ids = pad([[CLS, SEP]], 1, 3), np.array([[1, MASK, MASK]])
    assert picture(FullLayout(2).training_sequence(sources, slot_ids, slot_ids).mask) == ["xx.xxx"]
    generating = BlockLayout(2).sequence(sources, slot_ids, np.array([[True, False, True]]))
    assert picture(generating.mask) == [*3 * ["xx...."], "xx.x..", "xx.x..", "xx.x.x"]
    training = BlockLayout(2).training_sequence(sources, slot_ids, np.array([[1, 2, 3]]))
    assert picture(training.mask) == [
        *3 * ["xx......"],
        *2 * ["xx.xx..."],  # the clean copy of the first block
        *2 * ["xx...xx."],  # the first block with its placeholders
        "xx.xx..x",
    ]
    assert training.ids[0, 3:].tolist() == [1, 2, 1, MASK, MASK]
    assert training.positions[0, 3:].tolist() == [2, 3, 2, 3, 4]
    assert training.segments.tolist() == [[0, 0, 0, 1, 1, 1, 1, 1]]


@pytest.mark.parametrize("slot", [0, 3, 7])
def test_a_hidden_token_is_seen_only_by_later_blocks(slot):
    assert HIDDEN[0, slot]
    changed = TARGET.copy()
    changed[0, slot] = 11
    differs = (training_logits(changed) != training_logits(TARGET)).any(axis=-1)
    assert differs[0].tolist() == [other // K > slot // K for other in range(T)]


@pytest.mark.parametrize("encoder", [ENCODER, MODERN], ids=["bert", "modernbert"])
@pytest.mark.parametrize("is_folded", [False, True])
def test_training_sees_what_the_cached_decoder_sees(encoder, is_folded, monkeypatch):
    monkeypatch.setattr(block, "_FREE_TOKENS", 100 * is_folded)
    network, params = bison(BlockLayout(K), encoder), random_params(0.3, encoder)
    step = jax.jit(functools.partial(network.run_pass, params, SOURCES))
    source_cache = jax.jit(network.prefill)(params, SOURCES).layers
    room = empty_cache(encoder, 2, network.slot_entries(T, read_count=K))
    layers = jax.tree.map(lambda *parts: np.concatenate(parts, axis=2), source_cache, room)
    cache, logits = Memory(layers, np.zeros(2, np.int32)), []
    for start in range(0, T, K):
        slot_ids = np.where(HIDDEN & (np.arange(T) >= start), MASK, TARGET)
        query = Query(slot_ids, np.ones((2, T), bool), np.tile(start + np.arange(K), (2, 1)))
        if start and not is_folded:  # The block before is run once more, with its final tokens.
            _, is_ready, cache = step(query, cache)
            assert not is_ready.any()
        result, is_ready, cache = step(query, cache)
        assert is_ready.all()
        logits.append(result.logits)
    expected = training_logits(TARGET, encoder)
    np.testing.assert_allclose(np.hstack(logits)[:, :T], expected, atol=1e-4)


@pytest.mark.parametrize("in_blocks", [False, True])
def test_a_local_window_is_measured_in_positions_and_not_across_the_padding(in_blocks):
    def states(width):
        layout, sources = (
            (BlockLayout if in_blocks else FullLayout)(K),
            pad([[CLS, 1, 2, SEP]], 1, width),
        )
        tokens = layout.training_sequence(sources, TARGET[:1], TARGET[:1])
        return masked_lm.encode(MODERN, random_params(0.3, MODERN), tokens)[0][:, -T:]

    padded, tight = (jax.jit(states, static_argnums=0)(width) for width in (16, 4))
    np.testing.assert_allclose(padded, tight, atol=1e-4)


def test_blocks_past_the_longest_target_are_left_out_and_change_no_loss():
    def loss_and_slots(targets, block_size):
        sizes = {"batch_size": 2, "source_limit": 8, "slot_count": 20, "block_size": block_size}
        batch = Batches([[CLS, 1, SEP]] * 2, targets, seed=0, **sizes).batch_at(
            0, devices=1, passes=1
        )
        batch = jax.device_put(jax.tree.map(lambda x: x[0, 0], batch))
        loss = jax.jit(functools.partial(bison(BlockLayout(K)).loss, placeholders=hiding()))
        return loss(PARAMS, batch, Keys(jax.random.key(1), None))[0], batch.targets.ids.shape[1]

    targets = [[1, 2, 3, 4, 5, 6, SEP], [7, 8, SEP]]
    (trimmed, fewer), (whole, every) = loss_and_slots(targets, K), loss_and_slots(targets, None)
    assert (fewer, every) == (9, 20)
    np.testing.assert_allclose(trimmed, whole, rtol=1e-5)
    assert loss_and_slots([[1] * 9 + [SEP], [SEP]], K)[1] == 20
