"""Before and after a run on a user's own data."""

import json
import os
import shutil
import socket

import openpyxl
import pytest
from support import checkpoint_steps, logged, train_arguments, write_table

import bison_jax
from bison_jax import UserError


def test_a_dry_run_reports_and_writes_nothing(paper_config, tmp_path, command):
    rows = [("source", "target"), ("a " * 10 + "b c", "c z"), *[("a", "b")] * 3]
    paper_config.data.train, paper_config.data.keep_source = (
        write_table(tmp_path / "a.csv", rows),
        "end",
    )
    paper_config.placeholders.strategy = "all"
    status, output, errors = command(
        "train", "--dry_run", *train_arguments(paper_config, tmp_path / "run")
    )
    assert (status, (tmp_path / "run").exists()) == (0, False)
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert "train sources 4 1 12 12 12 25.00% 0.00%" in lines
    assert "train targets 4 1 2 2 2 0.00% 20.00%" in lines
    assert "source [CLS] a a a a a a a a b c [SEP]" in lines
    assert "slots _ _ _ _ _" in lines
    assert "for 3 steps of 15 examples" in output
    assert "tokens are unknown" in errors


def test_limits_are_the_encoders_and_the_sheet_keeps_text_as_text(config, tmp_path):
    rows = [("source", "target"), ("=1+1", "007"), ("=1+1", "@a"), ("a " * 70 + "b", "c")]
    config.data.dev, config.data.test = write_table(tmp_path / "dev.csv", rows), None
    config.data.max_source_length = config.data.max_target_length = None
    config.train.steps, config.data.keep_source, workdir = 1, "end", tmp_path / "run"
    results = bison_jax.train_and_evaluate(config, workdir)
    saved = json.loads((workdir / "config.json").read_text())["data"]
    assert (saved["max_source_length"], saved["max_target_length"]) == (64, 64)
    assert bison_jax.train_and_evaluate(config, workdir) == results
    assert results["dev"]["errors"] == 1
    long, its_end = bison_jax.load(workdir).generate(
        ["c " * 9 + "a " * 62, "a " * 62], min_length=2, cut=True
    )
    assert (long.truncated, long.log_probs) == (True, its_end.log_probs)

    header, first, _ = openpyxl.load_workbook(workdir / "outputs.xlsx")["dev"].iter_rows()
    assert [cell.value for cell in header] == ["source", "references", "output", "error"]
    assert [(cell.value, cell.data_type) for cell in first[:2]] == [("=1+1", "s"), ("007\n@a", "s")]


def test_scoring_every_few_steps_stops_early_and_stays_stopped(config, tmp_path, script_scores):
    script_scores(1, 5, 4, 3, 0, 3, 0)  # dev at 2, 4, 6, 8, test; and from step 8 again
    config.train.eval_every, config.train.patience = 2, 2
    for _ in range(2):
        assert bison_jax.train_and_evaluate(config, tmp_path)["dev"]["bleu_4"] == 5
        assert [row["step"] for row in logged(tmp_path) if "split" in row] == [2, 4, 6, 8, 8]
        assert checkpoint_steps(tmp_path) == [4, 8]
        (tmp_path / "results.json").unlink()


def test_a_run_goes_on_from_a_model_and_shows_its_score(trained, config, tmp_path, command):
    config.model.name, config.train.init_from = "not/used", trained
    config.train.steps, config.train.learning_rate = 2, 0.0
    status, output, errors = command("train", *train_arguments(config, tmp_path))
    results, parent = json.loads(output), json.loads((trained / "results.json").read_text())
    assert (status, results["dev"]) == (0, parent["dev"])
    assert results["parent_dev"].items() <= parent["dev"].items()
    assert "and its parent's" in errors
    child, parent = (
        bison_jax.load(run).generate(["a b"], min_length=2) for run in (tmp_path, trained)
    )
    assert child[0].log_probs == parent[0].log_probs


def test_a_model_works_offline_and_writes_nothing_to_its_folder(trained, tmp_path, monkeypatch):
    folder = shutil.copytree(trained / "model", tmp_path / "model")
    paths = [folder, *folder.iterdir()]
    for path in paths:
        path.chmod(0o555)
        os.utime(path, (0, 0))  # Root may write anyway, and this would show it.
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: pytest.fail("reached for the network"))
    assert bison_jax.load(folder).generate(["a b"]) == bison_jax.load(trained).generate(["a b"])
    assert not any(path.stat().st_mtime for path in paths)


def test_a_model_needs_its_spelling(paper, tmp_path):
    folder = shutil.copytree(paper / "model", tmp_path / "model")
    (folder / "spelling.json").unlink()
    with pytest.raises(UserError, match=r"spelling\.json"):
        bison_jax.load(folder)
