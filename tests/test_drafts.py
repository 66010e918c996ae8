"""Draft and verify writes what the plain search writes, in fewer passes."""

import json
import shutil

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DESCRIPTION, SPECIAL, bison, decoded, decoder_of, request_of, with_pointer
from support import random_params as encoder_params

import bison_jax
from bison_jax.codec.data_statistics import DataStatistics
from bison_jax.data.batches import pad
from bison_jax.decoding import guessing, scheduler
from bison_jax.decoding.searches.verify import DraftAndVerify
from bison_jax.inference import planning
from bison_jax.method.bison import Bison
from bison_jax.method.layouts.block import BlockLayout
from bison_jax.method.passes import Pass, Prediction
from bison_jax.models import backbone
from bison_jax.training.running.guide import learn_guide

CLS, SEP, MASK, PAD = SPECIAL
T = 9
MODERN = {"model_type": "modernbert", "local_attention": 8}
NO_GUIDE = guessing.as_table(guessing.NO_ENTRIES)


def model_of(family, has_pointer):
    """With a fresh pointer, which copies more often than not."""
    encoder = backbone.encoder_config(DESCRIPTION | family)
    params = encoder_params(0.3, encoder)
    if not has_pointer:
        return bison(BlockLayout(1), encoder), params
    network = with_pointer(BlockLayout(1), (1, 2, 9, SEP), encoder)
    return network, network.complete_params(params, seed=0)


@pytest.mark.parametrize(
    ("family", "has_pointer", "drafts", "controls"),
    [
        ({}, True, 3, {"batch_size": 1}),
        ({}, True, 12, {"batch_size": 2, "no_repeat_ngram": 2}),
        (MODERN, True, 2, {"batch_size": 4, "temperature": 0.7}),
        ({}, False, 1, {"batch_size": 2}),
    ],
)
def test_drafts_change_no_output(family, has_pointer, drafts, controls):
    (network, params), saved = model_of(family, has_pointer), []

    @settings(max_examples=15)
    @given(
        st.lists(st.lists(st.integers(0, 7), max_size=22), min_size=5, max_size=9),
        st.integers(0, T),
        st.booleans(),
    )
    def check(texts, min_length, is_guided):
        sources, seeds = [[CLS, *text, SEP] for text in texts], [(i, 7) for i in range(len(texts))]

        def run(**more):
            decoder = decoder_of(
                network, "left_to_right", T, min_length=min_length, **controls, **more
            )
            return decoded(decoder, params, sources, seeds)

        plain, guide = run(), NO_GUIDE
        if is_guided:  # by half of these very outputs, so that long runs of guesses are right
            targets = [[*each.token_ids, SEP][:T] for each in plain[:4]]
            guide = guessing.as_table(
                guessing.learn(pad(2 * sources[:4], 8, 24), pad(2 * targets, 8, T))
            )
        for ours, theirs in zip(run(drafts=drafts, guide=guide), plain, strict=True):
            assert (ours.token_ids, ours.order) == (theirs.token_ids, theirs.order)
            np.testing.assert_allclose(ours.log_probs, theirs.log_probs, atol=1e-3)
            assert ours.score == pytest.approx(theirs.score, abs=1e-2)
            saved.append(theirs.steps - ours.steps)

    check()
    assert min(saved) >= 0 and max(saved) >= min(drafts, 4)


def test_each_token_takes_one_pass_without_drafts(monkeypatch):
    passes, answer = [], Bison.run_pass

    def counted(*arguments, **named):
        jax.debug.callback(lambda: passes.append(1))
        return answer(*arguments, **named)

    monkeypatch.setattr(Bison, "run_pass", counted)
    network, params = model_of({}, has_pointer=True)
    decoded(decoder_of(network, "left_to_right", 5, min_length=5), params, [[CLS, 3, SEP]])
    jax.effects_barrier()
    assert len(passes) == 5


def test_an_edit_that_is_seen_after_a_wrong_guess_is_guessed_in_the_next_pass():
    """The model replaces 7 by 8 and 6 by 9, and goes on alike after either."""
    follows = np.zeros(DESCRIPTION["vocab_size"], int)
    follows[[MASK, 1, 7, 8, 2, 6, 9, 3]] = [1, 8, 2, 2, 9, 3, 3, SEP]

    def model(rows, query, cache):
        before = query.slot_ids[0, query.read - 1]  # Slot -1 is the last, and stays covered.
        logits = jax.nn.one_hot(jax.numpy.array(follows)[before], len(follows))
        return Pass(Prediction.of_all_tokens(logits), jax.numpy.ones(1, bool), cache)

    written, _ = scheduler.decode(
        DraftAndVerify(
            request_of("left_to_right", T, 1).uncover, jax.numpy.array(NO_GUIDE), drafts=5
        ),
        model=model,
        sources=jax.device_put(pad([[CLS, 1, 7, 2, 6, 3, SEP]], 1, 8)),
        keys=jax.random.key(0)[None],
        count=1,
        row_count=1,
    )
    assert written.slot_ids[0, :6].tolist() == [1, 8, 2, 9, 3, SEP]
    assert written.steps[0] == 3  # 1 8 | 2 | 9 3 [SEP], of which each would else take a pass


