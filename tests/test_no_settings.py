"""From a file to a model with no settings: the minutes, the report, and updates."""

import json
import random
import re
import shutil
from unittest import mock

import datasets
import pandas
import pytest
from support import CASES, TINY, logged, write_table

import bison_jax
from bison_jax.codec.data_statistics import DataStatistics
from bison_jax.config import with_values
from bison_jax.data.examples import Example
from bison_jax.inference.planning import Plan
from bison_jax.scoring import accepting
from bison_jax.scoring.sari import sari
from bison_jax.tasks import load_splits
from bison_jax.training import fitting, updating
from bison_jax.training.choosing import encoders, profile, steps
from bison_jax.training.choosing.facts import Timing
from bison_jax.training.judging import report, selection
from bison_jax.training.running import pace
from bison_jax.training.running.preparing import starting_point

WORDS = ["house", "river", "garden", "table", "window", "letter", "winter", "market", "doctor"]
CARD = "4556737586899855"


def records(count):
    generator = random.Random(0)
    sources = [generator.sample(WORDS, 6) for _ in range(count)]
    return [
        Example(" ".join(words), json.dumps({"first_word": words[0], "last_word": words[5]}))
        for words in sources
    ]


def test_train_goes_from_a_file_to_a_report_with_nothing_but_the_minutes(tmp_path, command):
    pairs = [(row.source, row.target) for row in records(300)]
    file = write_table(tmp_path / "pairs.csv", [("source", "target"), *pairs])
    status, results, log = command("train", file, "--minutes", 0.25, "--workdir", tmp_path / "run")
    assert status == 0, log
    assert f"The encoder is {TINY}" in log
    assert "The targets are records" in log
    assert "To use it: bison-jax generate" in log and len(log.splitlines()) < 45

    planned = int(re.search(r"Training (\d+) steps", log)[1])
    config = json.loads((tmp_path / "run/config.json").read_text())
    assert config["train"]["steps"] == planned == logged(tmp_path / "run")[-1]["step"]
    assert json.loads(results).keys() == {"dev"} and json.loads(results)["dev"]["folds"] == 2
    assert bison_jax.load(tmp_path / "run").codec.json_keys == ("first_word", "last_word")


@pytest.mark.parametrize(
    ("count", "platform", "widths"),
    [(30, "cpu", [512]), (1000, "cpu", [64, 192, 512]), (1000, "gpu", [512])],
)
def test_one_long_source_does_not_widen_the_scoring_of_many(count, platform, widths):
    network = mock.Mock(config=mock.Mock(layers=3, width=384))
    network.cache_config = network.config
    statistics = DataStatistics(source_length=192)
    plan = Plan(
        network, 512, 16, platform=platform, statistics=statistics, prefers_few_programs=True
    )
    assert sorted({chunk.width for chunk in plan.chunks([40] * count + [150, 500])}) == widths


def test_no_phrase_holds_what_is_copied_or_what_few_rows_have():
    rows = records(300)
    secret = Example("house", json.dumps({"first_word": f"{CARD} zebra quartz " * 9}))
    config = with_values(bison_jax.Config(), {"model.name": TINY, "data.phrases": True})
    codec = starting_point(config).model.codec.fit([*rows, secret, secret])
    texts = b"|".join(codec.tokenizer.phrases).decode()
    assert '{"first_word": "' in texts and not any(x in texts for x in [*WORDS, "zebra", "455"])
    targets = [row.target for row in rows[:20]]
    encoded = codec.target_tokens([row.source for row in rows[:20]], targets)
    assert len(encoded[0]) == 5
    assert [codec.decode(codes, "") for codes in encoded] == targets


def timed_trainer(monkeypatch, seconds_of_run):
    """Its steps take turns among four shapes, of which the first has 0.4 of the mean work."""
    clock, runs, trainer = [0.0], [], mock.Mock(step=0, state={})
    trainer.batches.steps_per_epoch = 8
    trainer.padded_work_at = trainer.shape_at = lambda step: 1 + step % 4

    def advance():
        assert trainer.step == 0
        clock[0] += seconds_of_run(len(runs))
        runs.append(trainer.step)
        trainer.step += 1

    trainer.advance = advance
    monkeypatch.setattr(pace, "time", mock.Mock(perf_counter=lambda: clock[0], monotonic=int))
    return trainer, runs


@pytest.mark.parametrize(("minutes", "timed"), [(1, 4), (30, 72)])
def test_the_pace_is_that_of_all_shapes_and_not_of_a_first_run(minutes, timed, monkeypatch):
    trainer, runs = timed_trainer(monkeypatch, lambda run: 0.25 if run else 7)
    timing = pace.time_steps(trainer, minutes, 0)
    assert timing[:2] == pytest.approx((0.25 / 0.4, 7))
    assert (timing.shapes_left, len(runs)) == (3, 1 + timed)


