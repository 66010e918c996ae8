"""Sampling, bans and templates: in the loop on scripted logits, and through a model."""

import collections
import concurrent.futures
import json

import jax
import numpy as np
import pytest
from support import SPECIAL, VOCABULARY, scripted

import bison_jax
from bison_jax import UserError
from bison_jax.runtime import runner

V, SEP = len(VOCABULARY), SPECIAL.sep
LEFT_TO_RIGHT = "left_to_right"
SOURCES = ["a b c", "d a b c a", "b", "c c d"]


def outputs(tables, strategy=LEFT_TO_RIGHT, **options):
    found = scripted(tables, strategy, **options)
    return [found.slot_ids[i, : found.length[i]].tolist() for i in range(len(tables))]


@pytest.mark.parametrize(
    ("knobs", "weights"),
    [
        ({}, [4, 3, 2, 1]),
        ({"temperature": 0.5}, [16, 9, 4, 1]),
        ({"top_k": 2}, [4, 3, 0, 0]),
        ({"top_p": 0.75}, [4, 3, 2, 0]),
        ({"top_k": 3, "top_p": 0.75}, [4, 3, 0, 0]),
        ({"top_k": 1, "temperature": 1000.0}, [1, 0, 0, 0]),
    ],
)
def test_samples_follow_the_distribution_that_is_asked_for(knobs, weights):
    table = np.full((8, V), -50, np.float32)
    table[:, :4], table[:, SPECIAL.mask] = np.log([4, 3, 2, 1]), 9
    drawn = np.array(outputs([table] * 500, rows=50, **{"temperature": 1.0} | knobs))
    shares, expected = (
        np.bincount(drawn.ravel(), minlength=4) / drawn.size,
        np.divide(weights, sum(weights)),
    )
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert not shares[expected == 0].any()
    # Slots are drawn independently.
    assert np.mean(drawn[:, 0] == drawn[:, 1]) == pytest.approx(expected @ expected, abs=0.07)


@pytest.mark.parametrize("name", ["left_to_right", "one_step_greedy", "highest_probability"])
def test_a_minimum_length_holds_back_the_end(name):
    table = np.zeros((6, V), np.float32)
    table[:, SEP], table[:, 1] = 5, 3
    assert outputs([table], name, min_length=4) == [[1] * 4]


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize(
    ("name", "block_size"),
    [
        ("left_to_right", 4),
        ("right_to_left", None),
        ("lowest_entropy", None),
        ("one_step_greedy", 4),
    ],
)
def test_no_ngram_repeats_in_any_order_of_uncovering(name, block_size, size):
    tables = np.random.default_rng(0).normal(size=(30, 10, V)).astype(np.float32)
    tables[:, :, :2] += 6
    tables[:, :, SEP] = -9

    def repeats(tokens):
        grams = [tuple(tokens[i : i + size]) for i in range(len(tokens) - size + 1)]
        return len(set(grams)) < len(grams)

    run = {"strategy": name, "block_size": block_size}
    free = outputs(tables, **run)
    held = outputs(tables, no_repeat_ngram=size, **run)
    assert sum(map(repeats, free)) > 20
    assert not any(map(repeats, held))
    assert all(len(tokens) == 10 for tokens in held)
    assert all(
        before == after for before, after in zip(free, held, strict=True) if not repeats(before)
    )


def test_log_probabilities_are_the_models_own():
    table = np.random.default_rng(0).normal(size=(4, V)).astype(np.float32)
    table[:, SEP] = 3
    found = scripted([table], LEFT_TO_RIGHT, min_length=4)
    table[:, [SPECIAL.mask, SPECIAL.pad, SPECIAL.cls]] = -np.inf
    expected = jax.nn.log_softmax(table)[np.arange(4), found.slot_ids[0]]
    np.testing.assert_allclose(found.log_probs[0], expected, rtol=1e-5)


@pytest.fixture(scope="module")
def model(paper):
    return bison_jax.load(paper)


def test_a_sample_depends_on_its_seed_and_not_on_the_batch(model):
    def samples(sources, **options):
        drawn = collections.defaultdict(list)
        for generation in model.generate(sources, temperature=5, samples=3, **options):
            assert generation.sample == len(drawn[generation.source])
            drawn[generation.source].append(tuple(generation.token_ids))
        return drawn

    together = samples(SOURCES, batch_size=4)
    assert (
        samples(SOURCES[::-1], batch_size=1) == together != samples(SOURCES, batch_size=4, seed=1)
    )
    assert samples(SOURCES[2:3], batch_size=1)["b"] == together["b"]
    assert any(len(set(drawn)) == 3 for drawn in together.values())


