"""What earlier releases saved still opens, and what was written against them still runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from etils import epath
from released import record
from support import ROOT, python

import bison_jax
from bison_jax import formats
from bison_jax.tasks import load_splits, splits
from bison_jax.training import run as train_run
from bison_jax.training.workdir.identity import Identity


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released", tmp_path / "released"))


def expected(run):
    return json.loads((ROOT / "tests/released" / run / "expected.json").read_text())


def can_follow(model, call):
    """Earlier releases only warned of the rest."""
    size = model.network.slots_per_block(model.settings.max_target_length)
    is_ordered = call.get("strategy", "left_to_right") in model.strategies
    looks_ahead = call.get("template", "").startswith("_")
    return is_ordered and (not looks_ahead or size > 2)


@pytest.mark.parametrize("run", record.RUNS)
def test_a_released_model_writes_the_same_tokens(run):
    model, wanted = bison_jax.load(f"{run}/model"), expected(run)
    for call, outputs in zip(record.calls(run), wanted["outputs"], strict=True):
        if not can_follow(model, call):
            with pytest.raises(bison_jax.UserError, match="--order any"):
                record.outputs(model, run, call)
            continue
        found = record.outputs(model, run, call)
        if "seed" in call and model.codec.answers:  # A sampled decision is drawn otherwise now.
            pairs = [x for x in zip(found, outputs, strict=True) if x[0][2] != [0] != x[1][2]]
            found, outputs = zip(*pairs, strict=True)
        # Bytes that make no character were once shown as U+FFFD, and are now left out.
        assert list(found) == [[text.replace("\ufffd", ""), *rest] for text, *rest in outputs]
    if "scores" in wanted:
        scores = [each.score for each in model.generate(record.sources(run))]
        assert scores == pytest.approx(wanted["scores"], abs=1e-4)
    if "p_correct" in wanted:
        chances = [each.p_correct for each in model.generate(record.sources(run))]
        assert chances == pytest.approx(wanted["p_correct"], abs=1e-3)


@pytest.mark.parametrize("run", record.RUNS)
def test_a_stopped_workdir_resumes_by_itself_to_the_losses_of_an_unbroken_run(
    run, command, monkeypatch
):
    monkeypatch.setattr(train_run, "choose", None)  # It keeps its recipe, whatever the rules say.
    status, _, errors = command("train", "--workdir", f"{run}/stopped")
    assert (status, f"Resuming at step {record.STOPPED_AT} " in errors) == (0, True), errors
    # Another CPU rounds otherwise, and seventy steps carry that on.
    losses, wanted = record.losses(f"{run}/stopped"), expected(run)["losses"]
    assert len(losses) == len(wanted)
    np.testing.assert_allclose(losses[:12], wanted[:12], rtol=5e-3)
    saved = json.loads(Path(run, "stopped/config.json").read_text())
    assert saved["format_version"] == formats.VERSION
    assert saved["bucket_count"] == (12 if run == "format_4_minutes" else 4)
    usual = "chrf" if run in record.COMMANDS else "bleu_4"
    assert saved["selection"] == ("combined" if run == "format_3_decisions" else usual)
    assert bison_jax.load(f"{run}/stopped").codec.settings.task == saved["data"]["task"]


@pytest.mark.parametrize("run", record.COMMANDS)
def test_the_command_that_began_a_run_is_its_own_unless_a_default_has_changed(run):
    config = record.config_of(run)
    if run in ("format_3_marks", "format_3_lora"):  # `pairs` then gave these values itself.
        with pytest.raises(bison_jax.UserError, match=r"model\.layout was 'block'.*--workdir"):
            bison_jax.train_and_evaluate(config, f"{run}/stopped")
        config.model.layout = "block"
        config.train.batch_size = 16
    if run.startswith("format_3"):
        config.model.dropout = 0.0
    Identity(config, splits.fingerprint(load_splits(config.data))).check(epath.Path(run, "stopped"))
    config.train.seed = 1
    with pytest.raises(bison_jax.UserError, match=r"experiment: train\.seed was 0 and is now 1\. "):
        bison_jax.train_and_evaluate(config, f"{run}/stopped")


def test_a_model_that_names_an_order_which_it_never_followed_writes_from_the_left():
    for file, section in (("model/bison.json", None), ("stopped/config.json", "decode")):
        path = Path("format_3_marks", file)
        saved = json.loads(path.read_text())
        saved.get(section, saved)["strategy"] = "lowest_entropy"
        path.write_text(json.dumps(saved))
    assert bison_jax.load("format_3_marks/model").settings.strategy == "left_to_right"
    assert bison_jax.get_config("format_3_marks/stopped").decode.strategy == "left_to_right"


def test_a_users_script_runs_unchanged():
    run = python("users_script.py")
    assert run.returncode == 0, run.stderr
    public = ["Config", "Generation", "Model", "UserError", "fit", "get_config", "load"]
    assert bison_jax.__all__ == [*public, "train_and_evaluate"]


def test_a_command_whose_defaults_have_changed_is_refused_with_the_one_that_resumes(command):
    flags = ["--config.data.train=train.csv", "--config.data.dev=dev.csv"]
    status, _, error = command(
        "train", "--config", "pairs", "--workdir", "format_2_pairs/stopped", *flags
    )
    assert (status, "model.pointer was False and is now True" in error) == (2, True)
    assert error.endswith(f"run: bison-jax train --workdir {Path.cwd()}/format_2_pairs/stopped\n")
