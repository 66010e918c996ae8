"""Workdirs on object storage and on Google Drive, both as stand-ins."""

import json
import os
import subprocess
import sys

import pytest
from etils import epath
from etils.epath import backend
from object_store import ObjectStore
from support import ROOT, logged, need, train_arguments

import bison_jax
from bison_jax import UserError
from bison_jax.errors import RunError
from bison_jax.runtime import storage
from bison_jax.training.running.trainer import Trainer

RUN = "gs://bucket/run"


@pytest.fixture
def store(monkeypatch):
    store, real = ObjectStore(), backend.fsspec_backend.fs
    monkeypatch.setenv("EPATH_USE_TF", "0")
    monkeypatch.setattr(
        backend.fsspec_backend, "fs", lambda path: store if storage.is_remote(path) else real(path)
    )
    return store


def test_a_run_on_object_storage_survives_its_machine_wherever_copying_stops(
    trained, config, store, tmp_path
):
    def cut_off_at(part):
        def after_write(name):
            if part in name:
                raise ConnectionError("The machine is gone.")

        return after_write

    for part in ("model/model.safetensors", "state/9/", "test_predictions"):
        store.after_write = cut_off_at(part)
        with pytest.raises(RunError, match="The machine is gone"):
            bison_jax.train_and_evaluate(config, RUN)
    store.after_write = lambda name: None
    assert bison_jax.train_and_evaluate(config, RUN) == json.loads(
        (trained / "results.json").read_text()
    )
    (tmp_path / "metrics.jsonl").write_bytes(store.objects["bucket/run/metrics.jsonl"])
    assert logged(tmp_path) == logged(trained)
    ours, theirs = (
        bison_jax.load(run).generate(["a b"], min_length=2)[0] for run in (RUN, trained)
    )
    assert ours.log_probs == theirs.log_probs
    assert sum("tfevents" in name for name in store.objects) == 1
    assert {name.split("/")[3] for name in store.objects if "/state/" in name} <= {
        "9",
        "9.json",
        "12",
        "12.json",
    }
    config.train.learning_rate = 0.5
    with pytest.raises(UserError, match="holds another experiment"):
        bison_jax.train_and_evaluate(config, RUN)


def test_a_run_stops_and_resumes_through_gcsfs_beside_the_consoles_folder_markers(config, trained):
    isolated = ["unshare", "--net", "--map-root-user"]  # Nothing but loopback can be reached.
    need(subprocess.run([*isolated, "true"]).returncode == 0, "needs a network namespace")
    command = [*isolated, sys.executable, ROOT / "tests/emulated_bucket.py"]
    run = subprocess.run([*command, *train_arguments(config, RUN)], capture_output=True, text=True)
    assert (run.returncode, "Resuming at step 6" in run.stderr) == (0, True), run.stderr
    assert json.loads(run.stdout) == json.loads((trained / "results.json").read_text())


def test_an_empty_file_reaches_a_bucket(store, tmp_path):
    (tmp_path / "empty").touch()
    storage.copy(epath.Path(tmp_path / "empty"), epath.Path(RUN, "empty"))
    assert store.objects == {"bucket/run/empty": b""}


@pytest.mark.slow
def test_a_bucket_always_holds_the_pointer_that_belongs_to_its_encoder(
    config, store, script_scores
):
    script_scores(1, 2, 2, 3, 0)

    def fail_between_the_two_files(name):
        if "pointer-step-8" in name:
            raise ConnectionError("The machine is gone.")

    store.after_write = fail_between_the_two_files
    with pytest.raises(RunError, match="The machine is gone"):
        bison_jax.train_and_evaluate(config, RUN)
    assert bison_jax.load(RUN).generate(["a b"])
    store.after_write = lambda name: None
    bison_jax.train_and_evaluate(config, RUN)
    pointers = [name for name in store.objects if "pointer" in name and "/model/" in name]
    assert pointers == ["bucket/run/model/pointer-step-12.safetensors"]


def test_a_command_fetches_a_remote_model_once(
    trained, config, pairs, store, command, tmp_path, monkeypatch
):
    files = [file for file in (trained / "model").iterdir() if file.name != "README.md"]
    store.objects = {f"bucket/run/model/{file.name}": file.read_bytes() for file in files}
    fetched, copy = [], storage.copy
    monkeypatch.setattr(storage, "copy", lambda *ends: fetched.append(ends[0].name) or copy(*ends))
    config.train.init_from, config.train.steps = RUN, 1
    for words in (
        ["evaluate", "--task", "pairs", "--gold", pairs / "dev.csv", "--model", RUN],
        ["generate", "--text", "a", "--model", RUN],
        ["train", *train_arguments(config, tmp_path)],
    ):
        fetched.clear()
        assert command(*words)[0] == 0
        assert sorted(fetched) == sorted(file.name for file in files)


def test_reproduce_works_on_object_storage(backbone, store, command):
    words = ["reproduce", "--workdir", RUN, "--scale", "smoke", "--tables", "4", "--data", "dd"]
    status, output, errors = command(*words, f"--config.model.name={backbone}")
    assert (status, "| ·" in output) == (0, False), errors
    assert b"past only" in store.objects["bucket/run/tables.md"]


@pytest.fixture
def drive(tmp_path, monkeypatch):
    (tmp_path / "MyDrive").mkdir()
    monkeypatch.setattr(os.path, "ismount", lambda path: os.fspath(path) == str(tmp_path))
    return tmp_path / "MyDrive/run"


def test_a_drive_that_is_not_mounted_is_refused(config, tmp_path):
    with pytest.raises(UserError, match="not mounted"):
        bison_jax.train_and_evaluate(config, tmp_path / "drive/MyDrive/run")
    assert not list(tmp_path.iterdir())


def test_a_damaged_checkpoint_on_drive_gives_way_to_the_one_before(trained, config, drive, caplog):
    advance = Trainer.advance
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Trainer,
            "advance",
            lambda self: advance(self) if self.step < 8 else 1 / 0,
        )
        with pytest.raises(ZeroDivisionError):
            bison_jax.train_and_evaluate(config, drive)
    largest = max(
        (drive / "state/8").rglob("*"), key=lambda path: path.is_file() * path.stat().st_size
    )
    largest.write_bytes(bytes(largest.stat().st_size))
    os.truncate(drive / "model/model.safetensors", 1000)
    caplog.set_level("INFO", "bison_jax")
    bison_jax.train_and_evaluate(config, drive)
    assert "damaged checkpoint of step 8 in" in caplog.text
    assert "Resuming at step 6" in caplog.text
    assert logged(drive)[:-1] == logged(trained)[:-1]  # The best model may have been the one lost.
    assert len(bison_jax.load(drive).generate(["a"])) == 1


def test_what_a_run_writes_to_drive_stays_within_its_budget(config, drive, monkeypatch):
    written, copy = [], storage.copy

    def counting(source, destination):
        written.append((destination.parent.name, source.stat().length))
        copy(source, destination)

    monkeypatch.setattr(storage, "copy", counting)
    config.train.checkpoint_every, config.train.drive_gigabytes = 1, 0.003
    bison_jax.train_and_evaluate(config, drive)
    assert 600_000 < sum(size for _, size in written) <= 3_000_000
    assert 1 < len({folder for folder, _ in written if folder.isdigit()}) < 6