def guesses(source, guide, count):
    source = jax.tree.map(lambda x: jax.numpy.asarray(x[0]), pad([[CLS, *source, SEP]], 1, 8))
    context, found = guessing.start(source), []
    for _ in range(count):
        found.append(int(jax.jit(guessing.guess)(context, source, guide)))
        context = jax.jit(guessing.after)(context, found[-1], source)
    return found


def test_guesses_follow_the_source_and_make_the_edits_of_the_training_targets():
    assert guesses([3, 7, 4], NO_GUIDE, 4) == [3, 7, 4, SEP]
    # 7 is always replaced by 8 9, and 6 is always dropped.
    edits = {7: [8, 9], 6: []}
    texts = [[a, edited, b] for a in range(3) for b in range(3) for edited in edits if a != b]
    targets = [[*(x for token in text for x in edits.get(token, [token])), SEP] for text in texts]
    sources = [[CLS, *text, SEP] for text in texts]
    guide = guessing.as_table(learn_guide(sources, targets, np.arange(len(texts)))[0])
    assert guesses([3, 7, 4], guide, 5) == [3, 8, 9, 4, SEP]
    assert guesses([5, 6, 4], guide, 3) == [5, 4, SEP]


def test_guesses_drop_a_word_of_two_tokens_and_keep_one_that_starts_alike():
    # 6 7 is dropped, and 6 8 stays.
    texts = [[a, 6, second, b] for a in range(3) for b in range(3) for second in (7, 8) if a != b]
    targets = [[*(text[::3] if 7 in text else text), SEP] for text in texts]
    sources = [[CLS, *text, SEP] for text in texts]
    guide = guessing.as_table(learn_guide(sources, targets, np.arange(len(texts)))[0])
    assert guesses([3, 6, 7, 4], guide, 2) == [3, 4]
    assert guesses([3, 6, 8, 4], guide, 4) == [3, 6, 8, 4]


def test_drafts_are_on_for_few_rows_unless_the_user_or_the_search_says_otherwise(trained, paper):
    def drafts(folder, rows, **controls):
        request = bison_jax.load(folder).decoder(**controls).request
        count = planning.default_drafts(rows, "tpu", DataStatistics())
        return getattr(request.search(count), "drafts", 0)

    assert [drafts(trained, rows) for rows in (1, 64, 256)] == [7, 1, 0]
    assert [drafts(trained, 256, drafts=count) for count in (0, 5)] == [0, 5]
    assert drafts(trained, 1, beams=2) == drafts(trained, 1, template="a _") == 0
    assert drafts(paper, 1) == 0


def test_a_cpu_drafts_only_for_a_model_whose_guide_guesses_its_rows(trained):
    generator = np.random.default_rng(0)
    texts = generator.integers(5, 500, (2, 60, 8)).tolist()
    sources = [[CLS, *text, SEP] for text in texts[0]]
    for targets, share, drafts in ((texts[0], 1, 7), (texts[1], 1 / 9, 0)):
        _, guessed = learn_guide(sources, [[*text, SEP] for text in targets], np.arange(60))
        assert guessed == pytest.approx(share, abs=0.12)
        statistics = DataStatistics(guessed_percent=round(100 * guessed))
        assert planning.default_drafts(1, "cpu", statistics) == drafts
    assert 0 < bison_jax.load(trained).codec.statistics.guessed_percent < 100


def test_the_guide_is_saved_and_a_model_writes_the_same_without_it(trained, tmp_path, command):
    folder = shutil.copytree(trained / "model", tmp_path / "model")
    entries = json.loads((folder / "guide.json").read_text())["entries"]
    assert entries and bison_jax.load(folder).guide.tolist() == entries

    def generate(drafts):
        return command("generate", "--model", folder, "--text", "a b c d a", "--drafts", drafts)

    plain = generate(0)
    assert plain[0] == 0 and generate(2) == plain
    for damage in ([[1, 99999, 50]], [[1, 2]], None):
        (folder / "guide.json").write_text(json.dumps({"entries": damage}))
        status, _, error = generate(2)
        assert status == 2 and "guide.json is damaged" in error
    (folder / "guide.json").unlink()
    assert generate(2) == plain
