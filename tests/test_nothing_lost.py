"""Commands that are stopped, and files that are damaged."""

import io
import json
import os
import shutil
import stat
import sys

import numpy as np
import pytest
import safetensors.numpy
from support import train_arguments, write_table

import bison_jax
from bison_jax import UserError
from bison_jax.commands import output_file
from bison_jax.inference.decoder import Decoder
from bison_jax.inference.saved_model import find_model
from bison_jax.runtime import log


@pytest.fixture
def generate(trained, tmp_path, command):
    """For four chunks of 32, whose samples differ from each other."""
    (tmp_path / "in.txt").write_text(
        "".join(f"{'a b c'[: i % 5]} {i * '?'}d\n" for i in range(128))
    )
    words = [
        "generate",
        "--input",
        tmp_path / "in.txt",
        "--batch_size",
        1,
        "--log_probs",
        "--output",
    ]
    return lambda name, *more, model=trained: command(
        *words, tmp_path / name, "--model", model, *more
    )


@pytest.fixture
def chunks(monkeypatch):
    """Notes each chunk that is worked out. Ctrl-C comes during the third."""
    seen, decode = [], Decoder.run_chunks

    def noted(*arguments):
        seen.append(arguments)
        if len(seen) == 3:
            raise KeyboardInterrupt
        return decode(*arguments)

    monkeypatch.setattr(Decoder, "run_chunks", noted)
    return seen


def test_a_stopped_generate_goes_on_and_ends_with_the_same_file(generate, chunks, tmp_path):
    (output := tmp_path / "out").write_text("earlier")
    output.chmod(0o600)
    assert generate("out")[0] == 130
    partial = (tmp_path / "out.partial").read_text()
    assert (len(partial.splitlines()), output.read_text()) == (64, "earlier")
    assert generate("out", "--strategy", "mistyped")[0] == 2
    assert (tmp_path / "out.partial").read_text() == partial
    with open(tmp_path / "out.resume", "a") as journal:
        journal.write('["a line that a kill cut short", [')
    assert (generate("out")[0], len(chunks)) == (0, 5)
    generate("unbroken")
    assert output.read_text() == (tmp_path / "unbroken").read_text()
    assert stat.S_IMODE(output.stat().st_mode) == 0o600
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.txt", "out", "unbroken"]


@pytest.mark.parametrize("change", ["control", "input", "model"])
def test_another_command_starts_afresh(change, generate, chunks, trained, tmp_path):
    assert generate("out")[0] == 130
    more = ["--min_length", 2] if change == "control" else []
    model = tmp_path / "other" if change == "model" else trained
    (shutil.copytree(trained / "model", tmp_path / "other") / "spelling.json").write_text("{}")
    if change == "input":
        (tmp_path / "in.txt").write_text("d\n" * 128)
    assert (generate("out", *more, model=model)[0], len(chunks)) == (0, 7)
    assert len((tmp_path / "out").read_text().splitlines()) == 128


def test_a_second_generate_on_one_output_is_refused(generate, tmp_path):
    with output_file.open_output(str(tmp_path / "out")) as (rows, _):
        rows.write("the first")
        status, _, error = generate("out")
    assert (status, "Another process is writing" in error) == (2, True)
    assert (tmp_path / "out").read_text() == "the first"


