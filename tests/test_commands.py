"""The commands and the Python API, as a user meets them."""

import dataclasses
import itertools
import json
import shutil
import zipfile

import numpy as np
import pytest
from support import ROOT, python, train_arguments, write_table

import bison_jax
from bison_jax import UserError, commands
from bison_jax.commands import summary


def records(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("name", commands.COMMANDS)
def test_help_fits_a_screen_and_needs_no_jax(name):
    run = python("-X", "importtime", "-m", f"bison_jax.{name}", "--help", env={"COLUMNS": "80"})
    assert run.returncode == 0
    assert 5 < len(run.stdout.splitlines()) <= 24
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"jax", "transformers", "spacy"}


def test_generate_does_not_wait_for_libraries_that_only_training_needs(trained):
    run = python("-X", "importtime", "-m", "bison_jax.generate", "--model", trained, "--text", "a")
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert (run.returncode, "jax" in imported) == (0, True)
    assert not imported & {"transformers", "orbax", "spacy"}


def test_generate_writes_a_row_per_row_in_order(trained, tmp_path, command):
    rows = [("id", "text"), ("007", "a b c"), ("x", "b " * 30), ("y", ""), ("z", "a b c")]
    table, output = write_table(tmp_path / "in.csv", rows), tmp_path / "out.jsonl"
    arguments = ["generate", "--model", trained, "--input", table, "--source", "text"]
    assert command(*arguments, "--output", output)[:2] == (0, "")
    written = records(output.read_text())
    assert [(row["id"], row["source"]) for row in written] == rows[1:]
    assert [row["truncated"] for row in written] == [False, True, False, False]
    fields = ["id", "source", "output", "token_ids", "order", "truncated", "finished", "p_correct"]
    assert list(written[0]) == [*fields, "unfamiliar"]
    assert records(command(*arguments, "--limit", 3)[1]) == written[:3]
    (single,) = records(command("generate", "--model", trained / "model", "--text", "a b c")[1])
    assert single | {"id": "007"} == written[0]


def test_generate_never_overwrites_its_input_or_a_good_output(trained, tmp_path, command):
    file, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    file.write_text(content := 1001 * '{"source": "a"}\n' + "not json\n")
    output.write_text("earlier")
    (tmp_path / "link.jsonl").symlink_to(file)
    arguments = ["generate", "--model", trained, "--input", file, "--output"]
    for taken in (tmp_path / "link.jsonl", trained / "model/config.json"):
        status, _, errors = command(*arguments, taken)
        assert (status, "would overwrite" in errors) == (2, True)
    status, _, errors = command(*arguments, output)
    assert (status, "in.jsonl, line 1002" in errors) == (2, True)
    assert (file.read_text(), output.read_text()) == (content, "earlier")


def test_evaluate_agrees_with_train_by_model_and_by_file(trained, pairs, tmp_path, command):
    expected = json.loads((trained / "results.json").read_text())["test"]
    del expected["in_training"]  # `train` leaves that row out.
    expected.pop("unfinished", None)
    known = (pairs / "train.csv").read_text().splitlines()[1:]
    gold, output = tmp_path / "gold.csv", tmp_path / "out.jsonl"
    gold.write_text(
        "\n".join(x for x in (pairs / "test.csv").read_text().splitlines() if x not in known)
    )
    command("generate", "--model", trained, "--input", gold, "--output", output)
    evaluate = ["evaluate", "--task", "pairs", "--gold", gold, "--json"]
    evaluate += ["--train", pairs / "train.csv"]
    for flag, given in (("--model", trained), ("--predictions", output)):
        assert json.loads(command(*evaluate, flag, given)[1]) == expected


def test_a_strategy_can_come_from_a_module_in_the_current_folder(
    paper, tmp_path, command, monkeypatch
):
    (tmp_path / "my_ideas.py").write_text("def at_once(log_probs, covered):\n    return covered\n")
    monkeypatch.chdir(tmp_path)
    generate = ["generate", "--model", paper, "--text", "a b c d a", "--strategy"]
    status, output, _ = command(*generate, "my_ideas:at_once")
    assert (status, output) == (0, command(*generate, "one_step_greedy")[1])


def test_a_models_files_cannot_make_it_import_code(trained, tmp_path):
    settings = shutil.copytree(trained / "model", tmp_path / "model") / "bison.json"
    settings.write_text(settings.read_text().replace("left_to_right", "some_module:choose"))
    with pytest.raises(UserError, match="not imported unasked"):
        bison_jax.load(tmp_path).generate(["a"])


