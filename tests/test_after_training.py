"""Cheaper fine-tuning, a model to hand on, and reading its errors."""

import json

import jax
import numpy as np
import openpyxl
import pytest
from etils import epath
from support import ENCODER, logged, network_of, random_params, write_table

import bison_jax
from bison_jax import UserError
from bison_jax.config import TrainConfig, override
from bison_jax.data.batches import pad
from bison_jax.inference.saved_model import find_model
from bison_jax.method.bison import Bison
from bison_jax.method.sequence import source_tokens
from bison_jax.models import masked_lm
from bison_jax.training.running import optimizer, trainable
from bison_jax.training.running.trainable import Trainable
from bison_jax.training.running.trainer import Trainer
from bison_jax.training.workdir import checkpoints


def weights(folder):
    saved = find_model(folder)
    return saved.without_weights().network.load_params(saved.folder)


def test_a_merged_update_computes_what_lora_trained():
    lora = Trainable(("words", "positions", "segments", "norm", "layer_0"), rank=2)
    shares = lora.split(random_params(0.3), seed=0)
    assert set(shares.trained) == {"head", "layer_1"}
    shares = shares._replace(trained=jax.tree.map(lambda x: x + np.float32(0.1), shares.trained))
    tokens, apart = source_tokens(pad([[1, 2, 3]], 1, 3)), trainable.join_params(*shares[:2])
    encode = jax.jit(lambda params: masked_lm.encode(ENCODER, params, tokens)[0])
    np.testing.assert_allclose(encode(apart), encode(lora.merge(shares)), atol=1e-4)
    assert np.abs(encode(apart) - encode(random_params(0.3))).max() > 0.01


ADDED = ("pointer", "cursor", "before", "unwritten", "forms", "form_signs")


def test_lora_above_a_frozen_layer_resumes_and_any_checkpoint_becomes_a_model(
    config, backbone, tmp_path, command, script_scores
):
    config.model.lora_rank, config.train.freeze, config.data.test = 2, 1, None
    script_scores(1, 3, 2, 1, 3, 3, 2)
    unbroken, run = tmp_path / "unbroken", tmp_path / "run"
    bison_jax.train_and_evaluate(config, unbroken)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        advance = Trainer.advance
        patch.setattr(Trainer, "advance", lambda self: advance(self) if self.step < 8 else 1 / 0)
        bison_jax.train_and_evaluate(config, run)
    bison_jax.train_and_evaluate(config, run)
    assert logged(run) == logged(unbroken)

    state, _ = checkpoints.restore(epath.Path(run / "state"), 12, optimizer.make_optimizer())
    assert set(state.params) == {"head", "layer_1", "words", *ADDED}
    first, best = network_of("bison", backbone).load_params(epath.Path(backbone)), weights(run)
    words = first["words"]["embedding"]  # The marks come after them.
    np.testing.assert_array_equal(words, best["words"]["embedding"][: len(words)])
    for part in ("positions", "layer_0"):
        jax.tree.map(np.testing.assert_array_equal, first[part], best[part])
    change = best["layer_1"]["expand"]["weight"] - first["layer_1"]["expand"]["weight"]
    assert np.linalg.matrix_rank(change, tol=1e-5) == 2

    export = ["export", "--workdir", run, "--output"]
    assert (
        command(*export, tmp_path / "8", "--step", 8)[0]
        == command(*export, tmp_path / "12")[0]
        == 0
    )
    jax.tree.map(np.testing.assert_array_equal, weights(tmp_path / "8"), best)
    assert (weights(tmp_path / "12")["pointer"]["query"] != best["pointer"]["query"]).any()
    assert "It has: 8, 12." in command(*export, tmp_path / "9", "--step", 9)[2]
    assert "new or empty" in command(*export, tmp_path / "8")[2]
    assert (
        "other examples"
        in command(*export, tmp_path / "9", f"--config.data.train={config.data.dev}")[2]
    )


@pytest.mark.parametrize(("freeze", "trained"), [("embeddings", "01"), ("1", "1"), ("2", "")])
def test_freezing_leaves_the_layers_above(config, freeze, trained):
    config.train.freeze = freeze
    found = Trainable.from_config(config, Bison(ENCODER)).split(random_params(0.3), seed=0).trained
    assert set(found) == {"head", *(f"layer_{number}" for number in trained)}
    config.train.freeze = "3"
    with pytest.raises(UserError, match="how many of the 2 layers"):
        Trainable.from_config(config, Bison(ENCODER))


def test_warm_up_and_weight_decay_follow_their_keys():
    def rate(step, warmup):
        return optimizer.rate_at(step, 100, TrainConfig(learning_rate=1, warmup=warmup), ENCODER)

    assert np.argmax([rate(step, 0.29) for step in range(100)]) == 29 and rate(0, 0) == 1
    params, adam = (
        {"w": np.ones((2, 2), np.float32)},
        optimizer.make_optimizer(weight_decay=0.5),
    )
    assert adam.update({"w": 0 * params["w"]}, adam.init(params), params)[0]["w"][0, 0] == 0.5


def test_the_card_has_the_scores_and_warnings_and_no_path(trained, backbone):
    card = (trained / "model/README.md").read_text()
    scores = json.loads((trained / "results.json").read_text())["test"]
    assert f"| this model | {scores['chrf']:.1f} |" in card
    assert f"| returning the source unchanged | {scores['copy']['chrf']:.1f} |" in card
    assert all(x in card for x in ("58 pairs", "transformers", "spelling.json", backbone.name))
    assert str(backbone.parent) not in card


def test_rows_come_worst_first_and_stay_text(tmp_path, command):
    rows = [("source", "target"), ("a", "right"), ("=1+1", "far \x1b_x000D_"), ("c", "nearly")]
    gold, outputs = write_table(tmp_path / "gold.csv", rows), tmp_path / "outputs.txt"
    outputs.write_text("right\n007\nnear\n")
    words = ["evaluate", "--task", "pairs", "--gold", gold, "--predictions", outputs, "--rows"]
    assert command(*words, tmp_path / "a.jsonl")[0] == command(*words, tmp_path / "a.xlsx")[0] == 0
    found = list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))
    assert [(x["example"], x["exact_match"]) for x in found] == [(2, 0), (3, 0), (1, 100)]
    _, source, _, output, *_ = openpyxl.load_workbook(tmp_path / "a.xlsx").active[2]
    assert (source.value, source.data_type, output.value) == ("=1+1", "s", "007")
    assert "would overwrite" in command(*words, outputs)[2]
    assert "--beams has no effect" in command(*words[:-1], "--beams", 2)[2]


def test_evaluate_takes_the_controls(trained, pairs, tmp_path, command):
    words = ["--task", "pairs", "--gold", pairs / "dev.csv", "--model", trained]
    command("evaluate", *words, "--min_length", 3, "--max_length", 3, "--rows", tmp_path / "rows")
    rows = map(json.loads, (tmp_path / "rows").read_text().splitlines())
    assert {len(row["output"].split()) for row in rows} == {3}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("model.learning_rat", "train.learning_rate"),
        ("train.lr", "train.learning_rate"),
        ("train.drop_out", "model.dropout"),
        ("train.lora", "model.lora_rank"),
        ("train.num_epochs", "train.epochs"),
        ("train.warmup_steps", "train.warmup"),
        ("trian.seed", "train.seed"),
        ("decode.batchsize", "decode.batch_size"),
    ],
)
def test_a_wrong_key_suggests_the_one_that_was_meant(typed, meant):
    with pytest.raises(UserError, match=f"Did you mean {meant}\\?"):
        override(bison_jax.Config(), typed, "1")