def test_the_pace_counts_the_slow_steps(monkeypatch):
    trainer, _ = timed_trainer(monkeypatch, lambda run: 0.56 if run % 4 == 3 else 0.08)
    assert pace.time_steps(trainer, 30, 0).step_seconds == pytest.approx(0.5, abs=0.02)


@pytest.fixture(scope="module")
def fitted(backbone, tmp_path_factory):
    """By `fit`, on rows in memory, and on a machine whose pace is given."""
    workdir, generator = tmp_path_factory.mktemp("fitted"), random.Random(0)
    sources = [" ".join(generator.choices("abcdef", k=5)) for _ in range(400)]
    pairs = [(source, json.dumps({"it": source[0]})) for source in sources]
    with pytest.MonkeyPatch.context() as patch:
        for kind in encoders.ENCODERS:
            patch.setitem(encoders.ENCODERS, kind, (encoders.Encoder(str(backbone), 32, 2, 1),))
        patch.setattr(encoders, "_DROPOUT", 0.0)
        patch.setattr(profile, "FEW_SOURCES", 0)
        patch.setattr(pace, "time_steps", lambda *_: Timing(200, 0, 0, steps_per_epoch=23))
        model = bison_jax.fit(pairs, minutes=1000, workdir=workdir)
    return model, workdir


def test_fit_gives_a_model_whose_choices_are_saved(fitted, command):
    model, workdir = fitted
    (generation,) = model.generate(["c a b a a"])
    assert (generation.text, generation.value) == ('{"it": "c"}', {"it": "c"})
    assert generation.tokens == ["<it>", "c"]
    saved = json.loads((workdir / "config.json").read_text())
    assert {"model.name", "model.slot_layers", "data.records", "train.steps"} < {
        *saved["from_data"]
    }
    assert 200 < saved["train"]["steps"] <= 300
    status, said, _ = command("train", "--workdir", workdir, "--summary")
    assert (
        status == 0 and len(said.splitlines()) < 25 and max(map(len, said.splitlines()[:-2])) <= 100
    )
    assert said.split()[6] == "exact_match" and "valid_json" in said


def test_generate_writes_a_table_with_the_inputs_columns_and_the_fields(fitted, tmp_path, command):
    file = write_table(tmp_path / "in.csv", [("No.", "Source"), ("007", "c a b a a")])
    flags = ("--model", fitted[1], "--input", file)
    assert command("generate", *flags, "--output", tmp_path / "out.csv")[0] == 0
    header, row = (tmp_path / "out.csv").read_text().splitlines()
    assert (header, row[:16]) == ("No.,Source,it,p_correct,unfamiliar,error", "007,c a b a a,c,")
    assert json.loads(command("generate", *flags)[1])["value"] == {"it": "c"}


def test_damaged_phrases_are_refused(tmp_path):
    folder = shutil.copytree(CASES.parent / "released/format_4/model", tmp_path / "model")
    for text in ('{"codes": [[1, 2]]}', '{"codes": [[9999999]]}', "{}"):
        (folder / "phrases.json").write_text(text)
        with pytest.raises(bison_jax.UserError, match=r"phrases\.json is damaged"):
            bison_jax.load(folder)


def test_an_update_learns_the_new_and_keeps_the_old(fitted, tmp_path, command):
    generator, workdir = random.Random(1), fitted[1]
    new = [("k " + " ".join(generator.choices("abcdef", k=4)), '{"j": true}') for _ in range(40)]
    file = write_table(tmp_path / "more.csv", [("source", "target"), *new])
    flags = (
        "--config.train.steps",
        200,
        "--config.train.eval_every=100",
        "--workdir",
        tmp_path / "run",
    )
    status, said, log = command("train", file, "--update", workdir, *flags)
    results = json.loads(said)
    assert status == 0 and "old dev examples, exact_match went from 100.0 to 100.0" in log
    assert [results[x]["new"]["exact_match"] for x in ("parent_dev", "dev")] == [0, 100]

    # Its own parent's rows come with it.
    again = with_values(updating.config_for(str(tmp_path / "run")), {"data.train": file})
    assert len(updating.splits_of(again)["train"]) > 340
    gone = shutil.copytree(workdir, tmp_path / "gone", ignore=shutil.ignore_patterns("*rows.*"))
    status, _, log = command("train", file, "--update", gone, "--workdir", tmp_path / "other")
    assert status == 2 and "old data" in log and "init_from" in log


def test_training_further_says_what_was_forgotten(fitted, tmp_path, command):
    file = write_table(tmp_path / "more.csv", [("source", "target"), *[("a b", '{"it": "l"}')] * 9])
    flags = (f"--config.train.init_from={fitted[1]}", "--config.train.steps=40", "--dev", file)
    flags += ("--config.train.eval_every=40",)
    status, said, log = command("train", file, *flags, "--workdir", tmp_path / "run")
    before, after = selection.old_dev_scores(json.loads(said))
    assert status == 0 and before["exact_match"] == 100 > 50 > after["exact_match"]
    assert "It has forgotten" in log


