"""A small file is judged by folds, and its model knows how far to trust itself."""

import asyncio
import json
import random
import signal
from unittest import mock

import jax
import numpy as np
import pytest
from support import logged, write_table
from test_export import assert_same_generations, export_and_load, run_in_node

import bison_jax
from bison_jax.config import with_values
from bison_jax.data.examples import Example
from bison_jax.errors import Stopped
from bison_jax.inference.familiarity import Familiarity
from bison_jax.records.field_scores import scores_by_key
from bison_jax.records.schema import ANY_KEY, KEY, TEXT, Field, Schema
from bison_jax.scoring.tally import interval_of_a_share
from bison_jax.serving import completions
from bison_jax.serving.bodies import Completion
from bison_jax.tasks.folds import fold_numbers
from bison_jax.training import updating
from bison_jax.training.running.optimizer import make_optimizer
from bison_jax.training.running.trainer import Trainer

ROW_COUNT = 96
STEPS = 120
FOLD_STEPS = 100  # as many epochs, of 72 rows


def made_rows(count, seed):
    """The field `first` follows from the source, and `coin` is chance."""
    generator = random.Random(seed)
    sources = {" ".join(generator.choices("abcdef", k=5)) for _ in range(2 * count)}
    chosen = generator.sample(sorted(sources), count)
    return [(x, json.dumps({"first": x[0], "coin": generator.random() < 0.5})) for x in chosen]


@pytest.fixture(scope="module")
def small(backbone, tmp_path_factory):
    """The config of a run with two folds."""
    file = tmp_path_factory.mktemp("small") / "rows.csv"
    write_table(file, [("source", "target"), *made_rows(ROW_COUNT, seed=0)])
    values = {
        "model.name": backbone,
        "data.train": file,
        "train.folds": 2,
        "train.steps": STEPS,
        "train.learning_rate": 3e-3,
    }
    return with_values(bison_jax.Config(), values)


@pytest.fixture(scope="module")
def folded(small, tmp_path_factory):
    """Its workdir, and for each of its models the indices of the rows that it was shown."""
    workdir, shown, advance = tmp_path_factory.mktemp("folded"), [], Trainer.advance

    def noted(trainer):
        if trainer.step == 0:
            shown.append(set())
        shown[-1].update(trainer.batches.examples_at(trainer.step).tolist())
        return advance(trainer)

    with mock.patch.object(Trainer, "advance", noted):
        bison_jax.train_and_evaluate(small, workdir)
    return workdir, shown


