"""Whatever breaks a run off, resuming it ends where an unbroken run does, bit for bit."""

import errno
import os
import shutil
import signal
from unittest import mock

import jax
import numpy as np
import pytest
from etils import epath
from orbax.checkpoint import v1 as ocp
from support import ROOT, checkpoint_steps, logged, python, train_arguments

import bison_jax
from bison_jax.errors import RunError
from bison_jax.training.choosing import steps
from bison_jax.training.running.history import History
from bison_jax.training.running.optimizer import make_optimizer
from bison_jax.training.running.step import TrainState
from bison_jax.training.running.trainer import Trainer
from bison_jax.training.workdir import checkpoints


def run_with(fault, step, config, workdir):
    return python(ROOT / "tests/faults.py", fault, step, *train_arguments(config, workdir))


def assert_resumes_to(unbroken, config, workdir):
    # A run that began again would end the same, so the steps that it takes are counted.
    left = 12 - checkpoint_steps(workdir)[-1]
    with mock.patch.object(Trainer, "advance", autospec=True, side_effect=Trainer.advance) as step:
        bison_jax.train_and_evaluate(config, workdir)
    assert step.call_count == left
    assert logged(workdir) == logged(unbroken)
    for name in ("results.json", "dev_predictions.jsonl", "test_predictions.jsonl"):
        assert (workdir / name).read_text() == (unbroken / name).read_text()
    best, last = zip(*map(weights_in, (workdir, unbroken)), strict=True)
    jax.tree.map(np.testing.assert_array_equal, *best)
    jax.tree.map(np.testing.assert_array_equal, *last)
    for folder in (".", "state", "model"):
        assert names_in(workdir / folder) == names_in(unbroken / folder)


def weights_in(workdir):
    last = ocp.load_checkpointables(workdir / "state/12", {"state": None})
    return jax.device_get(bison_jax.load(workdir).params), last


def names_in(folder):
    return sorted(path.name.partition("tfevents")[0] for path in folder.iterdir())


@pytest.mark.slow
def test_sigkill_in_a_step_a_save_and_the_scoring(paper, paper_config, tmp_path):
    faults = [
        ("kill", 3, None),  # before any checkpoint, with step 2 logged
        ("kill_in_save", 6, 4),
        ("kill_in_both", 8, 6),
        ("kill_in_dev", 8, 8),
        ("kill_in_export", 9, 12),
    ]
    for fault, step, checkpoint in faults:
        result = run_with(fault, step, paper_config, tmp_path)
        assert result.returncode == -signal.SIGKILL, (fault, result.stderr)
        assert max(checkpoint_steps(tmp_path), default=None) == checkpoint
    assert len(bison_jax.load(tmp_path).generate(["a b c"])) == 1  # The earlier model is whole.
    assert_resumes_to(paper, paper_config, tmp_path)


def test_signals_and_a_full_disk_then_sigkill_in_the_final_scoring(trained, config, tmp_path):
    for fault, step, status in (("term", 1, 143), ("int", 5, 130)):
        result = run_with(fault, step, config, tmp_path)
        assert (result.returncode, checkpoint_steps(tmp_path)[-1]) == (status, step), result.stderr
        assert fault == "int" or f"Saved step {step}" in result.stderr
        assert "Traceback" not in result.stderr

    result = run_with("full_disk", 7, config, tmp_path)
    assert (result.returncode, checkpoint_steps(tmp_path)[-1]) == (1, 6), result.stderr
    assert "Free some disk space" in result.stderr
    assert "Traceback" not in result.stderr

    assert run_with("kill_in_test", 12, config, tmp_path).returncode == -signal.SIGKILL
    assert not (tmp_path / "results.json").exists()
    assert_resumes_to(trained, config, tmp_path)


def test_a_non_finite_loss_stops_the_run_before_it_is_saved(trained, config, tmp_path):
    advance = Trainer.advance

    def poisoned(trainer):
        if trainer.step == 4:
            trainer.state.params["head"]["bias"] *= np.nan
        return advance(trainer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "advance", poisoned)
        with pytest.raises(RunError, match="not finite at step 5"):
            bison_jax.train_and_evaluate(config, tmp_path)
    assert checkpoint_steps(tmp_path) == [4]
    assert_resumes_to(trained, config, tmp_path)


def test_a_run_keeps_the_number_of_buckets_that_it_began_with(config, tmp_path, monkeypatch):
    advance, counts = Trainer.advance, {}

    def until_step_5(trainer):
        counts[trainer.step] = trainer.batches.bucket_count
        if trainer.step == 5:
            raise RunError("broken off")
        return advance(trainer)

    monkeypatch.setattr(Trainer, "advance", until_step_5)
    for count_for_a_new_run in (9, 4):
        monkeypatch.setattr(steps, "bucket_count", mock.Mock(return_value=count_for_a_new_run))
        counts.clear()
        with pytest.raises(RunError, match="broken off"):
            bison_jax.train_and_evaluate(config, tmp_path)
    assert counts == {4: 9, 5: 9}


@pytest.mark.parametrize(
    ("error", "cure"),
    [
        (TypeError("not an array"), "TypeError: not an array.*Mend the cause"),
        (PermissionError(errno.EACCES, "Permission denied"), "Permission denied.*Mend the cause"),
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "Free some disk space"),
    ],
)
def test_a_failed_save_blames_the_disk_only_if_that_is_full(error, cure, tmp_path, monkeypatch):
    monkeypatch.setattr(
        ocp.training.Checkpointer, "save_checkpointables", mock.Mock(side_effect=error)
    )
    params = {"weight": np.ones(2, np.float32)}
    state = TrainState(params, make_optimizer().init(params))
    with pytest.raises(RunError, match=f"Cannot save step 3 .*{cure}"):
        checkpoints.save(epath.Path(tmp_path), 3, state, History(), keep=[])


def test_the_workdir_alone_resumes_from_any_folder_and_finds_the_data_and_the_encoder(
    trained, config, pairs, tmp_path, command, monkeypatch
):
    advance, workdir = Trainer.advance, tmp_path / "run"
    pairs = shutil.copytree(pairs, tmp_path / "began_here")
    config.model.name = shutil.copytree(config.model.name, pairs / "bert").name
    config.data.train, config.data.dev, config.data.test = "train.csv", "dev.csv", "test.csv"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.chdir(pairs)
        patch.setattr(Trainer, "advance", lambda self: advance(self) if self.step < 10 else 1 / 0)
        bison_jax.train_and_evaluate(config, workdir)
    monkeypatch.chdir(tmp_path)
    assert bison_jax.get_config("run").data.train == str(pairs / "train.csv")
    status, _, errors = command("train", "--workdir", "run", "--config.train.seed=1")
    assert (status, errors.endswith(f"bison-jax train --workdir {workdir}\n")) == (2, True)
    status, _, errors = command("train", "--workdir", "run")
    assert (status, "Resuming at step 9" in errors) == (0, True), errors
    assert logged(workdir) == logged(trained)


def test_a_run_that_trains_every_weight_resumes_without_the_backbones(
    paper, paper_config, tmp_path, monkeypatch
):
    advance, backbone = Trainer.advance, shutil.copytree(paper_config.model.name, tmp_path / "bert")
    paper_config.model.name = str(backbone)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "advance", lambda self: advance(self) if self.step < 10 else 1 / 0)
        bison_jax.train_and_evaluate(paper_config, tmp_path / "run")
    (backbone / "model.safetensors").unlink()
    bison_jax.train_and_evaluate(paper_config, tmp_path / "run")
    assert logged(tmp_path / "run") == logged(paper)
