"""The block layout's one training pass agrees with the cached passes that generation makes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import DESCRIPTION, ENCODER, SPECIAL, bison, hiding, random_params

from bison_jax.data.batches import Batches, pad
from bison_jax.method.layouts import block
from bison_jax.method.layouts.block import BlockLayout
from bison_jax.method.layouts.full import FullLayout
from bison_jax.method.passes import DecodeCache, Keys, Query
from bison_jax.models import backbone, masked_lm
from bison_jax.models.layers import empty_cache

CLS, SEP, MASK, PAD = SPECIAL
SLOT_COUNT = 8
BLOCK_SIZE = 3  # The last block is short.
PARAMS = random_params(0.3)
# The longer source and the slots fill the table of positions; a whole last block would not fit.
LONG_SOURCE = [CLS, *[3, 4] * 27, SEP]
SOURCES = pad([[CLS, 1, 2, SEP], LONG_SOURCE], 2, ENCODER.positions - SLOT_COUNT)
TARGETS = np.array([[1, 2, 3, 4, 5, 6, 7, 8], [9, 8, 7, 6, 5, 4, 3, 2]])
HIDDEN = np.array([[1, 0, 1, 1, 1, 0, 0, 1], [0, 1, 0, 1, 0, 1, 1, 1]], bool)
# Its window is narrower than a source, than the padding, and than the slots.
MODERN = backbone.encoder_config(
    DESCRIPTION | {"model_type": "modernbert", "num_hidden_layers": 3, "local_attention": 8}
)


@functools.partial(jax.jit, static_argnums=1)
def training_logits(targets, encoder=ENCODER):
    params = random_params(0.3, encoder)
    slot_ids = jnp.where(HIDDEN, MASK, targets)
    tokens = BlockLayout(BLOCK_SIZE).training_sequence(SOURCES, slot_ids, targets)
    states, _ = masked_lm.encode(encoder, params, tokens)
    return masked_lm.logits(encoder, params, states[:, -SLOT_COUNT:])


def picture(mask):
    """Draws the first example's mask with a line for each token, and an x where it attends."""
    lines = np.where(mask[0], "x", ".")
    return ["".join(line) for line in lines]


def test_the_masks_are_those_of_the_method():
    # Two tokens of source and one of padding; then slots 0 to 2, in blocks of two.
    sources = pad([[CLS, SEP]], 1, 3)
    slot_ids = np.array([[1, MASK, MASK]])

    full = FullLayout(2).training_sequence(sources, slot_ids, slot_ids)
    assert picture(full.mask) == ["xx.xxx"]

    generating = BlockLayout(2).sequence(sources, slot_ids, np.array([[True, False, True]]))
    assert picture(generating.mask) == [
        "xx....",
        "xx....",
        "xx....",
        "xx.x..",  # the first block, whose second slot is invisible
        "xx.x..",
        "xx.x.x",
    ]

    training = BlockLayout(2).training_sequence(sources, slot_ids, np.array([[1, 2, 3]]))
    assert picture(training.mask) == [
        "xx......",
        "xx......",
        "xx......",
        "xx.xx...",  # the clean copy of the first block
        "xx.xx...",
        "xx...xx.",  # the first block with its placeholders
        "xx...xx.",
        "xx.xx..x",
    ]
    assert training.ids[0, 3:].tolist() == [1, 2, 1, MASK, MASK]
    assert training.positions[0, 3:].tolist() == [2, 3, 2, 3, 4]
    assert training.segments.tolist() == [[0, 0, 0, 1, 1, 1, 1, 1]]


@pytest.mark.parametrize("slot", [0, 3, 7])
def test_a_hidden_token_is_seen_only_by_later_blocks(slot):
    assert HIDDEN[0, slot]
    changed = TARGETS.copy()
    changed[0, slot] = 11
    differs = (training_logits(changed) != training_logits(TARGETS)).any(axis=-1)
    in_later_block = np.arange(SLOT_COUNT) // BLOCK_SIZE > slot // BLOCK_SIZE
    assert differs[0].tolist() == in_later_block.tolist()