def predictions_in(workdir):
    lines = (workdir / "dev_predictions.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def test_no_fold_has_seen_what_it_writes_and_the_kept_model_has_seen_all(small, folded):
    workdir, (first, second, kept) = folded
    sources = [row.source for rows in updating.splits_of(small).values() for row in rows]
    written = [sources.index(row["source"]) for row in predictions_in(workdir)]
    assert kept == set(range(ROW_COUNT))
    assert (set(written[:24]), set(written[24:])) == (kept - first, kept - second)
    assert len(set(written)) == 48

    results = json.loads((workdir / "results.json").read_text())
    assert (list(results), results["dev"]["folds"], results["dev"]["examples"]) == (["dev"], 2, 48)
    assert results["dev"]["lookup"]["exact_match"] < 75  # It would be 100 among all rows.


def test_the_chances_single_out_the_field_that_is_a_guess(folded):
    generations = bison_jax.load(folded[0]).generate([x for x, _ in made_rows(60, seed=1)])
    familiar = [each for each in generations if not each.unfamiliar]
    assert len(familiar) > 45
    assert 0.3 < np.mean([each.p_correct for each in familiar]) < 0.7
    first, coin = (np.mean([x.p_fields[key] for x in familiar]) for key in ("first", "coin"))
    assert first > coin + 0.05
    assert all(min(each.p_fields.values()) >= each.p_correct for each in familiar)


def test_an_unfamiliar_source_keeps_its_output_and_has_no_chance(folded, tmp_path, command):
    odd = "k ? it ] l"
    (generation,) = bison_jax.load(folded[0]).generate([odd])
    assert (generation.unfamiliar, generation.p_correct) == (True, 0)
    assert generation.p_fields == dict.fromkeys(generation.value, 0) != {}
    assert sum(row["unfamiliar"] for row in predictions_in(folded[0])) == 1  # 3% of 48

    flags = ("--model", folded[0], "--text", odd)
    assert json.loads(command("generate", *flags)[1])["unfamiliar"] is True
    command("generate", *flags, "--output", tmp_path / "out.csv")
    header, row = (tmp_path / "out.csv").read_text().splitlines()
    assert header.endswith(",p_correct,unfamiliar,error") and row.endswith(",0.0,true,")


def test_both_exported_programs_have_the_same_confidence(folded, tmp_path):
    model = bison_jax.load(folded[0])
    sources = ["k ? it ] l", *(source for source, _ in made_rows(5, seed=1))]
    expected = model.generate(sources)
    assert {each.unfamiliar for each in expected} == {True, False}
    in_python = export_and_load(model, tmp_path).generate(sources)
    assert_same_generations([generation._asdict() for generation in in_python], expected)
    assert_same_generations(
        run_in_node(tmp_path, "return model.generate(texts);", sources), expected
    )


def test_the_server_says_how_far_to_trust_an_answer(folded):
    model, sources = bison_jax.load(folded[0]), ["k ? it ] l", "a b c d e"]
    odd, usual = model.generate(sources)
    engine = mock.Mock(model=model, answer=mock.AsyncMock(return_value=[[odd], [usual]]))
    answer = asyncio.run(completions.complete(engine, "any", Completion(prompt=sources)))
    assert answer["bison"] == {"p_correct": 0, "unfamiliar": True, "answered_by": "model"}
    assert answer["choices"][1]["bison"]["p_correct"] == usual.p_correct > 0


def test_the_report_gives_an_interval_and_says_what_would_help(folded, command):
    _, said, _ = command("train", "--workdir", folded[0], "--summary")
    said = " ".join(said.split())
    results = json.loads((folded[0] / "results.json").read_text())
    low, high = interval_of_a_share(results["dev"]["exact_match"], 48)
    assert [interval_of_a_share(100, 96), interval_of_a_share(50, 100)] == [
        [96.15, 100],
        [40.38, 59.62],
    ]
    assert f"exact_match would likely lie between {low:.0f} and {high:.0f}." in said
    assert "On 48 held-out examples" in said and "More minutes would not help" in said


def test_a_run_that_is_stopped_in_a_fold_and_after_them_ends_as_an_unbroken_one(
    small, folded, tmp_path
):
    advance, taken = Trainer.advance, []

    def stopping(trainer):
        taken.append(trainer.step)
        if len(taken) in (FOLD_STEPS + 5, 2 * FOLD_STEPS + 15):
            signal.raise_signal(signal.SIGINT)
        return advance(trainer)

    with mock.patch.object(Trainer, "advance", stopping):
        for _ in range(2):
            with pytest.raises(Stopped):
                bison_jax.train_and_evaluate(small, tmp_path)
        bison_jax.train_and_evaluate(small, tmp_path)
    assert len(taken) == 2 * FOLD_STEPS + STEPS + 5  # Only the stopped fold began again.
    assert logged(tmp_path) == logged(folded[0])
    for name in ("results.json", "dev_predictions.jsonl", "model/calibration.json"):
        assert (tmp_path / name).read_text() == (folded[0] / name).read_text()
    params = [jax.device_get(bison_jax.load(x).params) for x in (tmp_path, folded[0])]
    jax.tree.map(np.testing.assert_array_equal, *params)


def test_an_update_trains_anew_so_that_its_folds_are_fair(small, folded, tmp_path, command):
    old_source, _ = made_rows(ROW_COUNT, seed=0)[0]
    correction = (old_source, '{"first": "e", "coin": true}')
    file = write_table(tmp_path / "more.csv", [("source", "target"), correction])
    flags = ("--update", folded[0], f"--config.train.steps={STEPS}", "--workdir", tmp_path / "run")
    status, said, log = command("train", file, *flags)
    assert status == 0 and "old dev examples, exact_match went from" in log
    saved = json.loads((tmp_path / "run/config.json").read_text())
    assert (saved["model"]["name"], saved["train"]["init_from"]) == (small.model.name, None)
    assert json.loads(said)["dev"]["folds"] == 2

    again = with_values(updating.config_for(str(tmp_path / "run")), {"data.train": file})
    rows = updating.splits_of(again)
    assert sum(map(len, rows.values())) == ROW_COUNT
    assert correction in [row[:2] for row in rows["train"]]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"data.eval_limit": 5}, "beside data.dev"),
        ({"train.patience": 2}, "need a dev set"),
        ({"train.folds": 20, "train.init_from": "parent"}, "from a trained model"),
    ],
)
def test_folds_that_would_mislead_are_refused(values, message, small, folded, tmp_path):
    if "train.init_from" in values:
        values = values | {"train.init_from": folded[0]}
    with pytest.raises(bison_jax.UserError, match=message):
        bison_jax.train_and_evaluate(with_values(small, values), tmp_path)


