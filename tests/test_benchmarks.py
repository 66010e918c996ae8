"""That the benchmark counts and runs the right work. Nothing here is timed."""

import csv
import dataclasses

import numpy as np
import pytest
from support import ROOT, SPECIAL

import bison_jax
from benchmarks import arithmetic, comparison, confidence, few_rows, ours, workload
from bison_jax.data.examples import Example
from bison_jax.decoding import guessing
from bison_jax.inference.jobs import Job
from bison_jax.models import backbone


@pytest.mark.parametrize(("name", "full", "block"), [("sharc", 101, 23), ("dd", 520, 42)])
def test_the_arithmetic_of_the_test_sets_and_of_their_samples(real_data, name, full, block):
    config, bert_base = bison_jax.get_config(name), backbone.encoder_config({})
    config.model.name = "google/bert_uncased_L-2_H-128_A-2"  # for its vocabulary, which is the same
    pairs, slot_count = workload.read_pairs(config), config.data.max_target_length

    def gigaflop(count, pairs, size):
        return np.mean([count(bert_base, pair, size) for pair in pairs]) / 1e9

    assert gigaflop(arithmetic.full_layout, pairs, slot_count) == pytest.approx(full, rel=0.02)
    # The block figures count 12 whole layers, but of the last only a sixth is needed.
    needed = block * (11 + 1 / 6) / 12
    assert gigaflop(arithmetic.block_layout, pairs, 8) == pytest.approx(needed, rel=0.02)
    small, large = map(workload.nested_samples(pairs, [16, 64]).get, (16, 64))
    assert all(pair in large for pair in small)
    assert gigaflop(arithmetic.full_layout, small, slot_count) == pytest.approx(full, rel=0.05)


def test_the_middle_bucket_is_that_of_the_median_source():
    pairs = [workload.Pair("", [0] * n, []) for n in (5, 16, 17, 32, 20, 33, 300)]
    assert [len(pair.source) for pair in workload.middle_bucket(pairs)] == [17, 32, 20]


def test_outputs_are_held_to_the_gold_lengths(paper_config):
    paper_config.model.layout, paper_config.model.block_size = "block", 2
    lengths = [3, 0, 4, 1]
    pairs = [
        workload.Pair("", [SPECIAL.cls, n, SPECIAL.sep], [1] * n + [SPECIAL.sep]) for n in lengths
    ]
    measurement = ours.generate(workload.TimingJob(paper_config, pairs, repeats=1))
    assert list(map(len, measurement.outputs)) == lengths
    assert measurement.steps == 3


def test_with_hindsight_every_guess_is_right():
    model, sources = bison_jax.load(ROOT / "tests/released/format_3"), ["b a c", "d a b c a"]
    jobs = [Job(source.ids) for source in model.codec.encode_sources(sources)]

    def steps(model):
        return [output.steps for (output,) in model.decoder(drafts=7).decode(jobs)]

    unguided = dataclasses.replace(model, guide=guessing.NO_ENTRIES)
    assert min(steps(unguided)) > 1
    assert steps(ours.with_hindsight(unguided, sources)) == [1, 1]


def test_a_cell_of_the_comparison_scores_what_its_entry_wrote():
    gold = ["a b c d e f g h", "i j k l m n o p"]
    dev = [[Example(str(index), text)] for index, text in enumerate(gold)]
    halved = workload.Entry(["a b c d", "i j k l"], 3200, training_seconds=90, learning_rate=0.1)
    # Every n-gram is right, which leaves the brevity penalty of 1/e.
    assert comparison.cell(halved, dev, "bleu_4") == "36.8 (36.8 to 36.8) in 1.5 minutes"
    assert comparison.cell(halved._replace(outputs=gold[:1]), dev, "sacrebleu").startswith(
        "100.0 in"
    )


def test_the_cells_on_confidence_count_the_sure_outputs_that_are_right():
    dev = [[Example("", "a")]] * 4
    written = [("a", 0.9, False), ("b", 0.9, False), ("a", 0.6, False), (None, None, True)]
    rows = [dict(zip(("output", "p_correct", "unfamiliar"), row, strict=True)) for row in written]
    cells = few_rows.confidence_cells([{"minutes": 3, "outputs": rows}], dev)
    assert cells == ["3.0", "60.0", "50%", "50%", "25.0%"]


def test_each_row_of_the_confidence_table_scores_its_strategy(
    paper, pairs, script_scores, monkeypatch, capsys
):
    scored = script_scores(1, 2)
    # The model is unsure, so only a low threshold uncovers several slots at once.
    strategies = ("left_to_right", "confidence@0.01")
    monkeypatch.setattr(confidence, "STRATEGIES", strategies)
    monkeypatch.setattr("sys.argv", ["confidence", str(paper), str(pairs / "dev.csv")])
    confidence.main()
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]

    with open(pairs / "dev.csv") as file:
        sources = list(dict.fromkeys(row["source"] for row in csv.DictReader(file)))
    model = bison_jax.load(paper)
    slow, fast = (model.generate(sources, strategy=strategy) for strategy in strategies)
    assert scored == [[generation.text for generation in run] for run in (slow, fast)]
    steps = np.mean([len(generation.token_ids) + 1 for generation in slow])
    assert steps > 1
    assert [row[1] for row in rows] == [f"{steps:.1f}", "1.0"]
    assert [row[3] for row in rows] == ["1.00 |", "2.00 |"]