def test_pairs_never_write_the_unknown_token(model):
    drawn = model.generate(["a"], temperature=1000, samples=200, batch_size=4)
    written = {token for generation in drawn for token in generation.tokens}
    assert written == set(VOCABULARY) - {"[UNK]", "[SEP]", "[MASK]", "[CLS]", "[PAD]"}


@pytest.mark.parametrize("layout", ["full", "block"])
def test_a_template_fixes_its_words_and_each_blank_gets_one_token(paper, tmp_path, layout):
    folder = tmp_path / "model"
    folder.mkdir()
    for file in (paper / "model").iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    settings = json.loads((folder / "bison.json").read_text()) | {"layout": layout, "block_size": 5}
    (folder / "bison.json").write_text(json.dumps(settings))
    drawn = bison_jax.load(folder).generate(
        ["a"], template="It É _ _?", temperature=1000, samples=99
    )
    assert {(*g.tokens[:2], *g.tokens[4:]) for g in drawn} == {("it", "e", "?")}
    assert all(g.order == [-1, -1, 0, 1, -1] for g in drawn)
    assert all(g.text.startswith("It É") and g.text.endswith("?") for g in drawn)
    # A piece may go on with a blank's word, but not with a fixed one.
    assert ["##s" in {g.tokens[slot] for g in drawn} for slot in (2, 3)] == [False, True]


def test_a_blank_sees_the_words_to_its_right(model):
    first, second = (model.generate(["a"], template=f"_ {word}")[0] for word in "bc")
    assert abs(first.log_probs[0] - second.log_probs[0]) > 1e-5
    assert model.generate(["a"], template="b c")[0].text == "b c"


@pytest.mark.parametrize(
    ("controls", "message"),
    [
        ({"temperature": -1}, "temperature must be a number from 0"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"top_k": 1.5}, "top_k must be a whole number"),
        ({"top_p": 0}, "above 0"),
        ({"samples": None}, "samples must be"),
        ({"samples": 2, "temperature": 0}, "all samples are the same"),
        ({"min_length": 6}, "at most 5"),
        ({"template": "_ _ _ _ _ _"}, "has 6 tokens"),
        ({"template": " "}, "has 0 tokens"),
        ({"template": "_ zebra"}, "cannot spell"),
        ({"temprature": 1}, "Did you mean temperature"),
    ],
)
def test_a_wrong_control_is_explained(model, controls, message):
    with pytest.raises(UserError, match=message):
        model.stream(["a"], **controls)


def test_the_command_passes_the_controls_on(model, paper, command):
    flags = "--samples 2 --top_k 3 --seed 4 --min_length 3 --no_repeat_ngram 1 --log_probs"
    _, output, _ = command("generate", "--model", paper, "--text", "a b", *flags.split())
    expected = model.generate(["a b"], samples=2, top_k=3, seed=4, min_length=3, no_repeat_ngram=1)
    for line, generation in zip(output.splitlines(), expected, strict=True):
        row = json.loads(line)
        assert (row["token_ids"], row["sample"]) == (generation.token_ids, generation.sample)
        assert row["log_probs"] == pytest.approx(generation.log_probs, abs=1e-4)


def test_a_warm_model_compiles_nothing_more_and_serves_several_threads(paper):
    runner._program.cache_clear()  # of what other tests have compiled
    model, compilations = bison_jax.load(paper), []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: event.endswith("to_mlir_module_duration") and compilations.append(1)
    )
    model.warm_up(4, strategy="right_to_left", batch_size=4)
    assert len(compilations) == 3  # for 1, 2 and 4 rows
    calls = [SOURCES[: 1 + number % 4] for number in range(32)]

    def call(sources):
        return model.generate(sources, strategy="right_to_left", batch_size=4)

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert list(threads.map(call, calls)) == list(map(call, calls))
    assert len(compilations) == 3


def test_generation_and_analysis_run_only_while_they_hold_the_devices(model, monkeypatch):
    was_held, program, most = {}, runner.Call.program, runner.devices.max_lanes()

    def watched(call):
        def run(*inputs):
            was_held[call.function.__name__] = runner.free_lanes(most)._value < most
            return program(call)(*inputs)

        return run

    monkeypatch.setattr(runner.Call, "program", watched)
    model.analyze(["a b c"]).table()
    assert was_held == {"decode_chunk": True, "_attention": True}