def rewritten(value):
    """As another program would, which leaves no checksum."""

    def damage(file):
        tensors = safetensors.numpy.load_file(file)
        safetensors.numpy.save_file({k: np.full_like(x, value) for k, x in tensors.items()}, file)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-400] + bytes(400)), "checksum"),
        (lambda file: os.truncate(file, 20_000), "Cannot read the weights"),
        (rewritten(0), "all zeros"),
        (rewritten(np.nan), "NaN or infinity"),
    ],
)
def test_damaged_weights_are_refused_and_restored(damage, message, trained, config, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    damage(file := run / "model/model.safetensors")
    with pytest.raises(UserError, match=message):
        bison_jax.load(run)
    if message == "checksum":
        results = json.loads((trained / "results.json").read_text())
        assert bison_jax.train_and_evaluate(config, run) == results
        ours, theirs = map(safetensors.numpy.load_file, (file, trained / "model" / file.name))
        np.testing.assert_equal(ours, theirs)
    else:
        shutil.rmtree(run / "state")
        with pytest.raises(UserError, match="no checkpoint is left"):
            bison_jax.train_and_evaluate(config, run)


def test_weights_that_overflow_give_no_output(paper, tmp_path, command):
    rewritten(1e38)(shutil.copytree(paper / "model", tmp_path / "model") / "model.safetensors")
    status, output, error = command("generate", "--model", tmp_path, "--text", "a", "--log_probs")
    assert (status, output, "not finite" in error) == (1, "", True)


@pytest.mark.parametrize("name", ["config.json", "bison.json", "spelling.json"])
def test_a_malformed_value_in_a_models_files_is_no_traceback(name, trained, paper, tmp_path):
    run = paper if name == "spelling.json" else trained
    file = shutil.copytree(run / "model", tmp_path / "model") / name
    whole, refused = json.loads(file.read_text()), set()
    for key in [*whole, "backbone"]:
        for value in (None, "x", -1, 10**400, [[1]], {"a": 1}):
            file.write_text(json.dumps(whole | {key: value}))
            try:
                find_model(tmp_path).without_weights()
            except UserError:
                refused.add(key)
    assert refused >= whole.keys() - {"architectures", "dtype", "bison_first_mark"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("tokenizer.json", content) for content in (None, "", "{}")),
        *(("tokenizer_config.json", content) for content in ("", '{"cls_token": 1}')),
    ],
)
def test_a_damaged_tokeniser_is_named(name, content, trained, tmp_path):
    file = shutil.copytree(trained / "model", tmp_path / "model") / name
    file.unlink() if content is None else file.write_text(content)
    with pytest.raises(UserError, match=r"tokeniser in|tokenizer(_config)?\.json"):
        find_model(tmp_path).without_weights()


def test_a_huge_number_and_a_damaged_workdir_are_explained(trained, config, tmp_path, command):
    with pytest.raises(UserError, match="too large"):
        bison_jax.config.check_value("train.learning_rate", 10**400)
    (tmp_path / "config.json").write_text('{"format_version": 2, "train": 7}')
    status, _, error = command("train", *train_arguments(config, tmp_path))
    assert (status, "config.json is damaged" in error) == (2, True)


def test_more_steps_for_a_finished_run_name_the_way(trained, config):
    config.train.epochs += 1
    with pytest.raises(UserError, match=f"train.init_from={trained}"):
        bison_jax.train_and_evaluate(config, trained)


def test_escapes_in_a_file_do_not_reach_the_terminal(tmp_path, command):
    (tmp_path / "a.json").write_text(json.dumps({"\x1b[2J\x9b": 1, "b": 2}))
    error = command(
        "evaluate", "--task", "pairs", "--gold", tmp_path / "a.json", "--predictions", "p"
    )[2]
    assert "\\x1b[2J\\x9b" in error and error.strip().isprintable()


@pytest.mark.parametrize("name", ["generate", "evaluate", "chat"])
def test_too_little_memory_draws_advice(name, trained, tmp_path, command, monkeypatch):
    def fail(*arguments):
        raise ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")

    monkeypatch.setattr(Decoder, "run_chunks", fail)
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n"))
    gold = write_table(tmp_path / "a.csv", [("source", "target"), ("a", "b")])
    more = {"generate": ["--text", "a"], "evaluate": ["--task", "pairs", "--gold", gold]}
    status, _, error = command(name, "--model", trained, *more.get(name, []))
    assert (status, "ran out of memory. Lower" in error) == (1, True)


def test_a_log_file_gets_a_line_of_progress_now_and_then(capsys, monkeypatch):
    now = 0
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(log.time, "monotonic", lambda: now)
    for _ in log.progress(range(100), "work", mininterval=0, miniters=1):
        now += 1
    written = capsys.readouterr().err
    assert [line.split()[2] for line in written.split("\n")[:-1]] == ["30/100", "60/100", "90/100"]
