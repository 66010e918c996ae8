"""Whole runs on a tiny task: what they leave behind, and what they refuse."""

import json
import shutil
import struct
from pathlib import Path

import filelock
import numpy as np
import pytest
from etils import epath
from support import (
    assert_same_results,
    checkpoint_steps,
    logged,
    python,
    train_arguments,
    write_table,
)
from tensorboardX.proto.event_pb2 import Event

import bison_jax
from bison_jax import UserError
from bison_jax.models.tensor_files import saved_step


def losses(workdir):
    return [record["loss"] for record in logged(workdir) if "loss" in record]


def test_a_run_leaves_its_config_logs_results_and_model(trained):
    saved = json.loads((trained / "config.json").read_text())
    assert (saved["train"]["batch_size"], saved["format_version"]) == (15, 5)
    assert {"versions", "device_count", "data_fingerprint"} <= set(saved)
    records = logged(trained)
    assert [record["step"] for record in records if "loss" in record] == [2, 4, 6, 8, 10, 12]
    assert [record["step"] for record in records if record.get("split") == "dev"] == [4, 8, 12]
    results = json.loads((trained / "results.json").read_text())
    assert records[-1].items() <= {"step": 12, "split": "test", **results["test"]}.items()
    assert {"lookup", "novel", "intervals"} <= set(results["test"]) & set(results["dev"])
    assert len((trained / "test_predictions.jsonl").read_text().splitlines()) == 9


def test_tensorboard_has_the_logged_losses(trained):
    (file,) = trained.glob("events.out.tfevents.*")
    content, values = file.read_bytes(), []
    while content:  # length, checksum, event, checksum
        (size,) = struct.unpack("<Q", content[:8])
        values += Event.FromString(content[12 : 12 + size]).summary.value
        content = content[16 + size :]
    shown = [value.simple_value for value in values if value.tag == "train/loss"]
    assert shown == pytest.approx(losses(trained))


@pytest.mark.parametrize("layout", ["full", "block"])
def test_it_learns_the_task_from_random_weights(paper_config, tmp_path, layout):
    paper_config.model.layout, paper_config.model.block_size = layout, 2 if layout == "block" else 1
    paper_config.model.pretrained, paper_config.model.dropout = False, 0.0
    paper_config.train.steps, paper_config.train.checkpoint_every, paper_config.train.log_every = (
        300,
        1000,
        100,
    )
    paper_config.train.learning_rate = 5e-3
    paper_config.data.dev = None
    results = bison_jax.train_and_evaluate(paper_config, tmp_path)
    assert set(results) == {"test"}
    assert results["test"]["bleu_1"] == 100
    outputs = bison_jax.load(tmp_path).generate(["c a b", "d a b c a"])
    assert [generation.text for generation in outputs] == ["c", "d d"]


def test_the_best_model_is_kept_and_tested_and_can_be_written_again(
    config, tmp_path, script_scores
):
    script_scores(1, 9, 2, 0, 2, 9, 0)  # dev at 4, 8, 12, test; and the second time round
    results = bison_jax.train_and_evaluate(config, tmp_path)
    assert results["dev"]["bleu_4"] == 9
    assert checkpoint_steps(tmp_path) == [8, 12]
    assert saved_step(epath.Path(tmp_path / "model")) == 8
    tested = list(map(json.loads, (tmp_path / "test_predictions.jsonl").read_text().splitlines()))
    model = bison_jax.load(tmp_path)
    again = model.generate([row["source"] for row in tested])
    assert [row["token_ids"] for row in tested] == [generation.token_ids for generation in again]

    shutil.rmtree(tmp_path / "model")
    config.decode.batch_size = 4
    assert bison_jax.train_and_evaluate(config, tmp_path) == results
    assert json.loads((tmp_path / "model/bison.json").read_text())["batch_size"] == 4
    bias = bison_jax.load(tmp_path).params["head"]["bias"]
    np.testing.assert_array_equal(bias, model.params["head"]["bias"])


