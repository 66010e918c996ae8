"""From a file to a model with no settings: what is chosen, the budget, the report, and updates."""

import json
import random
import shutil
from unittest import mock

import datasets
import pandas
import pytest
from support import CASES, TINY, demand_of, logged, write_table

import bison_jax
from bison_jax.codec.data_statistics import DataStatistics
from bison_jax.config import with_values
from bison_jax.data.examples import Example
from bison_jax.inference.planning import Plan
from bison_jax.runtime import devices
from bison_jax.scoring import accepting
from bison_jax.scoring.sari import sari
from bison_jax.tasks import load_splits
from bison_jax.training import fitting, updating
from bison_jax.training.choosing import budget
from bison_jax.training.choosing import encoders as choosing
from bison_jax.training.judging import report, selection
from bison_jax.training.running import preparing

WORDS = ["house", "river", "garden", "table", "window", "letter", "winter", "market", "doctor"]
OTHER_WORDS = ["red", "green", "blue", "black", "white", "slow", "fast", "tall", "short"]
CARD = "4556737586899855"


def rows(make, count=300):
    generator = random.Random(0)
    return [Example(*make(generator.sample(WORDS, 6), number)) for number in range(count)]


PROSE = rows(lambda words, n: (" ".join(words), " ".join(reversed(words))))
RECORDS = rows(lambda x, n: (" ".join(x), json.dumps({"first_word": x[0], "last_word": x[5]})))
SPELLINGS = rows(lambda x, n: (x[0][:3] + x[1], " ".join(x[0][:3] + x[1]).upper() + str(n)))
LABELS = rows(lambda x, n: (f"{x[0]} {x[1]}", "odd" if n % 2 else "even"))
GERMAN = rows(lambda x, n: (f"Die Häuser gehören zu den Flüssen {n}", "Schöne Grüße übrigens"))
LONG = rows(lambda x, n: (" ".join(x * 100), x[0]), 20)


def choices(data, monkeypatch, peak, **values):
    monkeypatch.setattr(devices, "peak_operations", lambda dtype: peak)
    config = with_values(bison_jax.Config(), {"train.minutes": 5} | values)
    start = preparing.starting_point(with_values(config, {"model.name": TINY}))
    _, codec = preparing._fitted_codec(start, data)
    return choosing.with_encoder(config, data, codec), codec


def chosen(*arguments, **values):
    config, codec = choices(*arguments, **values)
    return config.model, codec


@pytest.mark.parametrize(
    ("data", "name", "letters", "phrases"),
    [
        (PROSE, "L-2_H-128", False, False),
        (RECORDS, "L-2_H-128", False, True),
        (SPELLINGS, "L-2_H-128", True, False),
        (LABELS, "L-2_H-128", False, False),
        (GERMAN[:4], "multilingual", False, False),
        (LONG, "ModernBERT", False, False),
    ],
)
def test_the_data_chooses(data, name, letters, phrases, monkeypatch):
    model, codec = chosen(data, monkeypatch, peak=1e9)
    assert name in model.name and codec.settings.letters == letters
    assert bool(codec.phrases) == phrases
    targets = [row.target for row in data[:20]]
    assert [codec.decode(x, "") for x in codec.target_tokens(targets, targets)] == targets


def test_more_time_or_a_faster_device_gets_a_larger_encoder(monkeypatch):
    found = [chosen(PROSE, monkeypatch, peak)[0] for peak in (1e9, 2e10, 1e14)]
    assert [(x.layers, x.slot_layers) for x in found] == [(2, None), (3, 1), (12, None)]
    assert chosen(PROSE, monkeypatch, 1e9, **{"train.minutes": 72})[0] == found[1]
    assert [x.dropout for x in found] == ["auto", 0.1, 0.1]


def test_targets_with_many_words_of_their_own_keep_a_small_encoder_for_more_steps(monkeypatch):
    def choice(source, target, **values):
        data = [Example(source(row.source), target(row.source)) for row in PROSE] * 40
        return choices(data, monkeypatch, 5e10, **{"train.minutes": 30} | values)[0]

    def twice(text):
        return f"{text} {text}"

    def others(text):
        return " ".join(OTHER_WORDS[WORDS.index(word)] for word in twice(text).split())

    copied, written = choice(twice, twice), choice(twice, others, **{"data.phrases": False})
    assert (copied.model.layers, copied.train.batch_size) == (6, None)
    assert (written.model.layers, written.train.batch_size) == (2, 64)
    assert written.train.learning_rate == 2 * 1.5e-3
    own = choice(twice, others, **{"data.phrases": False, "train.learning_rate": 1e-3})
    assert (own.train.batch_size, own.train.learning_rate) == (None, 1e-3)