@pytest.mark.parametrize("encoder", [ENCODER, MODERN], ids=["bert", "modernbert"])
@pytest.mark.parametrize("reruns_beside", [False, True])
def test_training_sees_what_the_cached_decoder_sees(encoder, reruns_beside, monkeypatch):
    monkeypatch.setattr(block, "_FREE_TOKENS", 100 if reruns_beside else 0)
    network = bison(BlockLayout(BLOCK_SIZE), encoder)
    params = random_params(0.3, encoder)
    run_pass = jax.jit(functools.partial(network.run_pass, params, SOURCES))
    source_layers = jax.jit(network.prefill)(params, SOURCES).layers
    slot_layers = empty_cache(
        encoder, 2, network.slot_cache_size(SLOT_COUNT, read_count=BLOCK_SIZE)
    )
    layers = jax.tree.map(lambda *parts: np.concatenate(parts, axis=2), source_layers, slot_layers)
    cache = DecodeCache(layers, filled=np.zeros(2, np.int32))

    logits = []
    for start in range(0, SLOT_COUNT, BLOCK_SIZE):
        query = Query(
            slot_ids=np.where(HIDDEN & (np.arange(SLOT_COUNT) >= start), MASK, TARGETS),
            visible=np.ones((2, SLOT_COUNT), bool),
            read=np.tile(start + np.arange(BLOCK_SIZE), (2, 1)),
        )
        if start > 0 and not reruns_beside:
            # The block before is run once more, with its final tokens.
            _, is_ready, cache = run_pass(query, cache)
            assert not is_ready.any()
        prediction, is_ready, cache = run_pass(query, cache)
        assert is_ready.all()
        logits.append(prediction.logits)

    expected = training_logits(TARGETS, encoder)
    np.testing.assert_allclose(np.hstack(logits)[:, :SLOT_COUNT], expected, atol=1e-4)


@pytest.mark.parametrize("layout_class", [FullLayout, BlockLayout])
def test_a_local_window_is_measured_in_positions_and_not_across_the_padding(layout_class):
    @functools.partial(jax.jit, static_argnums=0)
    def slot_states(source_width):
        sources = pad([[CLS, 1, 2, SEP]], 1, source_width)
        tokens = layout_class(BLOCK_SIZE).training_sequence(sources, TARGETS[:1], TARGETS[:1])
        states, _ = masked_lm.encode(MODERN, random_params(0.3, MODERN), tokens)
        return states[:, -SLOT_COUNT:]

    np.testing.assert_allclose(slot_states(16), slot_states(4), atol=1e-4)


def loss_and_slot_count(targets, block_size):
    """Batches two targets for blocks of this size, and returns the loss and the batch's slots."""
    sources = [[CLS, 1, SEP], [CLS, 1, SEP]]
    batches = Batches(
        sources, targets, seed=0, batch_size=2, source_limit=8, slot_count=20, block_size=block_size
    )
    batch = batches.batch_at(0, devices=1, passes=1)
    batch = jax.device_put(jax.tree.map(lambda x: x[0, 0], batch))
    network = bison(BlockLayout(BLOCK_SIZE))
    compute_loss = jax.jit(functools.partial(network.loss, placeholders=hiding()))
    loss = compute_loss(PARAMS, batch, Keys(jax.random.key(1), None))
    return loss.total, batch.targets.ids.shape[1]


def test_blocks_past_the_longest_target_are_left_out_and_change_no_loss():
    targets = [[1, 2, 3, 4, 5, 6, SEP], [7, 8, SEP]]
    trimmed_loss, trimmed_slot_count = loss_and_slot_count(targets, BLOCK_SIZE)
    whole_loss, whole_slot_count = loss_and_slot_count(targets, None)
    assert trimmed_slot_count == 9
    assert whole_slot_count == 20
    np.testing.assert_allclose(trimmed_loss, whole_loss, rtol=1e-5)

    _, slot_count = loss_and_slot_count([[1] * 9 + [SEP], [SEP]], BLOCK_SIZE)
    assert slot_count == 20
