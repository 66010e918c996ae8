"""A run does what its keys say, is judged on what it has not seen, and stays one run."""

import io
import json
import shutil
import socket
import time
from dataclasses import replace

import numpy as np
import pytest
from etils import epath
from support import random_params, write_table

import bison_jax
from bison_jax import UserError, formats
from bison_jax.config import TrainConfig, with_values
from bison_jax.data.examples import Example
from bison_jax.errors import RunError
from bison_jax.inference.calibration import Calibration
from bison_jax.inference.chances import Confidence
from bison_jax.inference.journal import Journal
from bison_jax.inference.saved_model import save_model
from bison_jax.method.layouts import LAYOUTS
from bison_jax.method.layouts.full import FullLayout
from bison_jax.models import hub, weights
from bison_jax.models.families import FAMILIES
from bison_jax.runtime import storage
from bison_jax.tasks import TASKS, load_splits, splits
from bison_jax.training.choosing import checks
from bison_jax.training.judging.scorer import HeldOut, held_out_of, score
from bison_jax.training.running.preparing import choose_and_prepare
from bison_jax.training.workdir import identity, lease, mirror, place_of


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"placeholders.mean": 0.9}, "placeholders.mean has no effect in blocks of 1"),
        ({"model.attention": "dot"}, "unless model.kind is rnn"),
        ({"model.layout": "full", "model.block_size": 4}, "model.block_size has no effect"),
        ({"model.kind": "rnn", "model.decisions": "a"}, "on the baseline rnn"),
        ({"data.seed": 1}, "train.seed"),
        ({"data.eval_limit": 0, "train.eval_every": 2}, "without a dev set"),
        ({"decode.strategy": "right_to_left"}, "--order any"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(config, tmp_path, values, message):
    with pytest.raises(UserError, match=message):
        bison_jax.train_and_evaluate(with_values(config, values), tmp_path)
    assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"strategy": "right_to_left"}, "--order any"),
        ({"template": "_ c"}, "cannot look ahead.*--order any"),
        ({"seed": 1}, "without a temperature above 0"),
        ({"temperature": 0, "top_k": 2}, "top_k has no effect"),
        ({"length_penalty": 2}, "without beams"),
        ({"drafts": 2, "beams": 2}, "Leave drafts out"),
    ],
)
def test_so_is_a_control(trained, call, message):
    with pytest.raises(UserError, match=message):
        bison_jax.load(trained).generate(["b c"], **call)


def test_rows_that_read_alike_stay_on_one_side_and_no_row_is_unused(monkeypatch):
    monkeypatch.setattr(splits, "_HELD_OUT_LIMIT", 10)
    rows = [Example(form.format(n), str(n)) for n in range(900) for form in ("é{}?", "E {} ?")]
    found = splits.split_by_hash(rows)
    assert list(map(len, found.values())) == [1780, 10, 10]
    assert sum(len({row.target for row in side}) for side in found.values()) == 900


def test_dev_rows_that_are_training_rows_are_counted_and_not_scored(config, trained):
    data = {"train": [Example("a b?", "x")], "dev": [Example("A b ?", "x"), Example("c", "x")]}
    dev = held_out_of(config, data)["dev"]
    old = held_out_of(config, data, formats.row_rules(began_in_format=3))["dev"]
    assert (dev.scored(["seen", "new"]), old.scored(["seen", "new"])) == (["new"], ["seen", "new"])
    scores = json.loads((trained / "results.json").read_text())["dev"]
    rows = (trained / "dev_predictions.jsonl").read_text().splitlines()
    assert scores["examples"] == len(rows) - scores["in_training"] < len(rows)


def test_other_weights_of_the_backbone_are_refused(config, backbone, tmp_path):
    config.model.name = shutil.copytree(backbone, tmp_path / "encoder")
    config.train.epochs, config.data.eval_limit = 3, 0
    bison_jax.train_and_evaluate(config, tmp_path / "run")
    file = epath.Path(tmp_path / "encoder/model.safetensors")
    weights.save(random_params(0.06), FAMILIES["bert"].naming, file, {})
    (tmp_path / "run/results.json").unlink()
    with pytest.raises(UserError, match=r"The weights of .* have changed"):
        bison_jax.train_and_evaluate(config, tmp_path / "run")


def test_a_run_keeps_the_score_that_picked_its_model(config, trained, monkeypatch):
    monkeypatch.setitem(TASKS, "pairs", replace(TASKS["pairs"], selection="bleu_4"))
    assert identity.saved_recipe(epath.Path(trained), config).config.train.select == "exact_match"


def test_decisions_are_refused_in_any_layout_whose_source_sees_the_slots(config, monkeypatch):
    monkeypatch.setitem(LAYOUTS, "mine", FullLayout)
    config.model.decisions, config.model.layout = "a", "mine"
    with pytest.raises(UserError, match=r"In the mine layout, \[CLS\] would see"):
        checks.validate(config)


def test_new_tokens_train_under_lora(config, tmp_path):
    rows = [("a" + count * " b", "a\nb") for count in (1, 2, 3)] * 5
    write_table(tmp_path / "a.csv", [("source", "target"), *rows])
    config.data.train, config.data.eval_limit, config.model.lora_rank = tmp_path / "a.csv", 0, 2
    bison_jax.train_and_evaluate(config, tmp_path / "run")
    model, start = (
        bison_jax.load(tmp_path / "run"),
        choose_and_prepare(config, load_splits(config.data)).start,
    )
    before, after = (x["words"]["embedding"] for x in (start.initial_params(), model.params))
    moved = np.flatnonzero((before != np.array(after)).any(axis=1))
    assert model.codec.tokenizer.labels(moved) == ["[line]"]