def test_timing_the_steps_leaves_a_run_as_it_is(config, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "MAX_EPOCHS", config.train.epochs)
    monkeypatch.setattr(steps, "_MIN_STEPS_OF_A_SMALL_FILE", 1)
    monkeypatch.setattr(steps, "bucket_count", lambda *_: 1)  # as in the run without minutes
    monkeypatch.setattr(steps, "shape_delay", lambda *_: 0)
    monkeypatch.setattr(steps, "gains_by_bfloat16", lambda *_: False)
    monkeypatch.setattr(pace, "_MAX_TIMED_STEPS", 5)
    config.train.minutes, config.train.eval_every = 1000, 4
    bison_jax.train_and_evaluate(config, tmp_path)
    assert logged(tmp_path) == logged(trained)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--minutes", "0"], "train.minutes must be from"),
        (["--minutes", "2", "--config.train.steps=3"], "no effect beside train.steps"),
        (["--source", "a", "--config.data.source=b"], "given twice"),
        (["--update", CASES], "not a workdir"),
    ],
)
def test_a_mistake_in_the_short_form_is_named(words, message, pairs, tmp_path, command):
    status, _, log = command("train", pairs / "train.csv", "--workdir", tmp_path, *words)
    assert status == 2 and message in log


@pytest.mark.parametrize("given", [{"train": []}, ["ab"], [("a", "b", "c")], 7])
def test_fit_refuses_what_is_no_pairs(given, tmp_path):
    with pytest.raises(bison_jax.UserError, match="pair"):
        bison_jax.fit(given, workdir=tmp_path)


@pytest.fixture
def read_by_fit(tmp_path, monkeypatch):
    class Read(Exception):
        pass

    def train(config, workdir, started):
        raise Read(load_splits(config.data))

    def read(*arguments, **options):
        with pytest.raises(Read) as raised:
            bison_jax.fit(*arguments, **options, workdir=tmp_path)
        return {split: [row[:2] for row in rows] for split, rows in raised.value.args[0].items()}

    monkeypatch.setattr(fitting.run, "train", train)
    return read


def test_fit_reads_a_data_frame_as_it_would_a_file(read_by_fit):
    frame = pandas.DataFrame({"Q": ["007", "b", "c"], "A": ["x", pandas.NA, 3], "more": [{1}] * 3})
    found = read_by_fit(frame, dev=[{"q": "d", "a": "y"}], source="q", target="a")
    assert found == {"train": [("007", "x"), ("c", "3")], "dev": [("d", "y")]}


@pytest.mark.parametrize("form", [None, "numpy"])
def test_fit_reads_the_classes_of_a_dataset_by_their_names(form, read_by_fit):
    given = datasets.Dataset.from_dict({"source": ["a", "b", "c"], "target": [1, -1, 0]})
    given = given.cast_column("target", datasets.ClassLabel(names=["ham", "spam"]))
    dev = given.select([0]).to_iterable_dataset()
    found = read_by_fit(given.with_format(form), dev=dev)
    assert found == {"train": [("a", "spam"), ("c", "ham")], "dev": [("a", "spam")]}
    for wrong in (given[:2], datasets.DatasetDict(train=given)):
        with pytest.raises(bison_jax.UserError, match=r"one split.*select"):
            bison_jax.fit(wrong)


def test_sari_gives_nothing_for_edits_that_were_not_made():
    source, wanted = "the the cat sat on a mat", "the cat sat on the mat"
    assert sari([source], [wanted], [[wanted]]) == sari([source], [source], [[source]]) == 100
    # It keeps all, and adds and deletes nothing. Among single words nothing was to be added.
    kept = [2 * 6 / (7 + 6), 2 * 3 / (6 + 3), 2 * 2 / (5 + 2), 2 * 1 / (4 + 1)]
    assert sari([source], [source], [[wanted]]) == pytest.approx(
        100 * (sum(kept) + 1) / 12, abs=0.01
    )


def test_the_threshold_is_the_lowest_that_is_precise_enough():
    judged = [(0.9, True)] * 38 + [(0.8, False)] * 2 + [(0.7, True), (0.7, False)]
    assert accepting.threshold(judged) == 0.8 and accepting.threshold(judged[20:]) is None
    assert (
        accepting.threshold(judged[:40]) == accepting.threshold([*judged[:38], (0.1, True)]) == 0.5
    )
    assert accepting.scores(judged, 0.8) == {"threshold": 0.8, "share": 95.24, "precision": 95}


def test_the_report_leads_with_the_score_that_picks_the_model_and_shows_what_differs():
    scores = {"copy": {"sari": 1, "exact_match": 1, "chrf": 1}}
    assert report.shown_scores(scores, "sari") == ["sari", "exact_match", "chrf"]
    assert report.shown_scores(scores, "loss") == ["exact_match", "chrf"]
    assert (
        report.difference("The cat sat.", "the cat  sat") == "[-The-]{+the+} cat[- sat.-]{+  sat+}"
    )
