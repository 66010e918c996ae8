"""Whatever breaks a run off, resuming it ends where an unbroken run does, bit for bit."""

import signal

import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp
from support import ROOT, checkpoint_steps, logged, python, train_arguments

import bison_jax
from bison_jax.errors import RunError
from bison_jax.training.trainer import Trainer


def run_with(fault, step, config, workdir):
    return python(ROOT / "tests/faults.py", fault, step, *train_arguments(config, workdir))


def assert_resumes_to(unbroken, config, workdir):
    bison_jax.train_and_evaluate(config, workdir)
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
    return jax.device_get(bison_jax.load(workdir)._params), last


def names_in(folder):
    return sorted(path.name.partition("tfevents")[0] for path in folder.iterdir())


def test_sigkill_in_a_step_a_save_and_the_scoring(trained, config, tmp_path):
    faults = [
        ("kill", 3, None),  # before any checkpoint, with step 2 logged
        ("kill_in_save", 6, 4),
        ("kill_in_dev", 8, 8),
        ("kill_in_export", 9, 12),
    ]
    for fault, step, checkpoint in faults:
        result = run_with(fault, step, config, tmp_path)
        assert result.returncode == -signal.SIGKILL, (fault, result.stderr)
        steps = checkpoint_steps(tmp_path) if (tmp_path / "state").exists() else [None]
        assert steps[-1] == checkpoint
    assert len(bison_jax.load(tmp_path).generate(["a b c"])) == 1  # The earlier model is whole.
    assert_resumes_to(trained, config, tmp_path)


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

    def poisoned(trainer, request):
        if trainer.step == 4:
            trainer.state.params["head"]["bias"] *= np.nan
        return advance(trainer, request)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "advance", poisoned)
        with pytest.raises(RunError, match="not finite at step 5"):
            bison_jax.train_and_evaluate(config, tmp_path)
    assert checkpoint_steps(tmp_path) == [4]
    assert_resumes_to(trained, config, tmp_path)