def test_stream_reads_only_a_window_ahead(trained, monkeypatch):
    monkeypatch.setattr("bison_jax.inference.writing.WINDOW_SIZE", 8)
    counter = itertools.count()
    stream = bison_jax.load(trained).stream("a b" for _ in counter)
    assert len(list(itertools.islice(stream, 10))) == 10
    assert next(counter) == 16


def test_the_api_explains_wrong_arguments(trained):
    model = bison_jax.load(trained)
    assert isinstance(model, bison_jax.Model)
    assert model.generate([]) == []
    for sources, options, message in (
        ("a b", {}, r"list of texts. Write \[text\]"),
        (["a", None], {}, "Source 2 must be text, not NoneType"),
        (["\ud800"], {}, "Source 1: .* is not a whole Unicode character"),
        (["a"], {"batch_size": 0}, "^batch_size must be at least 1"),
        (["a"], {"batch_size": True}, "^batch_size must be a whole number"),
    ):
        with pytest.raises(UserError, match=message):
            model.generate(sources, **options)


def test_numpys_numbers_count_as_numbers(trained, config):
    model, sources = bison_jax.load(trained), ["a b c", "b"]
    model.warm_up(np.int64(1), batch_size=np.int64(4))
    assert model.generate(sources, batch_size=np.int64(4)) == model.generate(sources, batch_size=4)
    config.train.batch_size, config.model.pretrained = np.int64(15), np.True_
    config.train.learning_rate = np.float64(1e-2)
    assert json.loads(json.dumps(dataclasses.asdict(config)))["train"]["batch_size"] == 15
    assert "test" in bison_jax.train_and_evaluate(config, trained)


def test_a_summary_takes_the_place_of_the_json(trained, config, command):
    status, output, _ = command("train", "--summary", *train_arguments(config, trained))
    scores = json.loads((trained / "results.json").read_text())["test"]
    lines = [" ".join(line.split()) for line in output.strip().splitlines()]
    assert (status, '"chrf"' in output) == (0, False)
    assert lines[0] == "On 8 test examples, of 100: exact_match chrf"
    assert lines[1] == f"this model {scores['exact_match']:.1f} {scores['chrf']:.1f}"
    assert sum(line.startswith("- source") for line in lines) == 3 and "{+" in output


def test_a_summary_needs_no_lookup_among_the_results(config):
    lines = summary.closing_lines(config, "run", {"dev": {"examples": 2, "bleu_4": 12.34}})
    assert lines.splitlines()[2].split() == ["bleu_4", "12.3"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --config sharcc", "Did you mean sharc?"),
        ("train", "Give a file of pairs or --config to begin a run"),
        ("train --workdir none", "none is not a workdir"),
        ("train --config pairs", "data.train is not set"),
        ("train --config pairs --config.data.train=none.csv", "Cannot open none.csv"),
        ("train --config pairs --config.train.lerning_rate=1", "Did you mean train.learning_rate?"),
        ("train --config pairs --config.train.steps 1.5", "train.steps must be a whole number"),
        ("train --config pairs --config.train.steps", "needs a value"),
        ("train --config pairs --config.model.layout=blocks", "Did you mean block?"),
        ("evaluate --task shark --gold g.json --predictions p.json", "Did you mean sharc?"),
        ("train --config pairs --epochs=3", "Unknown argument --epochs=3"),
        ("train --config demo --workdir ftp://place/run", "Give a folder, or gs://"),
        ("generate --model . --text a", "not a trained BiSon model"),
        ("generate --model ./no/such/run --text a", "There is no folder"),
        ("evaluate --task sharc --gold none.json --predictions p.json", "Cannot open none.json"),
    ],
)
def test_a_mistake_gets_status_two_and_one_message(words, message, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, output, errors = command(*words.split())
    assert (status, output, len(errors.splitlines())) == (2, "", 1)
    assert message in errors
    assert not list(tmp_path.iterdir())


def test_a_wheel_runs_the_demo_outside_the_checkout(backbone, tmp_path):
    built = python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    shorter = [f"model.name={backbone}", "train.steps=2", "data.eval_limit=4", "decode.show=1"]
    run = python(
        *("-m", "bison_jax", "train", "--config", "demo"),
        *(f"--config.{setting}" for setting in shorter),
        cwd=tmp_path,
        env={"PYTHONPATH": str(tmp_path / "site")},
    )
    assert run.returncode == 0, run.stderr
    assert "Held-out answers (synthetic demo)" in run.stdout
    assert "micro_accuracy" in json.loads((tmp_path / "runs/demo/results.json").read_text())["test"]
