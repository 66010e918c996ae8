"""The defaults of `pairs`, from training to a saved model, and knowing whether they worked."""

import json
import math
import random
import shutil

import numpy as np
import pytest
import safetensors.numpy
from released.record import RUNS, sources
from rouge_score.rouge_scorer import RougeScorer
from support import ROOT, VOCABULARY, WORDS, logged, write_table

import bison_jax
from bison_jax import UserError
from bison_jax.data.batches import Batches
from bison_jax.scoring import overlap
from bison_jax.training.judging import selection
from bison_jax.training.running import optimizer
from bison_jax.training.running.trainer import Trainer
from bison_jax.training.workdir import checkpoints

SEEN, UNSEEN = WORDS[:8], WORDS[9:]  # "i" stands in no source


def copying_config(backbone, folder):
    """The target is the source with "i" for each "a"."""
    generator = random.Random(0)
    for split, size, words in (("train", 200, SEEN), ("dev", 8, SEEN + UNSEEN)):
        sources = [" ".join(generator.sample(words, generator.randint(3, 6))) for _ in range(size)]
        rows = [(source, source.replace("a", "i")) for source in sources]
        write_table(folder / f"{split}.csv", [("source", "target"), *rows])
    config = bison_jax.get_config("pairs")
    config.model.name, config.model.dtype = backbone, "float32"
    config.model.character_pointer = False  # Its neighbours would be all of so small a vocabulary.
    config.data.train, config.data.dev = folder / "train.csv", folder / "dev.csv"
    config.train.steps, config.train.eval_every, config.train.batch_size = 150, 75, 8
    return config


@pytest.fixture(scope="module")
def run(backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    config = copying_config(backbone, folder)
    results = bison_jax.train_and_evaluate(config, folder / "run")
    return config, folder / "run", results


@pytest.fixture(scope="module")
def model(run):
    return bison_jax.load(run[1])


def test_it_copies_words_that_it_never_saw_as_the_source_spells_them(run, model):
    texts = [each.text for each in model.generate(["j a K l", "b Zoë c a 北 d"])]
    assert texts == ["j i K l", "b Zoë c i 北 d"]
    dev = run[2]["dev"]
    assert dev["exact_match"] == 100 > max(dev["copy"]["exact_match"], dev["lookup"]["exact_match"])
    assert model.generate(["j a K l"], beams=3)[0].text == texts[0]
    assert model.analyze(["b c"]).table()["future"]["mean"] == 0


def test_rows_that_no_example_uses_are_not_in_the_optimiser_and_stay_as_they_were(run, backbone):
    _, workdir, _ = run
    name = "bert.embeddings.word_embeddings.weight"
    before, after = (
        safetensors.numpy.load_file(folder / "model.safetensors")
        for folder in (backbone, workdir / "model")
    )
    assert before.keys() == after.keys()
    is_changed = (before[name] != after[name][: len(VOCABULARY)]).any(axis=1)  # Marks come last.
    changed = {VOCABULARY[i] for i in np.flatnonzero(is_changed)}
    assert changed == {*WORDS[:9], "[CLS]", "[SEP]", "[MASK]", "[PAD]"}
    state, _ = checkpoints.restore(workdir / "state", 150, optimizer.make_optimizer())
    head = json.loads((workdir / "model/vocabulary.json").read_text())["ids"]
    words = [VOCABULARY[i] for i in head if i < len(VOCABULARY)]
    assert words == ["i", "[SEP]"]
    assert len(state.params["words"]["embedding"]) == len(changed) + len(head) - len(words)


def test_a_stopped_run_resumes_to_the_same_logs_and_one_pointer_file(run, tmp_path, monkeypatch):
    config, workdir, results = run
    advance = Trainer.advance

    def fail_late(trainer):
        if trainer.step == 100:
            raise KeyboardInterrupt
        return advance(trainer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "advance", fail_late)
        bison_jax.train_and_evaluate(config, tmp_path)
    # As a kill between the two files would leave it.
    shutil.copy(tmp_path / "model/model.safetensors", tmp_path / "model/pointer-step-9.safetensors")
    assert bison_jax.load(tmp_path).generate(["b c"])
    assert bison_jax.train_and_evaluate(config, tmp_path) == results
    assert logged(tmp_path) == logged(workdir)
    assert [path.name for path in tmp_path.glob("model/point*")] == ["pointer-step-150.safetensors"]


@pytest.mark.parametrize(
    "name", ["pointer-step-150.safetensors", "cursor-step-150.safetensors", "vocabulary.json"]
)
def test_a_model_that_lacks_one_of_its_own_files_is_refused(run, tmp_path, name):
    shutil.copytree(run[1] / "model", tmp_path / "model")
    (tmp_path / "model" / name).unlink()
    with pytest.raises(UserError, match=name):
        bison_jax.load(tmp_path)


def test_the_dev_loss_is_the_mean_of_what_score_gives(run, model):
    rows = [json.loads(line) for line in (run[1] / "dev_predictions.jsonl").open()]
    scored = model.score([row["source"] for row in rows], [row["references"][0] for row in rows])
    mean = -sum(each.score for each in scored) / sum(len(each.tokens) + 1 for each in scored)
    assert run[2]["dev"]["loss"] == pytest.approx(mean, abs=1e-3)
    assert logged(run[1])[-1]["dev_loss"] == run[2]["dev"]["loss"]
    right, *wrong = model.score(["b c"] * 3, ["b c", "c b", "b d"])
    assert all(right.score > each.score > -math.inf for each in wrong)


# With marks a text has several codes, and a barely trained model need not write the usual one.
@pytest.mark.parametrize("name", [name for name in RUNS if "marks" not in name])
def test_score_gives_a_generation_its_own_score_in_every_layout_and_kind(name):
    model = bison_jax.load(ROOT / "tests/released" / name / "model")
    generations = model.generate(sources(name))
    scored = model.score(sources(name), [each.text for each in generations])
    for found, generation in zip(scored, generations, strict=True):
        assert found.tokens == generation.tokens
        np.testing.assert_allclose(found.log_probs, generation.log_probs, atol=1e-4)
        assert found.score == pytest.approx(generation.score, abs=1e-4)


@pytest.mark.parametrize(
    ("sources", "targets", "message"),
    [
        (["a"], ["a", "b"], "1 sources and 2 targets"),
        (["a"], "b", "targets must be a list"),
        (["a"], [None], "Target 1 must be text"),
        (["a"], [" ".join("a" * 65)], "Target 1 has 65 tokens"),
    ],
)
def test_score_refuses_what_it_cannot_pair_or_write(model, sources, targets, message):
    with pytest.raises(UserError, match=message):
        model.score(sources, targets)


def shortest(outputs, references):
    return -sum(map(len, outputs)) - len(references[0][0])


def test_a_child_keeps_its_parents_head_and_is_picked_by_the_users_function(
    run, backbone, tmp_path, caplog
):
    caplog.set_level("INFO", "bison_jax")
    config = copying_config(backbone, tmp_path)
    write_table(config.data.train, [("source", "target"), *((f"c b {x} e", "j") for x in SEEN)])
    write_table(config.data.dev, [("source", "target"), ("c b d e", "c b d e k")])
    config.train.init_from, config.train.select = run[1], "test_recipe:shortest"
    config.train.steps, config.train.eval_every, config.model.layers = 40, 20, 1
    results = bison_jax.train_and_evaluate(config, tmp_path / "run")
    assert results["parent_dev"]["test_recipe:shortest"] == -16
    assert results["dev"]["test_recipe:shortest"] == -10
    assert "- source  c b d e\n  output  j\n  wanted  c b d e k" in caplog.text
    assert "worse than returning the source unchanged" in caplog.text
    saved = tmp_path / "run/model"
    assert {8, 9, 12} < set(json.loads((saved / "vocabulary.json").read_text())["ids"])
    assert json.loads((saved / "config.json").read_text())["num_hidden_layers"] == 1
    assert bison_jax.load(saved).generate(["c b d e"])[0].text == "j"


def test_the_lowest_loss_is_the_best(config, tmp_path, script_scores, monkeypatch):
    script_scores(3, 1, 2)
    losses = iter([2.0, 1.0, 1.5])
    monkeypatch.setattr(
        "bison_jax.training.judging.scorer.dev_loss", lambda *_: {"loss": next(losses)}
    )
    monkeypatch.setattr(selection, "check", lambda *_: None)
    config.train.select, config.data.test = "loss", None
    dev = bison_jax.train_and_evaluate(config, tmp_path)["dev"]
    assert (dev["loss"], dev["bleu_4"]) == (1.0, 1)


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ("rouge", "Did you mean rouge_l"),
        ("nowhere:f", "Cannot import train.select"),
        ("operator:add", "returned"),
        ("math:sqrt", "failed"),
    ],
)
def test_a_faulty_select_is_refused_before_training(config, tmp_path, select, message):
    config.train.select = select
    with pytest.raises(UserError, match=message):
        bison_jax.train_and_evaluate(config, tmp_path)
    assert not (tmp_path / "config.json").exists()


