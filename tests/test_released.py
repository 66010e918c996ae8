"""What earlier releases saved still opens, and what was written against them still runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from released import record
from support import ROOT, python

import bison_jax
from bison_jax.data import shapes


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released", tmp_path / "released"))


def expected(run):
    return json.loads((ROOT / "tests/released" / run / "expected.json").read_text())


@pytest.mark.parametrize("run", record.RUNS)
def test_a_released_model_writes_the_same_tokens(run):
    model = bison_jax.load(f"{run}/model")
    assert [record.outputs(model, run, call) for call in record.calls(run)] == expected(run)["outputs"]


@pytest.mark.parametrize("run", record.RUNS)
def test_a_stopped_workdir_resumes_to_the_losses_of_an_unbroken_run(run, caplog, monkeypatch):
    monkeypatch.setattr(shapes, "bucket_count", lambda *_: shapes.MOST_BUCKETS)  # for new runs
    caplog.set_level("INFO", "bison_jax")
    bison_jax.train_and_evaluate(record.config_of(run), f"{run}/stopped")
    assert f"Resuming at step {record.STOPPED_AT} " in caplog.text
    # Another CPU rounds otherwise, and seventy steps carry that on.
    np.testing.assert_allclose(record.losses(f"{run}/stopped"), expected(run)["losses"], rtol=5e-3)
    assert json.loads(Path(run, "stopped/config.json").read_text())["bucket_count"] == 4
    assert len(bison_jax.load(f"{run}/stopped").generate(["a b"])) == 1


def test_a_users_script_runs_unchanged():
    run = python("users_script.py")
    assert run.returncode == 0, run.stderr
    public = ["Config", "Generation", "Model", "UserError", "get_config", "load"]
    assert bison_jax.__all__ == [*public, "train_and_evaluate"]


def test_the_command_that_began_a_run_with_the_earlier_pairs_resumes_it(command):
    flags = [f"--config.{key}={value}" for key, value in record.EARLIER_PAIRS.items()]
    words = ["train", "--config", "pairs", "--workdir", "format_2_pairs/stopped", *flags]
    status, _, error = command(*words, "--config.model.pointer=true")
    assert status and "model.pointer was False and is now True" in error
    for message in (f"Resuming at step {record.STOPPED_AT} ", "is finished"):
        status, _, error = command(*words)
        assert status == 0 and message in error and "keeps model.block_size=8" in error
    wanted = expected("format_2_pairs")["losses"]
    np.testing.assert_allclose(record.losses("format_2_pairs/stopped"), wanted, rtol=5e-3)