def test_rewording_gets_a_larger_encoder_sooner_than_editing_or_records_do(monkeypatch):
    def layers(make):
        data = [Example(row.source, make(row.source.split())) for row in PROSE] * 10
        return chosen(data, monkeypatch, 2e10)[0].layers

    def reworded(words):
        return " ".join(OTHER_WORDS[WORDS.index(word)] for word in words)

    assert layers(reworded) == 3
    assert layers(lambda words: " ".join(words).capitalize()) == 2
    assert layers(lambda words: json.dumps({"the first of all the words": words[0]})) == 2


@pytest.mark.parametrize(
    ("count", "platform", "widths"),
    [(30, "cpu", [512]), (1000, "cpu", [64, 192, 512]), (1000, "gpu", [512])],
)
def test_one_long_source_does_not_widen_the_scoring_of_many(count, platform, widths):
    network = mock.Mock(config=mock.Mock(layers=3, width=384))
    network.cache_config = network.config
    demand, statistics = demand_of("left_to_right", 16, 1), DataStatistics(source_length=192)
    plan = Plan(network, demand, 512, platform=platform, statistics=statistics, is_frugal=True)
    assert sorted({chunk.width for chunk in plan.chunks([40] * count + [150, 500])}) == widths


def test_no_phrase_holds_what_is_copied_or_what_few_rows_have(monkeypatch):
    secret = Example("house", json.dumps({"first_word": f"{CARD} zebra quartz " * 9}))
    _, codec = chosen([*RECORDS, secret, secret], monkeypatch, 1e9)
    texts = b"|".join(codec.tokenizer.phrases).decode()
    assert '{"first_word": "' in texts and not any(x in texts for x in [*WORDS, "zebra", "455"])
    assert len(codec.target_tokens([RECORDS[0].source], [RECORDS[0].target])[0]) == 5


@pytest.mark.parametrize(("epoch", "dev"), [(10_000, 500), (100, 500), (10_000, 100_000)])
def test_the_plan_fills_the_budget(epoch, dev):
    config = with_values(bison_jax.Config(), {"train.minutes": 5, "train.batch_size": 16})
    planned = budget.within(config, budget.Pace(0.1, 8), 40, epoch, {"dev": dev})
    steps, scored = planned.train.steps, planned.data.eval_limit or dev
    scorings = -(-steps // planned.train.eval_every)
    assert 240 < 40 + 8 + 0.1 * steps + scorings * (1 + 0.1 * scored / 16) < 310
    assert (scorings > 1) == (epoch == 100) and (scored < dev) == (dev > 500)


def timed_trainer(monkeypatch, shapes, seconds_at):
    """Its steps take turns among the shapes, and move the budget's clock."""
    clock, trainer = [0.0], mock.Mock(step=0, state={})
    trainer.compile_shapes.return_value, trainer.batches.steps_per_epoch = shapes, 8
    trainer.length_at = trainer.shape_at = lambda step: 10 * (1 + step % shapes)

    def advance():
        clock[0] += seconds_at(trainer.step, trainer.length_at(trainer.step))
        trainer.step += 1

    trainer.advance = advance
    monkeypatch.setattr(budget, "time", mock.Mock(perf_counter=lambda: clock[0]))
    return trainer


@pytest.mark.parametrize(("minutes", "steps"), [(1, 7), (30, 28)])
def test_the_pace_is_not_that_of_a_programs_first_run(minutes, steps, monkeypatch):
    trainer = timed_trainer(monkeypatch, 4, lambda step, length: 0.02 * length + 1.1 * (step < 4))
    assert budget.pace(trainer, minutes).step == pytest.approx(0.5)
    assert trainer.step == steps


def test_the_pace_counts_the_slow_steps(monkeypatch):
    trainer = timed_trainer(monkeypatch, 1, lambda step, _: 1.4 if step % 4 == 3 else 0.2)
    assert budget.pace(trainer, 30).step == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(("rows", "wanted"), [(40_000, 400_000), (1_000_000, 500_000)])
def test_targets_with_many_tokens_of_their_own_need_many_examples(rows, wanted):
    assert choosing._enough_examples(rows, False, True, [[1, 2]], [[*range(3, 20)]]) == wanted


def test_a_small_file_is_not_learnt_by_heart():
    config = with_values(bison_jax.Config(), {"train.minutes": 600, "train.batch_size": 16})
    assert budget.within(config, budget.Pace(0.1, 8), 40, 10, {}).train.steps == 400


@pytest.fixture(scope="module")
def fitted(backbone, tmp_path_factory):
    """By `fit`, on rows in memory, and on a machine whose pace is given."""
    workdir, generator = tmp_path_factory.mktemp("fitted"), random.Random(0)
    sources = [" ".join(generator.choices("abcdef", k=5)) for _ in range(400)]
    pairs = [(source, json.dumps({"it": source[0]})) for source in sources]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choosing, "SMALLEST", str(backbone))
        patch.setitem(choosing.LADDERS, "English", (choosing.Encoder(str(backbone), 32, 2, 1),))
        patch.setattr(budget, "pace", lambda *_: budget.Pace(200, 0))
        patch.setattr(choosing, "_DROPOUT", 0.0)
        model = bison_jax.fit(pairs, minutes=1000, workdir=workdir)
    return model, workdir