def test_a_mistyped_folder_is_not_asked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "_fetch", None)
    (tmp_path / "runs").mkdir()
    with pytest.raises(UserError, match="There is no folder runs/pair"):
        bison_jax.load("runs/pair")


def test_a_changed_record_is_worked_out_again():
    file = io.BytesIO()
    Journal(file, "purpose").result(b"key", lambda: [123])
    for content, wanted in (
        (file.getvalue(), [123]),
        (file.getvalue().replace(b"[123]", b"[124]"), [5]),
    ):
        assert Journal(io.BytesIO(content), "purpose").result(b"key", lambda: [5]) == wanted


def test_a_second_run_is_refused_while_the_first_lives_here_or_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.05)
    path = epath.Path(tmp_path / ".lock")
    with lease.held(path):
        for host in (socket.gethostname(), "another"):
            monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
            with pytest.raises(UserError, match="Another process is training"), lease.held(path):
                pass
    assert not path.exists()
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 60)
    dead = json.dumps({"id": "0", "host": "gone", "time": time.time() - lease.LAPSE_SECONDS})
    path.write_text(dead)
    with lease.held(path) as confirm:
        confirm()
        path.write_text(dead)
        with pytest.raises(RunError, match="has taken over"):
            confirm()


@pytest.mark.parametrize("killed_at", range(9))
def test_a_model_on_drive_is_whole_wherever_a_kill_comes(tmp_path, monkeypatch, killed_at):
    monkeypatch.setattr(mirror.os.path, "ismount", lambda path: True)
    names, copy, copies = (
        ("model.safetensors", "a-step-1.safetensors", "bison.json"),
        storage.copy,
        [],
    )

    def dying_copy(source, destination):
        copy(source, destination)
        copies.append(destination)
        if len(copies) > killed_at:
            destination.write_text("half")
            raise KeyboardInterrupt

    def opened():
        place = place_of(tmp_path / "MyDrive/run")
        place.hold(TrainConfig())
        place.copy_in()
        return place

    with opened() as place, monkeypatch.context() as patch:
        for version in ("old", "newer"):
            (place.folder / "model").mkdir(exist_ok=True)
            for name in names:
                (place.folder / "model" / name).write_text(version)
            try:
                place.copy_out()
            except KeyboardInterrupt:
                break
            patch.setattr(storage, "copy", dying_copy)
    with opened() as place:
        for folder in (place.folder, place.path):
            found = {(folder / "model" / name).read_text() for name in names}
            assert found == {"old" if killed_at < len(names) else "newer"}


@pytest.mark.parametrize("wrong", [[], [-5.0, -0.7], [-0.001]])
def test_a_model_that_is_seldom_wrong_has_a_p_correct_that_doubts_odd_outputs(wrong):
    right = list(-np.geomspace(5e-4, 0.05, 100))
    calibration = Calibration.of(right + wrong, [True] * len(right) + [False] * len(wrong))
    assert calibration.p_correct([-0.003]) > 0.95
    assert calibration.p_correct([-5.0]) < 0.5


def test_p_correct_is_the_share_of_such_outputs_that_were_right(trained, tmp_path):
    random = np.random.default_rng(0)
    odds = random.normal(2, 3, 4000)
    scores, chances = -np.logaddexp(0, -odds), 1 / (1 + np.exp(1 - odds / 2))
    calibration = Calibration.of(scores, random.random(4000) < chances)
    assert calibration == pytest.approx((0.5, -1), abs=0.1)
    assert Calibration.of(scores[:39], [True] * 39) is None
    assert Calibration.of(scores[:50], [False] * 50).p_correct([-1.0]) < 0.1

    model = replace(bison_jax.load(trained), confidence=Confidence(calibration))
    save_model(epath.Path(tmp_path / "model"), model, step=1)
    (found,) = bison_jax.load(tmp_path).generate(["a b c"])
    assert found.p_correct == (calibration.p_correct([found.score]) if found.finished else 0)


def test_dev_calibrates_the_model_that_is_kept(config, trained, monkeypatch):
    monkeypatch.setattr("bison_jax.inference.calibration._MIN_OUTPUTS", 1)
    model, sources = bison_jax.load(trained), ["a b c", "b c d", "c d a"]
    targets = [model.generate(sources)[0].text, "no", "no"]
    dev = HeldOut([[Example(*row)] for row in zip(sources, targets, strict=True)], [False] * 3)
    _, lines, calibrated = score(model, config, "dev", dev, step=1)
    chances = [json.loads(line)["p_correct"] for line in lines.splitlines()]
    outputs = calibrated.generate(sources)
    assert chances == pytest.approx([x.p_correct for x in outputs], abs=1e-3)
    fitted = Calibration.of([x.score for x in outputs], [True, False, False])
    assert calibrated.confidence.outputs == pytest.approx(fitted, abs=1e-3)
    # One is right. So few rows move the model's own probabilities only part of the way there.
    assert 1 < sum(chances) < sum(np.exp(x.score) for x in outputs)