def test_devices_and_accumulation_change_neither_losses_nor_outputs(config, tmp_path):
    config.model.dropout, config.train.log_every = 0.0, 1
    results = bison_jax.train_and_evaluate(config, tmp_path / "one")
    config.train.accumulation = 2
    devices = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    run = python("-m", "bison_jax.train", *train_arguments(config, tmp_path / "four"), env=devices)
    assert run.returncode == 0, run.stderr
    assert json.loads((tmp_path / "four/config.json").read_text())["device_count"] == 4
    assert len(losses(tmp_path / "one")) == 12
    np.testing.assert_allclose(losses(tmp_path / "four"), losses(tmp_path / "one"), rtol=1e-4)
    assert_same_results(json.loads(run.stdout), results)


def test_a_finished_run_accepts_what_does_not_change_the_experiment(trained, config, tmp_path):
    config.data.train = shutil.copy(config.data.train, tmp_path / "moved.csv")
    config.train.accumulation, config.train.log_every, config.decode.batch_size = 3, 7, 2
    results = bison_jax.train_and_evaluate(config, trained)
    assert results == json.loads((trained / "results.json").read_text())


def test_any_other_change_is_refused_by_name(trained, config):
    config.train.learning_rate, config.data.dev = 0.5, config.data.test
    with pytest.raises(UserError, match=r"train.learning_rate was 0.01 and is now 0.5; data.dev"):
        bison_jax.train_and_evaluate(config, trained)


def test_a_changed_backbone_is_refused(trained, config, tmp_path):
    copy = shutil.copytree(trained, tmp_path / "copy")
    (copy / "results.json").unlink()
    vocabulary = Path(config.model.name, "vocab.txt")
    before = vocabulary.read_text()
    try:
        vocabulary.write_text(before.replace("a\nb\n", "b\na\n"))
        with pytest.raises(UserError, match=r"vocabulary of .* has changed"):
            bison_jax.train_and_evaluate(config, copy)
    finally:
        vocabulary.write_text(before)


@pytest.mark.parametrize("name", ["notes.txt", "config.json"])
def test_a_folder_with_other_things_in_it_is_refused_untouched(config, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match="is not a workdir"):
        bison_jax.train_and_evaluate(config, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_second_process_is_refused(config, tmp_path):
    with filelock.FileLock(tmp_path / ".lock"):
        run = python("-m", "bison_jax.train", *train_arguments(config, tmp_path))
    assert (run.returncode, "Another process is training" in run.stderr) == (2, True)


def test_newer_formats_are_refused(trained, config, tmp_path):
    copy = shutil.copytree(trained, tmp_path / "copy")
    for path in (copy / "config.json", copy / "model/bison.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade bison_jax"):
        bison_jax.train_and_evaluate(config, copy)
    with pytest.raises(UserError, match="Upgrade bison_jax"):
        bison_jax.load(copy)


def test_a_config_that_cannot_run_does_not_claim_the_workdir(config, tmp_path):
    config.data.max_source_length = 65
    with pytest.raises(UserError, match="more than the backbone's 64 positions"):
        bison_jax.train_and_evaluate(config, tmp_path)
    assert not (tmp_path / "config.json").exists()


def test_cut_and_skipped_rows_are_counted_and_scoring_can_be_skipped(config, tmp_path, command):
    rows = [("source", "target"), ("a " * 20, "a"), ("a", "b " * 6), ("a", "b " * 7), ("b", " ")]
    config.data.train = write_table(tmp_path / "train.csv", rows)
    config.data.eval_limit, config.train.steps = 0, 1
    status, output, errors = command("train", *train_arguments(config, tmp_path / "run"))
    assert (status, json.loads(output)) == (0, {})
    assert "Skipped 1 training rows" in errors
    assert "train: 3 rows; 1 sources cut to 12 tokens; 2 targets cut to 5" in errors
    assert (tmp_path / "run/model/model.safetensors").exists()