def test_fit_gives_a_model_whose_choices_are_saved(fitted, command):
    model, workdir = fitted
    assert [x.text for x in model.generate(["c a b a a"])] == ['{"it": "c"}']
    assert len(model.generate(["c a b a a"])[0].tokens) == 3
    saved = json.loads((workdir / "config.json").read_text())
    assert {"model.name", "model.slot_layers", "data.phrases", "train.steps"} < {
        *saved["from_data"]
    }
    assert 200 < saved["train"]["steps"] <= 300
    status, said, _ = command("train", "--workdir", workdir, "--summary")
    assert (
        status == 0 and len(said.splitlines()) < 25 and max(map(len, said.splitlines()[:-2])) <= 100
    )
    assert said.split()[6] == "exact_match" and "valid JSON" in said


def test_damaged_phrases_are_refused(fitted, tmp_path):
    folder = shutil.copytree(fitted[1] / "model", tmp_path / "model")
    for text in ('{"codes": [[1, 2]]}', '{"codes": [[9999999]]}', "{}"):
        (folder / "phrases.json").write_text(text)
        with pytest.raises(bison_jax.UserError, match=r"phrases\.json is damaged"):
            bison_jax.load(folder)


def test_an_update_learns_the_new_and_keeps_the_old(fitted, tmp_path, command):
    generator, workdir = random.Random(1), fitted[1]
    new = [("k " + " ".join(generator.choices("abcdef", k=4)), '{"it": "l"}') for _ in range(40)]
    file = write_table(tmp_path / "more.csv", [("source", "target"), *new])
    flags = ("--config.train.steps", 200, "--workdir", tmp_path / "run")
    status, said, log = command("train", file, "--update", workdir, *flags)
    results = json.loads(said)
    assert status == 0 and "old dev examples, exact_match went from 100.0 to 100.0" in log
    assert [results[x]["new"]["exact_match"] for x in ("parent_dev", "dev")] == [0, 100]

    # Its own parent's rows come with it.
    again = with_values(updating.config_for(str(tmp_path / "run")), {"data.train": file})
    assert len(updating.splits_of(again)["train"]) > 340
    gone = shutil.copytree(workdir, tmp_path / "gone", ignore=shutil.ignore_patterns("train_rows*"))
    status, _, log = command("train", file, "--update", gone, "--workdir", tmp_path / "other")
    assert status == 2 and "old data" in log and "init_from" in log


def test_training_further_says_what_was_forgotten(fitted, tmp_path, command):
    file = write_table(tmp_path / "more.csv", [("source", "target"), *[("a b", '{"it": "l"}')] * 9])
    flags = (f"--config.train.init_from={fitted[1]}", "--config.train.steps=40", "--dev", file)
    status, said, log = command("train", file, *flags, "--workdir", tmp_path / "run")
    before, after = selection.on_old_dev(json.loads(said))
    assert status == 0 and before["exact_match"] == 100 > 50 > after["exact_match"]
    assert "It has forgotten" in log


def test_timing_the_steps_leaves_a_run_as_it_is(config, trained, tmp_path, monkeypatch):
    planned = {"train.steps": 12, "train.eval_every": 4}
    monkeypatch.setattr(budget, "within", lambda config, *_: with_values(config, planned))
    config.train.minutes = 10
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
    assert accepting.threshold(judged[:40]) == 0
    assert accepting.scores(judged, 0.8) == {"threshold": 0.8, "share": 95.24, "precision": 95}


def test_the_report_leads_with_the_score_that_suits_and_shows_what_differs():
    prose = ["a sentence that is longer than thirty characters"]
    assert report.suited_scores({"sari": 1}, prose)[0] == "sari"
    assert report.suited_scores({}, prose)[0] == "sacrebleu"
    assert report.suited_scores({"sari": 1}, ["short"])[0] == "exact_match"
    assert (
        report.difference("The cat sat.", "the cat  sat") == "[-The-]{+the+} cat[- sat.-]{+  sat+}"
    )