def test_batches_by_target_hold_every_example_once_in_few_and_tight_shapes():
    lengths = np.random.default_rng(0).geometric(0.1, (500, 2)).clip(max=50)
    sources, targets = ([[1] * length for length in side] for side in lengths.T)
    sizes = {"batch_size": 4, "source_limit": 50, "slot_count": 50, "block_size": 1, "seed": 0}

    def shapes(by_target):
        batches = Batches(sources, targets, by_target=by_target, **sizes)
        assert sorted(np.concatenate([batches.examples_at(i) for i in range(125)])) == [*range(500)]
        batches = [batches.batch_at(step, devices=1, passes=1) for step in range(125)]
        return [(each.sources.ids.size, each.targets.ids.size) for each in batches]

    assert len(set(shapes(True))) <= 4
    assert np.sum(shapes(True), axis=0) @ (1, 2) < 0.8 * np.sum(shapes(False), axis=0) @ (1, 2)


def test_rouge_l_is_that_of_googles_package_in_english_and_counts_other_letters_too():
    generator, words = random.Random(0), ["The", "cat's", "a_b", "sat,", "£20", "on", "...", ""]
    texts = [" ".join(generator.choices(words, k=generator.randint(0, 7))) for _ in range(300)]
    outputs, golds = texts[:100], list(zip(texts[100:200], texts[200:], strict=True))
    best = map(RougeScorer(["rougeL"]).score_multi, golds, outputs)
    expected = [scores["rougeL"].fmeasure for scores in best]
    np.testing.assert_allclose(overlap.tally(outputs, golds).counts[:, 2], expected)
    scores = overlap.tally(
        ["tôi đi", "北京", " Hi "], [["tói đi"], ["北海"], ["no", "Hi"]]
    ).scores()
    assert scores == {"exact_match": 33.33, "rouge_l": 66.67}
