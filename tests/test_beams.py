"""Beam search with a real model and its cache, against searches in plain Python."""

import dataclasses
import functools
import itertools
import json

import jax
import numpy as np
import pytest
from support import (
    ENCODER,
    ROOT,
    SPECIAL,
    bison,
    decoder_of,
    plain_logits,
    random_params,
    write_table,
)

import bison_jax
from bison_jax import UserError
from bison_jax.data.batches import Batch, pad
from bison_jax.decoding.searches.beam import BeamSearch
from bison_jax.inference.jobs import Job
from bison_jax.method.layouts.block import BlockLayout
from bison_jax.method.layouts.full import FullLayout
from bison_jax.method.passes import Keys

CLS, SEP, MASK, PAD = SPECIAL
T, WRITABLE = 4, [0, 1, SEP]
PARAMS = random_params(0.3)
PARAMS["positions"]["embedding"] *= 3
SOURCES = [(CLS, *words, SEP) for words in ([1], [2, 3], [4, 5, 6], [7], [8, 9])]
LAYOUTS = {T: FullLayout(T), 3: BlockLayout(3), 1: BlockLayout(1)}
_logits = jax.jit(functools.partial(plain_logits, PARAMS))


@functools.cache
def next_log_probs(source, written, block_size):
    """Of the three writable tokens, from one uncached pass."""
    ids = np.array([[*source, *written, *[MASK] * (T - len(written)), *[PAD] * (5 - len(source))]])
    slots = np.arange(ids.size) - len(source)
    blocks = np.maximum(slots // block_size, -1) * (block_size < T)
    mask = (slots < T) & (blocks <= blocks[:, None])
    logits = np.asarray(_logits(ids, np.int32(slots >= 0)[None], mask[None]))
    logits = logits[0, len(source) + len(written), WRITABLE]
    return dict(zip(WRITABLE, logits - np.logaddexp.reduce(logits), strict=True))


def score_of(source, tokens, block_size):
    return sum(next_log_probs(source, tokens[:i], block_size)[x] for i, x in enumerate(tokens))


def ranked(source, candidates, block_size, penalty):
    return sorted(candidates, key=lambda x: -score_of(source, x, block_size) / len(x) ** penalty)


def searched(block_size, beams, **options):
    options |= {"banned": tuple(set(range(ENCODER.vocab_size)) - set(WRITABLE)), "batch_size": 2}
    decoder = decoder_of(bison(LAYOUTS[block_size]), "left_to_right", T, 8, best=beams, **options)
    return list(dataclasses.replace(decoder, params=PARAMS).decode(list(map(Job, SOURCES))))


def closed(output):
    return (*output.token_ids, SEP)[:T]


@pytest.mark.parametrize("block_size", LAYOUTS)
def test_a_wide_beam_finds_and_ranks_what_exhaustive_search_does(block_size):
    words = (x for size in range(T + 1) for x in itertools.product(WRITABLE[:2], repeat=size))
    everything = [(*x, SEP)[:T] for x in words]  # 31, so some of the beams stay empty
    for penalty in (0.0, 1.0):
        for source, outputs in zip(
            SOURCES, searched(block_size, 34, length_penalty=penalty), strict=True
        ):
            expected = ranked(source, everything, block_size, penalty)
            assert list(map(closed, outputs)) == expected
            scores = [score_of(source, tokens, block_size) for tokens in expected]
            np.testing.assert_allclose([output.score for output in outputs], scores, atol=1e-4)


def test_a_narrow_beam_keeps_the_best_of_each_step():
    for source, outputs in zip(SOURCES, searched(3, 2), strict=True):
        kept = [()]
        for _ in range(T):
            ends = [x for x in kept if SEP in x]
            longer = [(*x, token) for x in kept if SEP not in x for token in WRITABLE]
            kept = ranked(source, ends + longer, 3, 1.0)[:2]
        assert list(map(closed, outputs)) == kept


def test_one_beam_is_greedy_search(monkeypatch):
    greedy = searched(3, 1, no_repeat_ngram=2)
    monkeypatch.setattr(BeamSearch, "for_call", lambda plain, *_: BeamSearch(plain, 1.0, beams=1))
    one_beam = searched(3, 1, no_repeat_ngram=2)
    for (ours,), (expected,) in zip(one_beam, greedy, strict=True):
        assert ours[:2] == expected[:2]
        assert ours.score == pytest.approx(expected.score, abs=1e-5)


def test_a_baselines_beams_have_the_scores_of_its_training_loss():
    model = bison_jax.load(ROOT / "tests/released/format_2_baseline/model")
    found = model.generate(["a b c", "d c b a e"], best=3, length_penalty=0)
    network, special = model.network, model.codec.special
    loss = jax.jit(functools.partial(network.loss, model.params, placeholders=None))
    for each in found:
        ((source, _),) = model.codec.encode_sources([each.source])
        target = [*each.token_ids, special.sep][:5]
        batch = Batch(pad([source], 1, 8), pad([target], 1, 5), np.zeros(1, np.int32))
        # The loss leaves a little probability to the tokens that are never written.
        assert 0 < each.score + loss(batch, Keys(None, None)).total < 0.05
    assert len({(each.source, each.text) for each in found}) == 6


def test_the_command_writes_the_best_outputs_of_each_row_under_the_controls(
    paper, tmp_path, command
):
    table = write_table(tmp_path / "in.csv", [("id", "source"), ("x", "a b c"), ("y", "d")])

    def rows(*flags):
        _, output, _ = command("generate", "--model", paper, "--input", table, "--beams", 3, *flags)
        return list(map(json.loads, output.splitlines()))

    found = rows("--best", 2, "--template", "_ c _", "--no_repeat_ngram", 1)
    assert [(row["id"], row["sample"]) for row in found] == [("x", 0), ("x", 1), ("y", 0), ("y", 1)]
    assert all(row["order"] == [0, -1, 1] and len(set(row["token_ids"])) == 3 for row in found)
    assert 0 > found[0]["score"] > found[1]["score"]
    # Without a blank there is only one output.
    found = rows("--best", 2, "--template", "b c", "--no_repeat_ngram", 1)
    assert [(row["id"], row["output"], row["score"]) for row in found] == [
        ("x", "b c", 0),
        ("y", "b c", 0),
    ]


@pytest.mark.parametrize(
    ("controls", "message"),
    [
        ({"beams": 2, "best": 3}, "only 2 beams"),
        ({"beams": 2, "top_p": 0.9}, "does not sample"),
        ({"best": 2, "strategy": "lowest_entropy"}, "left to right"),
        ({"beams": 0}, "beams must be a whole number from 1"),
    ],
)
def test_controls_that_do_not_go_with_beams_are_explained(trained, controls, message):
    with pytest.raises(UserError, match=message):
        bison_jax.load(trained).generate(["a"], **controls)
