"""The block layout's one training pass, against the cached passes that generation makes."""

import functools

import jax
import numpy as np
import pytest
from support import DESCRIPTION, ENCODER, SPECIAL, random_params

from bison_jax.config import PlaceholdersConfig
from bison_jax.data.batches import Batches, pad
from bison_jax.decoding.layouts import BlockLayout, Sources
from bison_jax.decoding.loop import View
from bison_jax.method.blocks import training_states
from bison_jax.method.layout import slot_states
from bison_jax.method.loss import summed_loss
from bison_jax.models import backbone, masked_lm

CLS, SEP, MASK, PAD = SPECIAL
T, K = 8, 3  # The last block is short.
PARAMS = random_params(0.3)
# The longer source and the slots fill the table of positions; a whole last block would not fit.
SOURCES = pad([[CLS, 1, 2, SEP], [CLS, *[3, 4] * 27, SEP]], 2, ENCODER.positions - T)
TARGET = np.array([[1, 2, 3, 4, 5, 6, 7, 8], [9, 8, 7, 6, 5, 4, 3, 2]])
HIDDEN = np.array([[1, 0, 1, 1, 1, 0, 0, 1], [0, 1, 0, 1, 0, 1, 1, 1]], bool)


# Its window is narrower than a source, than the padding, and than the slots.
MODERN = {"model_type": "modernbert", "num_hidden_layers": 3, "local_attention": 8}
MODERN = backbone.encoder_config(DESCRIPTION | MODERN, "float32", None)


@functools.partial(jax.jit, static_argnums=1)
def training_logits(target, encoder=ENCODER):
    params = random_params(0.3, encoder)
    slots = jax.numpy.where(HIDDEN, MASK, target)
    states = training_states(encoder, params, *jax.device_put(SOURCES), slots, target, K)
    return masked_lm.logits(encoder, params, states)


@pytest.mark.parametrize("slot", [0, 3, 7])
def test_a_hidden_token_is_seen_only_by_later_blocks(slot):
    assert HIDDEN[0, slot]
    changed = TARGET.copy()
    changed[0, slot] = 11
    differs = (training_logits(changed) != training_logits(TARGET)).any(axis=-1)
    assert differs[0].tolist() == [other // K > slot // K for other in range(T)]


@pytest.mark.parametrize("encoder", [ENCODER, MODERN], ids=["bert", "modernbert"])
def test_training_sees_what_the_cached_decoder_sees(encoder):
    layout, params = BlockLayout(encoder, T, K), random_params(0.3, encoder)
    step = jax.jit(functools.partial(layout.logits, params, jax.device_put(Sources(*SOURCES))))
    cache, logits = layout.empty_cache(2, SOURCES[0].shape[1]), []
    for start in range(0, T, K):
        block, read = start + np.arange(K), np.tile(np.arange(K), (2, 1))
        for ids, is_final in ((np.where(HIDDEN, MASK, TARGET), False), (TARGET, True)):
            is_new = np.full(2, start == 0 and not is_final)
            shown = ids.take(block, axis=1, mode="clip")
            view = View(
                np.arange(2), is_new, np.full(2, start), None, shown, start + read < T, read
            )
            result, cache = step(view, cache)
            logits += [] if is_final else [result]
    expected = training_logits(TARGET, encoder)
    np.testing.assert_allclose(np.hstack(logits)[:, :T], expected, atol=1e-4)


@pytest.mark.parametrize("in_blocks", [False, True])
def test_a_local_window_is_measured_in_positions_and_not_across_the_padding(in_blocks):
    def states(width):
        inputs = (MODERN, random_params(0.3, MODERN), *pad([[CLS, 1, 2, SEP]], 1, width))
        if in_blocks:
            return training_states(*inputs, TARGET[:1], TARGET[:1], K)
        return slot_states(*inputs, TARGET[:1], TARGET[:1] > 0, np.arange(T)[None])

    padded, tight = (jax.jit(states, static_argnums=0)(width) for width in (16, 4))
    np.testing.assert_allclose(padded, tight, atol=1e-4)


def test_blocks_past_the_longest_target_are_left_out_and_change_no_loss():
    def loss_and_slots(targets, block_size):
        sizes = {"batch_size": 2, "source_limit": 8, "slot_count": 20, "block_size": block_size}
        batch = Batches([[CLS, 1, SEP]] * 2, targets, seed=0, **sizes).batch_at(0, 1, 1)
        batch = jax.device_put(jax.tree.map(lambda x: x[0, 0], batch))
        fixed = {"encoder": ENCODER, "special": SPECIAL, "placeholders": PlaceholdersConfig()}
        loss = jax.jit(functools.partial(summed_loss, block_size=K, **fixed))
        return loss(PARAMS, batch, jax.random.key(1), None)[0], batch.target_ids.shape[1]

    targets = [[1, 2, 3, 4, 5, 6, SEP], [7, 8, SEP]]
    (trimmed, fewer), (whole, every) = loss_and_slots(targets, K), loss_and_slots(targets, None)
    assert (fewer, every) == (9, 20)
    np.testing.assert_allclose(trimmed, whole, rtol=1e-5)
    assert loss_and_slots([[1] * 9 + [SEP], [SEP]], K)[1] == 20