def test_sources_that_read_alike_share_a_fold():
    rows = [Example(text) for n in range(40) for text in (f"Row é {n}", f"row e  {n}")]
    numbers = fold_numbers(rows, 1)
    assert numbers[::2] == numbers[1::2]
    assert np.bincount(numbers).tolist() == [20] * 4


def test_what_is_saved_of_the_sources_does_not_confirm_a_guess_at_one():
    generator = np.random.default_rng(0)
    states = generator.normal(size=(400, 384)) / np.sqrt(1 + np.arange(384))
    states[0] = 3 * generator.normal(size=384) / 7  # a secret, unlike all other rows
    taught, unseen = states[:200], states[200:]
    familiarity = Familiarity.of(taught)
    basis, _ = np.linalg.qr(familiarity.directions.T)

    def outside_the_span(vectors):
        offsets = vectors - familiarity.centre
        return np.linalg.norm(offsets - offsets @ basis @ basis.T, axis=1) / np.linalg.norm(
            offsets, axis=1
        )

    # With every direction, it would be 0 for each taught source.
    assert outside_the_span(taught).min() > 0.6 * outside_the_span(unseen).min()
    assert familiarity.distances(taught[0]) > familiarity.distances(unseen).max()


def test_a_fields_score_is_that_of_its_own_tokens():
    fields = (Field(("a",), TEXT), Field((ANY_KEY,), KEY), Field((ANY_KEY,), TEXT))
    codes = [100, 1, 2, 101, 3, 102, 4, 100, 5]
    log_probs = [-(2.0**power) for power in range(10)]
    found = scores_by_key(
        ["a", "3", "b"], codes, log_probs, 100, Schema(fields), lambda x: str(x[0])
    )
    assert found == {"a": -(7 + 128 + 256), "3": -(8 + 16 + 32 + 64), "b": -512}


def test_only_the_heads_and_hints_get_the_higher_rate():
    params = {part: {"weight": np.ones((2, 2))} for part in ("words", "layer_0", "pointer", "head")}

    def updates(factor):
        optimizer = make_optimizer(head_factor=factor)
        found, _ = optimizer.update(params, optimizer.init(params), params)
        return np.array([found[part]["weight"][0, 0] for part in params])

    np.testing.assert_allclose(updates(5) / updates(1), [1, 1, 5, 5], rtol=1e-6)


def test_a_rare_kind_of_source_is_familiar_and_a_single_one_is_not():
    generator = np.random.default_rng(0)
    states = generator.normal(size=(320, 64))
    states[:12, 0] += 30  # six of them are taught
    states[12:14, 1] += 30  # and one of these
    familiarity = Familiarity.of(states[::2])
    distances = familiarity.distances(states[1::2])
    assert distances[:6].max() < 2 * distances[7:].max() < distances[6]
